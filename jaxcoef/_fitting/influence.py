"""How each row bears on its own fitted value, from which leave-one-out and GCV follow.

With `A = K / T`, `W = diag(weights)` and `m = sqrt(lam)`, the fit solves

    [ m     A ] [ residual / m ]   [ y ]
    [ A'W  -m ] [   T * coef   ] = [ 0 ].

Dropping row `i` and its centre deletes two rows and columns, which is a 2 by 2 correction with the
matching entries of the inverse. Chosen centres stay, and then only the first entry counts. One SVD
gives the entries for every `lam`. Derivatives in anything else go through an inverse, since
those of an SVD are NaN at tied singular values.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._core import tolerances
from .._core.hardware import tile_rows
from .._core.numerics import matmul, nonzero, poison
from .._core.workarounds import any_in_batch, rerun_if
from .._kernels.operator import Skeleton
from .._sampling.data import Data
from .._sampling.source import Sample
from .._solvers.base import Directions
from .._solvers.centres import Design, Factors
from .._solvers.dense import BySVD, DenseRidge, ThinRidge, thin_form
from .._solvers.derivative import Lams
from .._solvers.skeleton import is_harmless
from .._solvers.spectrum import row_products, tikhonov

# Up to this size, one row may decide its own fitted value, and the whole matrix is cheap.
_FEW_ROWS = 256


class Totals(NamedTuple):
    """Weighted sums over rows, which add over blocks. Squares are averaged over the outputs."""

    left_out: Lams
    residual: Lams
    slack: Lams
    weight: Lams

    def loo(self) -> Lams:
        return self.left_out

    def gcv(self) -> Lams:
        # A row of no weight has no leverage, and would hide an interpolant in a plain mean.
        return self.residual / nonzero(self.slack / nonzero(self.weight)) ** 2


CLOSED_FORMS = {"loo": Totals.loo, "gcv": Totals.gcv}


def require_criterion(criterion: str) -> str:
    if criterion not in (*CLOSED_FORMS, "kfold", "holdout"):
        raise ValueError(f"criterion must be 'loo', 'gcv', 'kfold' or 'holdout', got {criterion!r}")
    return criterion


class Influence(NamedTuple):
    """A fit, and the diagonals of the inverse's four blocks, each times `sqrt(lam)`."""

    residual: Float[Array, "lams outputs T"]
    # 1 - H[i, i].
    slack: Float[Array, "lams 1 T"]
    weights: Float[Array, " T"]
    # The rest matters only where a row takes its centre with it. This is sqrt(lam) * T * coef.
    solution: Any = 0.0
    upper: Any = 0.0
    lower: Any = 0.0
    shrinkage: Any = 1.0

    def left_out(self) -> Float[Array, "lams outputs T"]:
        """Each row's residual in the fit without it."""
        determinant = self.slack * self.shrinkage + self.upper * self.lower
        return (self.residual * self.shrinkage + self.upper * self.solution) / determinant

    def totals(self, is_weighted: bool = False) -> Totals:
        """`is_weighted` says that the residuals carry `sqrt(weights)` already."""
        weights = jnp.ones_like(self.weights) if is_weighted else self.weights
        squares = (jnp.square(r).mean(1) for r in (self.left_out(), self.residual))
        slack = matmul(self.slack[:, 0], self.weights)
        weight = jnp.broadcast_to(self.weights.sum(), slack.shape)
        return Totals(matmul(next(squares), weights), matmul(next(squares), weights), slack, weight)


class Scored(eqx.Module):
    """One sample's fits. Only `by_inverse` is differentiated in anything but `lam`."""

    @abc.abstractmethod
    def by_spectrum(self, lam: Lams) -> Totals: ...

    @abc.abstractmethod
    def by_inverse(self, lam: Float[Array, "1"]) -> Totals: ...

    @abc.abstractmethod
    def status(self, lam: Lams) -> Int[Array, " lams"]: ...


