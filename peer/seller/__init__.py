"""The role that holds data."""
