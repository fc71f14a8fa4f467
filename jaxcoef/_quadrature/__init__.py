"""Integrals under the limit marginal, on nodes that follow the target and the tails."""
