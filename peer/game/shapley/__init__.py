"""Shapley values: exact for linear models, and sampled for the rest."""
