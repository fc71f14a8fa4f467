"""Expanding a kernel on a box, and checking the expansion.

The host finds a basis and the few directions `psi` in it that matter. Compiled code then takes
`phi(x)` as the integral of `k(x, u) psi(u)` and measures what is left out, for the kernel that it
is given. So derivatives reach the kernel's parameters, and a changed kernel cannot slip through.
"""

import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
lazy import scipy.fft

from .._core import tolerances
from .._core.checks import Box
from .._core.numerics import einsum, matmul
from .._core.transforms import map_rows
from .._kernels.algebra import Kernel
from .._kernels.gram import by_coordinate, gram_matrix, gram_tile
from .base import Job
from .chebyshev import Chebyshev, Coefficients
from .factors import ChebyshevFactors
from .series import ChebyshevSeries

MAX_DIM = 3
MAX_TERMS = 6400
MAX_RANK = 1536
_PANEL_ORDER = 12
_FIBRE_NODES = 1024
_PROBES = 1024


class NotExpandableError(ValueError):
    """No expansion of an allowed size is accurate enough."""


class Expansion(eqx.Module):
    basis: Chebyshev
    # Orthonormal under the uniform law on the box.
    psi: Coefficients
    # A tight expansion is exact to rounding, or aims at the coefficients. A loose one serves the
    # predictions at its lam.
    kind: Literal["tight", "loose"] = eqx.field(static=True)

    def factors(self, kernel: Kernel) -> ChebyshevFactors:
        unit, weights = self.basis.quadrature()
        nodes = self.basis.place(unit)
        psi = ChebyshevSeries(self.psi, self.basis)
        weighted = psi(nodes) * weights[:, None].astype(nodes.dtype)
        integrals = matmul(_at_nodes(kernel, self.basis), weighted)
        phi = ChebyshevSeries(self.basis.project(integrals), self.basis)
        error, largest = _check(*lax.stop_gradient((kernel, phi, psi)))
        return ChebyshevFactors(phi, psi, largest, error)


def _check(kernel: Kernel, phi: ChebyshevSeries, psi: ChebyshevSeries) -> tuple[Array, Array]:
    """The expansion's largest error and the kernel's largest value, on millions of pairs.

    The pairs include the diagonal and the corners. Points are spread evenly, since random ones
    leave gaps for a narrow feature to hide in.
    """
    dim = len(phi.basis.orders)
    corners = np.indices((2,) * dim).reshape(dim, -1).T
    count = _PROBES * (2 if dim == 1 else 1)
    # On a lattice, few differences `x - u` occur, and a ridge beside the diagonal could hide.
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, (count - len(corners), dim)) / count ** (
        1 / dim
    )
    inner = np.clip(spread(count - len(corners), dim) + jitter, 0, 1)
    probes = phi.basis.place(np.concatenate([corners, inner]))
    right, centres = psi(probes), by_coordinate(probes)

    def worst(rows: tuple[Array, Array]) -> tuple[Array, Array]:
        exact = gram_tile(kernel, rows[0], centres)
        expanded = lax.optimization_barrier(einsum("nr,mr->nm", rows[1], right))
        return jnp.abs(exact - expanded).max(1), jnp.abs(exact).max(1)

    errors, values = map_rows(worst, (probes, phi(probes)), 128)
    return errors.max(), values.max()


def spread(count: int, dim: int) -> np.ndarray:
    """A lattice in the unit cube: equal steps along one axis, irrational ones along the others."""
    steps = np.append(1 / count, 2 ** (np.arange(1, dim) / dim))
    return (np.arange(count)[:, None] + 0.5) * steps % 1


