"""Objectives and model families on plain matrices, in which NaN marks a missing input."""
