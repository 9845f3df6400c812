"""The role that buys data."""
