"""Noise mechanisms. Pure NumPy: no network, files or clock."""
