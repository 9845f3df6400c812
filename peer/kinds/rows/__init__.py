"""Listings of rows: other samples in a shared space."""
