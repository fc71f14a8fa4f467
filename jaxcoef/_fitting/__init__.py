"""Fitting given data."""
