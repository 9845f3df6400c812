"""See `long`."""
