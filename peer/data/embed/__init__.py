"""Turning images and texts into rows."""
