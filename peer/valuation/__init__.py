"""What data is worth, and whether it is what was shown. Pure NumPy."""
