"""Checks of answers and their quality on real models and data."""
