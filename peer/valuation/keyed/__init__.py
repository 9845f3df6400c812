"""Valuing columns that are looked up by id."""
