"""Integral operators, the error decomposition, constants and bounds, on the host in float64."""
