"""A kernel on a table, factorized once to fit any `y` at any `lam` and leave each row out."""

import abc
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import hardware
from .._core.numerics import matmul
from .._core.status import Status, raise_if_failed
from .._fitting.arguments import Arguments
from .._fitting.centres import over
from .._fitting.estimators import Tikhonov, with_solver
from .._fitting.fit import fit_with, require_success
from .._fitting.influence import spectral_influence
from .._kernels.algebra import Kernel
from .._kernels.gram import gram_matrix
from .._kernels.operator import Tiled
from .._sampling.data import Centres, Data
from .._sampling.source import Given
from .._solvers.base import Job
from .._solvers.centres import Design
from .._solvers.dense import DenseRidge
from .._solvers.spectrum import eigh, row_products, tikhonov
from .table import Table

# Rows go to compiled code in blocks of one height, so that no program depends on their number.
_BLOCK = 2048


class Path(NamedTuple):
    coef: Float[np.ndarray, "lams centres"]
    # For each row that was asked for: its fitted value, its prediction by the fit without it, and
    # 1 less its leverage.
    fitted: Float[np.ndarray, "lams rows"]
    left_out: Float[np.ndarray, "lams rows"]
    slack: Float[np.ndarray, "lams rows"]


class Smoother(abc.ABC):
    kernel: Kernel
    table: Table
    centres: np.ndarray
    # The default grid, for a kernel whose mean square is 1; and that mean square.
    relative_lams: np.ndarray
    scale: float

    @abc.abstractmethod
    def path(self, y: np.ndarray, lams: np.ndarray, rows: Any = slice(None)) -> Path: ...

    def fitted(self, y: np.ndarray, lam: float) -> np.ndarray:
        return self.path(y, np.array([lam])).fitted[0]


class Exact(Smoother):
    """Every point is a centre, and a row that is alone at its point takes that centre with it."""

    relative_lams = np.geomspace(1e-15, 1e2, 35)

    def __init__(self, kernel: Kernel, table: Table) -> None:
        self.kernel, self.table, self.centres = kernel, table, table.points
        points, weights = padded(table.points), padded(table.point_weights)
        *self._factors, norm = _factorized(kernel, points, weights, len(table.points))
        self.scale = float(norm) ** 2

    def path(self, y: np.ndarray, lams: np.ndarray, rows: Any = slice(None)) -> Path:
        table, means, count = self.table, self.table.point_means(y), len(self.centres)
        found = _exact_path(*self._factors, padded(means, "constant"), lams, count)
        status, coef, *by_point = jax.device_get(found)
        raise_if_failed(status, lams)
        residual, slack, alone = (values[:, table.point] for values in by_point)
        # A row that shares its point leaves the centre, and only its own part of the leverage.
        share = table.withheld / table.point_weights[table.point]
        fitted = means[table.point] - residual
        slack = 1 - share + share * slack
        misses = np.where(share < 1, (y - fitted) / slack, alone)
        return Path(coef[:, :count], fitted[:, rows], (y - misses)[:, rows], slack[:, rows])


@jax.jit
def _factorized(kernel: Kernel, x: Array, weights: Array, size: int) -> tuple:
    system = DenseRidge.of(kernel, Data(x, x[:, :1], weights, size, repeats=True))
    return system, system.svd(), system.norm()


@jax.jit
def _exact_path(system: DenseRidge, svd: tuple, y: Array, lams: Array, size: int) -> tuple:
    system = eqx.tree_at(lambda system: system.y, system, y[None])
    influence, columns = spectral_influence(system, lams, svd=svd), system.columns[None]
    residual, alone = (
        r[:, 0] / (columns * size) for r in (influence.residual, influence.left_out())
    )
    coef = influence.solution[:, 0] * columns / jnp.sqrt(lams)[:, None]
    return (
        system.status(jnp.linalg.norm(svd[1]), lams),
        coef,
        residual,
        influence.slack[:, 0],
        alone,
    )