def expand_smooth(kernel: Kernel, box: Box, job: Job) -> Expansion:
    """An expansion that serves every `lam` from the job's smallest up.

    Coefficients are more sensitive than predictions, by a factor `1 / sqrt(lam)`. If the job reads
    them, the expansion aims at them too.
    """
    dim, dtype, lam = job.dim, job.dtype, job.smallest_lam
    if dim > MAX_DIM:
        raise NotExpandableError(f"it expands kernels in up to {MAX_DIM} dimensions, not {dim}")
    spectra, largest = _spectra(kernel, box, dtype)
    floor = tolerances.MOMENTS_FLOOR(dtype) * largest**job.power
    if math.isnan(lam):
        lam = max(1e-6 * largest**job.power, 2 * floor)
    if job.power == 1:
        # No solver serves kernel ridge below the floor, so the larger values should still stream.
        lam = max(lam, 1.01 * floor)
    if lam < floor:
        raise NotExpandableError(f"in {dtype} it needs lam >= {floor:.2g}, got {lam:.2g}")
    root = lam ** (1 / job.power)
    allowed = tolerances.ACCURACY(dtype) * root / 30
    # Far from the origin, rounding the nodes is the larger part of the noise in the kernel.
    slopes = [np.arange(_FIBRE_NODES) @ (s * (s > 1e-4 * largest)) for s in spectra]
    noise = np.finfo(dtype).eps * max(slopes * np.abs(box).max(0) / (box[1] - box[0])) / 4
    # Each attempt is an aim for the error and, in one dimension, a multiple of the usual panels.
    if dim == 1:
        tight, loose = [(0.0, 1), (0.0, 2)], [(allowed, 1), (allowed, 2)]
    else:
        tight = [(allowed * min(1, root / largest), 1)] * (not job.nodes)
        loose = [(allowed, 1), (allowed / 10, 1)]
    reason = "the kernel has a kink or a narrow feature"
    for wanted, multiple in tight + loose:
        aim = max(wanted, tolerances.EXPANSION_ROUNDING(dtype) * largest, noise)
        orders = tuple(int(np.flatnonzero(s > aim).max(initial=0)) + 2 for s in spectra)
        # Coefficients that fall more slowly than degree**-3 leave a long tail, each below the aim.
        is_slow = any(
            n > 64 and s[n // 2 :].max() < 8 * aim for s, n in zip(spectra, orders, strict=True)
        )
        if is_slow or max(orders) > 0.9 * _FIBRE_NODES:
            continue
        if dim == 1:
            basis = _basis(box, dtype, (_PANEL_ORDER,), multiple * (orders[0] // 3 + 2))
        else:
            basis = _basis(box, dtype, orders)
        if basis.terms > MAX_TERMS:
            reason = f"the kernel needs more than {MAX_TERMS} terms"
            continue
        try:
            psi = _directions(kernel, basis, cutoff=max(aim / 30, noise))
        except NotExpandableError as error:
            reason = str(error)
            continue
        expansion = Expansion(basis, psi, "tight" if (wanted, multiple) in tight else "loose")
        if float(_smallest_lam(factorize(expansion, kernel), job.power)) <= lam:
            return expansion
    raise NotExpandableError(reason)


def expand_like(kernel: Kernel, expansion: Expansion, others: list[Expansion]) -> Expansion:
    """A smooth expansion, enlarged to the shape of the largest, so that all share one program."""
    orders = tuple(map(max, zip(*(e.basis.orders for e in others), strict=True)))
    panels = max(e.basis.panels for e in others)
    basis = Chebyshev(expansion.basis.low, expansion.basis.high, orders, panels)
    rank = max(e.psi.shape[1] for e in others)
    if (basis.terms, rank) == expansion.psi.shape or basis.terms > MAX_TERMS:
        return expansion
    return Expansion(basis, _directions(kernel, basis, rank=rank), expansion.kind)


factorize = jax.jit(Expansion.factors)
_smallest_lam = jax.jit(ChebyshevFactors.smallest_lam, static_argnums=1)


def _basis(box: Box, dtype: np.dtype, orders: tuple[int, ...], panels: int = 1) -> Chebyshev:
    low, high = (jnp.asarray(np.asarray(corner, dtype)) for corner in box)
    return Chebyshev(low, high, orders, panels)


def _spectra(kernel: Kernel, box: Box, dtype: np.dtype) -> tuple[list[np.ndarray], float]:
    """Per axis, the largest Chebyshev coefficient of each degree along lines through the box."""
    low, high = box
    angles = np.pi * (np.arange(_FIBRE_NODES) + 0.5) / _FIBRE_NODES
    others = low + (high - low) * np.concatenate(
        [spread(62, len(low)), np.indices((2,)).T + 0 * low]
    )
    spectra, largest = [], 0.0
    for axis in range(len(low)):
        lines = np.repeat(others[:: 64 if len(low) == 1 else 7, None], _FIBRE_NODES, 1)
        lines[..., axis] = low[axis] + (high - low)[axis] * (1 + np.cos(angles)) / 2
        values = np.asarray(_both_ways(kernel, lines.astype(dtype), others.astype(dtype)), float)
        if not np.isfinite(values).all():
            raise NotExpandableError("the kernel is NaN or infinite somewhere in the box")
        spectra.append(np.abs(scipy.fft.dct(values, axis=1)).max((0, 2)) / _FIBRE_NODES)
        largest = max(largest, np.abs(values).max())
    return spectra, largest or 1e-100


@jax.jit
def _both_ways(kernel: Kernel, lines: Array, others: Array) -> Array:
    x = lines.reshape(-1, lines.shape[-1])
    values = jnp.hstack([gram_matrix(kernel, x, others), gram_matrix(kernel, others, x).T])
    return values.reshape(*lines.shape[:2], -1)


def _directions(
    kernel: Kernel, basis: Chebyshev, *, cutoff: float = 0, rank: int = 0
) -> Coefficients:
    """The kernel's first `rank` right singular functions, or else those above `cutoff`."""
    root = np.sqrt(basis.quadrature()[1])
    matrix = np.asarray(_at_nodes(kernel, basis), float) * root * root[:, None]
    rng = np.random.default_rng(0)
    noise = 4 * np.finfo(basis.low.dtype).eps
    # A random sketch half as wide again as the rank finds it reliably.
    for width in [2 * rank] if rank else [96, 384, 1152, MAX_RANK * 3 // 2]:
        width = min(width, len(matrix))
        span = np.linalg.qr(matrix @ rng.standard_normal((len(matrix), width)))[0]
        vectors, values, _ = np.linalg.svd(matrix.T @ span, full_matrices=False)
        found = rank or max(1, int(np.sum(values > max(cutoff, noise * values[0]))))
        if found <= MAX_RANK and (found <= width * 2 // 3 or width == len(matrix)):
            return _project(basis, (vectors[:, :found] / root[:, None]).astype(basis.low.dtype))
        # A level floor far below the leading values is a spike, such as a nugget.
        if 1e-3 * values[0] > values[width // 2] < 1.2 * values[width * 2 // 3]:
            break
    raise NotExpandableError(f"the kernel has a narrow feature, or a rank above {MAX_RANK}")


_project = jax.jit(Chebyshev.project)


@jax.jit
def _at_nodes(kernel: Kernel, basis: Chebyshev) -> Float[Array, "terms terms"]:
    nodes = basis.place(basis.quadrature()[0])
    return gram_matrix(kernel, nodes, nodes)