def scored(sample: Sample) -> Scored:
    rows, centres = sample.source.capacity, sample.centres
    if centres and len(centres.points) < rows:
        if rows > _FEW_ROWS:
            design = Design.of(sample)
            fixed = lax.stop_gradient(design)
            return _OverFewCentres(design, fixed.refined(fixed.plain_factors()))
        # Centres that do not count make the matrix square, so its SVD spans every residual.
        points = jnp.pad(centres.points, [(0, rows - len(centres.points)), (0, 0)], "edge")
        sample = sample._replace(centres=centres._replace(points=points))
    data = sample.whole()
    gram = sample.gram(data)
    system = DenseRidge(gram.stored(), *DenseRidge.terms(data, sample.centres))
    return _OverManyCentres(system) if sample.centres else _OverRows(system, thin_form(gram))


def spectral_influence(
    system: BySVD, lam: Lams, drops_centres: bool = True, svd: tuple | None = None
) -> Influence:
    """The influence of the weighted problem, whose residuals carry `sqrt(weights)`."""
    u, s, vt = svd or system.svd()
    z = matmul(system.weighted_y(), u)[None]
    gains, lam = tikhonov(s**2, lam[:, None]), lam[:, None, None]
    kept, passed = lam * gains, jnp.sqrt(lam) * s[None, None] * gains
    # The slack is a sum of positive terms, and so suffers no cancellation.
    rows = Influence(row_products(kept * z, u), row_products(kept, u**2), system.weights)
    if not drops_centres:
        return rows
    coupling = matmul(passed, u.T * vt)
    both = Influence(*rows[:3], matmul(passed * z, vt), coupling, coupling, matmul(kept, vt**2))
    if len(s) == len(u):
        return both
    # A thin factorization leaves out the directions that no fit can follow.
    return both._replace(
        residual=both.residual + (system.weighted_y()[None] - row_products(z, u)),
        slack=both.slack + (1 - (u**2).sum(1))[None, None],
        shrinkage=both.shrinkage + (1 - (vt**2).sum(0))[None, None],
    )


def _is_resolved(slack: Array) -> Array:
    """A row that decides its own fitted value loses a slack that is found by subtraction."""
    least = 10 * jnp.finfo(slack.dtype).eps / tolerances.ACCURACY(slack.dtype)
    return (slack > least).all((1, 2))


def totals_along(directions: Directions, sample: Sample, lam: Lams) -> Totals:
    """The same for a matrix of low rank, by one more pass over the rows."""
    squares, left, right, cross, _ = directions
    gains, root = tikhonov(squares, lam[:, None]), jnp.sqrt(lam)[:, None, None]
    solutions, gains = gains * cross[None], gains / sample.size.astype(lam.dtype)

    def term(block: Data) -> Totals:
        a, b, weights = left(block.x), right(block.x), block.row_weights
        coupling = root * row_products(gains, a * b)
        return Influence(
            residual=block.y.T[None] - row_products(solutions, a),
            slack=1 - weights[None, None] * row_products(gains, a**2),
            weights=weights,
            solution=root * row_products(solutions, b),
            upper=coupling,
            lower=coupling * weights[None, None],
            shrinkage=1 - row_products(gains * squares[None, None], b**2),
        ).totals()

    return sample.total(term, tile_rows(8 * max(len(squares), len(lam))))


class _Whole(Scored):
    system: DenseRidge

    def status(self, lam: Lams) -> Array:
        return self.system.status(self.system.norm(), lam)

    @property
    def matrix(self) -> Array:
        return self.system.gram.matrix * self.system.columns[None]