class OverChosen(Smoother):
    """Over some of the points, in time linear in the rows. They stay when a row is left out."""

    # It squares the matrix, and so stops sooner.
    relative_lams = Exact.relative_lams[4:]

    def __init__(self, kernel: Kernel, table: Table, centres: np.ndarray) -> None:
        self.kernel, self.table, self.centres = kernel, table, centres
        self._unit = 1 / math.sqrt(table.weights.sum() * len(centres))
        normal, cross = self._total(_moments, table.y)
        self._cross, self.scale = (table.y, cross), float(np.trace(normal)) * self._unit**2
        if not np.isfinite(self.scale):
            raise ValueError(f"the fit failed: {Status.NOT_FINITE.advice}")
        self._squares, self._vectors = _spectrum(normal, self._unit)

    def path(self, y: np.ndarray, lams: np.ndarray, rows: Any = slice(None)) -> Path:
        gains, solutions, coef = self._solved(y, lams)
        x, weights, y = self.table.x[rows], self.table.withheld[rows], y[rows]
        factors = self.kernel, self.centres, self._vectors, gains, solutions
        found = [_rows(*factors, block) for (block,) in _blocks(x)]
        fitted, leverages = np.concatenate(found, 2)[..., : len(y)]
        slack = np.maximum(1 - weights * leverages, 1e-6)
        return Path(coef, fitted, y - (y - fitted) / slack, slack)

    def fitted(self, y: np.ndarray, lam: float) -> np.ndarray:
        return values(self.kernel, self.table.x, self.centres, self._solved(y, np.array([lam]))[2])[
            0
        ]

    def _solved(self, y: np.ndarray, lams: np.ndarray) -> tuple[np.ndarray, ...]:
        cross = self._cross[1] if y is self._cross[0] else self._total(_cross, y)
        vectors, squares = np.asarray(self._vectors), np.asarray(self._squares)
        gains = tikhonov(squares, lams)
        solutions = gains * (vectors @ np.asarray(cross))
        return gains, solutions, solutions @ vectors

    def _total(self, term: Callable[..., Any], y: np.ndarray) -> Any:
        total = None
        for block in _blocks(self.table.x, y, self.table.weights):
            more = term(self.kernel, self.centres, *block)
            total = jax.block_until_ready(_add(total, more) if total is not None else more)
        return total


def _blocks(x: np.ndarray, *columns: np.ndarray) -> Iterator[list[np.ndarray]]:
    for start in range(0, len(x), _BLOCK):
        rows = slice(start, start + _BLOCK)
        yield [
            padded(x[rows], "edge", _BLOCK),
            *(padded(c[rows], "constant", _BLOCK) for c in columns),
        ]


_add = jax.jit(lambda first, second: jax.tree.map(jnp.add, first, second))


@jax.jit
def _moments(kernel: Kernel, centres: Array, x: Array, y: Array, weights: Array) -> tuple:
    size = jnp.array(len(x))
    design = Design(
        kernel, Centres(centres, jnp.array(len(centres))), Given(x, y, weights, size), size
    )
    (normal, cross), unit = design.moments(None), design.columns[0]
    return normal / unit**2, cross[0] / unit


@jax.jit
def _cross(kernel: Kernel, centres: Array, x: Array, y: Array, weights: Array) -> Array:
    return Tiled(kernel, x, centres).transposed_times(y * weights)


@jax.jit
def _spectrum(normal: Array, unit: float) -> tuple[Array, Array]:
    squares, vectors = eigh(normal * unit**2)
    return jnp.maximum(squares, 0), unit * vectors.T


@jax.jit
def _rows(
    kernel: Kernel, centres: Array, vectors: Array, gains: Array, t: Array, x: Array
) -> Array:
    z = row_products(vectors, gram_matrix(kernel, x, centres))
    return jnp.stack([matmul(t, z), matmul(gains, z**2)])


def padded(array: np.ndarray, mode: Any = "edge", step: int = 64) -> np.ndarray:
    """With rows added up to one of a few lengths, so that cross-validation reuses its programs."""
    return np.pad(array, [(0, -len(array) % step)] + [(0, 0)] * (array.ndim - 1), mode)


def values(kernel: Kernel, x: np.ndarray, centres: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """A row for each row of `coef`."""
    gram = Tiled(kernel, padded(x), padded(centres))
    return np.asarray(gram.times(padded(coef.T, "constant")))[: len(x)].T


def solved(kernel: Kernel, table: Table, lam: float, centres: np.ndarray | None) -> np.ndarray:
    """The coefficients at one `lam` from the library's solvers, which vouch for their digits."""
    x, y, weights = table.points, table.point_means(table.y), table.point_weights
    job = Job.of(len(x), x.shape[1], np.dtype(float), lam)
    given = Arguments(kernel, x, y, np.asarray(lam), weights, job.size, job)
    # Recomputing a matrix of over 4 GiB is slower than storing it, and leaves room for the user.
    here = hardware.current()
    with hardware.planned_for(here._replace(memory=min(here.memory, 2**34))):
        estimator, auto = with_solver(over(centres, Tikhonov()), None, kernel, given.source, job)
        # Below this lam, a Gaussian's steps grow far more slowly than the estimate of time assumes.
        auto.job = auto.job._replace(smallest_lam=max(lam, 1e-8))
        model = fit_with(auto, estimator, given, repeats=centres is None)
    require_success(model, lam)
    return np.asarray(model.coef)
