"""The margins in the estimate of a grid's error. scripts/differential_grid.py tests them."""

from .derivative import Lams

# On the change in the error from the coarser grid to the finer one.
CHANGE = 1.25
# How much of the distance between two fits may lie along their error. It is most where the points
# crowd on a line.
OVERLAP_ON_A_LINE, OVERLAP = 0.1, 0.02
# The largest of a million errors lies within this multiple of their root mean square.
PEAK = 8
# Near a pole of kernel ridge, the changes from grid to grid are less regular.
NEAR_POLES = 2


def with_caution(relative_error: Lams) -> Lams:
    """With a margin, which grows from about 1%, where the rival is too coarse to say much."""
    return 1.4 * relative_error * (1 + 100 * relative_error)
