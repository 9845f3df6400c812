"""A data market with no broker."""
