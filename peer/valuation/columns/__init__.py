"""Valuing, auditing and modelling time series that were released level by level."""
