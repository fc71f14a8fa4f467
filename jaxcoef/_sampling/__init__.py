"""Marginals, noise, problems and samples."""
