"""Listings of time series: other features for the same times."""
