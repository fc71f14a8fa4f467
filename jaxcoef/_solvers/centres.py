"""The fit over chosen centres, in time linear in `T` and memory independent of it.

With `A = diag(sqrt(weights)) K / sqrt(T m)`, the normal matrix `N = A'A` is only `m` by `m`, and
one pass forms it. That loses `eps / lam` to rounding. So for a small `lam`, a second pass forms
`N` along its own eigenvectors. Each entry is then accurate beside its own size, and the fit is as
exact as one by an SVD.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core import hardware
from .._core.filters import Filter
from .._core.numerics import matmul, nonzero
from .._core.workarounds import all_finite, any_in_batch, materialized
from .._kernels.algebra import Adjoint, Kernel
from .._kernels.gram import gram_matrix
from .._kernels.operator import Tiled, Vector
from .._sampling.data import Centres, Data
from .._sampling.source import Sample, Source
from .base import Job, Solver
from .derivative import Lams, Path, Powers, System, solve
from .fits import Fit, OverCentres
from .ridge import ridge_status
from .spectrum import Spectrum, eigh, row_products, survives_squaring


class Factors(NamedTuple):
    spectrum: Spectrum
    # `A' sqrt(weights) y`, along the spectrum's vectors.
    cross: Float[Array, "outputs m"]
    # The Frobenius norm of `A`.
    norm: Float[Array, ""]

    def status(self, lam: Lams) -> Array:
        return ridge_status(self.norm, lam, all_finite(self.cross), self.cross.shape[1])


class Design(NamedTuple):
    """`A`, read a block of rows at a time."""

    kernel: Kernel
    centres: Centres
    source: Source
    size: Array

    @classmethod
    def of(cls, sample: Sample) -> Design:
        assert sample.centres
        return cls(sample.kernel, sample.centres, sample.source, sample.size)

    @property
    def columns(self) -> Vector:
        return self.centres.columns(self.size)

    def total(self, term: Callable[[Data], Any], reversible: bool) -> Any:
        height = _block_rows(len(self.centres.points))
        return self.source.total(term, height, 0, self.size, reversible, shown=not reversible)

    def features(self, block: Data, turn: Array) -> Float[Array, "m rows"]:
        """The block's part of `A'` before its weights, along the rows of `turn`."""
        return matmul(turn * self.columns[None], self._values(self.centres.points, block))

    def _values(self, centres: Array, block: Data) -> Float[Array, "m rows"]:
        return gram_matrix(Adjoint(self.kernel), centres, block.x)

    def factors(self, lam: Lams) -> Factors:
        """As accurate as these `lam` need."""
        plain = self.plain_factors()
        is_enough = survives_squaring((lam + plain.spectrum.squares[0]) / nonzero(plain.norm) ** 2)
        return lax.cond(any_in_batch(~is_enough), lambda: self.refined(plain), lambda: plain)

    def plain_factors(self) -> Factors:
        normal, cross = self.moments(None)
        squares, vectors = eigh(normal)
        spectrum = Spectrum(jnp.maximum(squares, 0), vectors.T)
        return Factors(spectrum, matmul(cross, vectors), jnp.sqrt(jnp.trace(normal)))

    def refined(self, plain: Factors) -> Factors:
        normal, cross = self.moments(plain.spectrum.vectors)
        lengths = nonzero(jnp.sqrt(jnp.diag(normal)))[None]
        squares, vectors = eigh(normal / lengths / lengths.T)
        sizes = jnp.sqrt(jnp.where(squares > jnp.finfo(squares.dtype).eps, squares, 0))[None]
        # A square matrix and a right side that pose the same least squares as `A` and `y`.
        root = (vectors * sizes).T * lengths
        y = matmul(cross / lengths, vectors) * (sizes > 0) / nonzero(sizes)
        u, s, vt = jnp.linalg.svd(jnp.nan_to_num(root, posinf=0, neginf=0))
        spectrum = Spectrum(s**2, matmul(vt, plain.spectrum.vectors))
        return Factors(spectrum, matmul(y, u) * s[None], plain.norm)

    def moments(self, turn: Array | None) -> tuple[Array, Array]:
        """`N` and `A' sqrt(weights) y`. XLA has no symmetric product, so half of `N` is summed
        in panels, and mirrored."""
        count = min(max(len(self.centres.points) // 128, 1), 6)

        def term(block: Data) -> tuple[list[list[Array]], Array]:
            weights, points = block.row_weights, self.centres.points
            root = materialized(jnp.sqrt(weights))[None]
            # XLA evaluates a panel far faster than it cuts one from the whole.
            if turn is None:
                panels = [self._values(u, block) * root for u in jnp.array_split(points, count)]
            else:
                panels = [self.features(block, a) * root for a in jnp.array_split(turn, count)]
            lower = [[row_products(a, b) for b in panels[: i + 1]] for i, a in enumerate(panels)]
            return lower, jnp.vstack([matmul(panel, block.y * root.T) for panel in panels])

        lower, cross = self.total(term, False)
        order = range(count)
        whole = [[lower[i][j] if j <= i else lower[j][i].T for j in order] for i in order]
        scales = self.columns if turn is None else jnp.ones_like(self.columns)
        return jnp.block(whole) * jnp.outer(scales, scales), cross.T * scales[None]


class _CentresRidge(System):
    design: Design
    factors: Factors

    def residual(self, t: Vector, output: Array | None) -> Vector:
        """By a pass of its own, so that a derivative costs `m` a row and not `m**2`."""
        (kernel, centres, *_), columns = self.design, self.design.columns

        def term(block: Data) -> Vector:
            gram, weights = Tiled(kernel, block.x, centres.points), block.row_weights
            offset = weights * (0 if output is None else block.y[:, output])
            return gram.there_and_back(-columns * t, weights, offset)[1]

        return columns * self.design.total(term, True)

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        spectrum, cross, _ = self.factors
        return spectrum.powers(cross, lam, filter), self.factors.status(lam)

    def inverse(self, values: Path, lam: Lams) -> Path:
        return self.factors.spectrum.inverse(values, lam)


class OnCentres(Solver):
    """What `LowRank` becomes for chosen centres. It reads the sample itself, for each size."""

    streams: ClassVar[bool] = True
    takes_centres: ClassVar[bool] = True
    takes_filters: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "LowRank"

    def for_job(self, kernel: Kernel, source: Source, box: Any, job: Job) -> Solver:
        raise ValueError("this solver was prepared for chosen centres, and this fit has none")

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        design = Design.of(sample)
        factors = Design.factors(*lax.stop_gradient((design, lams)))
        t, status = solve(_CentresRidge(design, factors), lams, sample.filter)
        coef = t * design.columns[None, None]
        return OverCentres(sample.kernel, design.centres.points, coef, status)

    def block_rows(self, lanes: int) -> int:
        return hardware.power_of_two(hardware.tile_rows(32 * lanes))

    def seconds(self, job: Job) -> float:
        m = job.centres
        nanoseconds = 1e5 + job.size * (50 + m * (1.5 + 0.008 * m)) + 0.12 * m**3
        return hardware.seconds(nanoseconds, job.dtype, gpu_gain=100) + job.seconds_over_centres

    def memory(self, job: Job) -> float:
        m, rows = job.centres, min(job.size, _block_rows(job.centres))
        return (12.0 * m + 3 * rows) * m * job.dtype.itemsize + job.bytes_over_centres


def _block_rows(centres: int) -> int:
    """Each block adds a whole matrix to the totals, so it needs a few rows for each centre."""
    return max(min(hardware.tile_rows(centres), 2**15), min(2 * centres, 4096))