class _OverRows(_Whole):
    # A skeleton of the matrix, and its error.
    thin: tuple[Skeleton, Array] | None

    def by_spectrum(self, lam: Lams) -> Totals:
        def whole() -> Totals:
            return spectral_influence(self.system, lam).totals(is_weighted=True)

        if self.thin is None:
            return whole()
        system = ThinRidge(self.thin[0], self.system.weights, self.system.columns, self.system.y)

        def quick() -> tuple[Totals, Array]:
            found = spectral_influence(system, lam)
            holds = _is_resolved(found.slack) & _is_resolved(found.shrinkage)
            return found.totals(is_weighted=True), holds

        is_too_rough = any_in_batch(~is_harmless(self.thin[1], system.norm(), lam, 2))
        totals, holds = lax.cond(is_too_rough, lambda: (Totals(*4 * [lam]), lam < 0), quick)
        return rerun_if(~holds, whole, totals)

    def by_inverse(self, lam: Lams) -> Totals:
        a, weights, root = self.matrix, self.system.weights, jnp.sqrt(lam[0])
        size, eye = len(a), root * jnp.eye(len(a), dtype=a.dtype)
        inverse = root * jnp.linalg.inv(jnp.block([[eye, a], [a.T * weights[None], -eye]]))
        residual, solution = jnp.split(row_products(self.system.y, inverse[:, :size])[None], 2, -1)
        diagonal, upper, lower = (jnp.diagonal(inverse, k)[None, None] for k in (0, size, -size))
        slack, shrinkage = diagonal[..., :size], -diagonal[..., size:]
        return Influence(residual, slack, weights, solution, upper, lower, shrinkage).totals()


class _OverManyCentres(_Whole):
    """At least as many as the rows."""

    def by_spectrum(self, lam: Lams) -> Totals:
        return spectral_influence(self.system, lam, drops_centres=False).totals(is_weighted=True)

    def by_inverse(self, lam: Lams) -> Totals:
        a, weights = self.matrix, self.system.weights
        shifted = row_products(a, a) * weights[None] + lam[0] * jnp.eye(len(a), dtype=a.dtype)
        inverse = lam[0] * jnp.linalg.inv(shifted)
        residual = row_products(self.system.y, inverse)[None]
        return Influence(residual, jnp.diag(inverse)[None, None], weights).totals()


class _OverFewCentres(Scored):
    """One more pass over the rows gives their leverages."""

    design: Design
    factors: Factors

    def status(self, lam: Lams) -> Array:
        return self.factors.status(lam)

    def by_spectrum(self, lam: Lams) -> Totals:
        spectrum = self.factors.spectrum
        gains = tikhonov(spectrum.squares, lam[:, None])
        solutions = gains * self.factors.cross[None]
        return self._totals(spectrum.vectors, solutions, lambda z: matmul(gains, z**2), False)

    def by_inverse(self, lam: Lams) -> Totals:
        # In this basis the matrix is close to the identity, so its inverse is accurate.
        spectrum = self.factors.spectrum
        gains = tikhonov(spectrum.squares, lax.stop_gradient(lam[0]))
        turn = spectrum.vectors * jnp.sqrt(gains)[:, None]

        def moments(block: Data) -> tuple[Array, Array]:
            z = self.design.features(block, turn)
            weighted = z * block.row_weights[None]
            return row_products(weighted, z), matmul(weighted, block.y).T

        normal, cross = self.design.total(moments, True)
        inverse = jnp.linalg.inv(normal + jnp.diag(lam[0] * gains))

        def leverages(z: Array) -> Array:
            return (matmul(inverse, z) * z).sum(0)[None, None]

        return self._totals(turn, matmul(cross, inverse)[None], leverages, True)

    def _totals(self, turn: Array, t: Array, leverages: Callable, reversible: bool) -> Totals:
        def term(block: Data) -> Totals:
            z, weights = self.design.features(block, turn), block.row_weights
            slack = 1 - weights[None, None] * leverages(z)
            totals = Influence(block.y.T[None] - matmul(t, z), slack, weights).totals()
            return totals._replace(left_out=poison(totals.left_out, _is_resolved(slack)))

        return self.design.total(term, reversible)
