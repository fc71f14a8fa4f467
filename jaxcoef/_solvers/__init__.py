"""The three solvers and the derivative rule they share."""
