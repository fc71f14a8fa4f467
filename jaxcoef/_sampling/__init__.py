"""Marginals, noise, problems, samples and quadrature."""
