"""Price, privacy and pay. Pure NumPy: no network, files or clock."""
