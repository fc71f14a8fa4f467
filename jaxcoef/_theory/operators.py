"""The integral operators of a problem, by Nyström's method.

With nodes `u` and weights `w` for `rho`, a function is the vector `sqrt(w) f(u)`, and `L_K` is the
matrix `sqrt(w) K(u, u) sqrt(w)`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core import checks
from .._core.hardware import require_memory
from .._fitting.model import Model
from .._kernels.algebra import Adjoint, Factored, Kernel, Point
from .._sampling.problem import Problem, require_problem, staged
from .discrete import marginals_of
from .host import FLOAT, in_float64, of_a_point, table, tabulate
from .parts import MOST_NODES

# Below this fraction of the largest, a singular value has too few digits to divide by.
_INVERTIBLE = 1e-7


class Mercer(Factored):
    """`sum(weights * K(x, nodes) * K(u, nodes))`."""

    kernel: Kernel
    nodes: Any
    weights: Any

    def rank(self, dim: int) -> int:
        return len(self.nodes)

    def features(self, x: Point) -> tuple[jax.Array, jax.Array]:
        row = jax.vmap(self.kernel, (None, 0))(x, jnp.asarray(self.nodes))
        return row * self.weights, row


def as_model(kernel: Kernel, centres: np.ndarray, coef: np.ndarray) -> Model:
    """The functions whose coefficients lie along the last axis."""
    zeros = np.zeros(coef.shape[:-1])
    fields: Any = coef, centres, kernel, zeros.astype(np.int8), zeros
    return Model(*fields)


def default_nodes(problem: Problem) -> int:
    return 576 if require_problem(problem).dim == 1 else 2048


class Operators:
    """`L_K f = integral of K(., u) f(u) d rho(u)`, its adjoint, and `L~ = L_K L_K*`.

    A function `f` is a JAX function of one point, or a `Model` with a single `lam`. Functions come
    back as `Model`s that predict NumPy arrays in float64.

    Args:
        problem: its noise plays no part.
        nodes: roughly how many quadrature nodes; by default 576 in one dimension and 2048 in more.
            On a line, more are added at the target's jumps, cusps and spikes.

    Attributes:
        singular_values: those of `L_K`, in decreasing order.
    """

    @in_float64
    def __init__(self, problem: Problem, nodes: int | None = None) -> None:
        nodes = default_nodes(problem) if nodes is None else checks.count("nodes", nodes, 64)
        if nodes > MOST_NODES:
            raise ValueError(f"nodes must be at most {MOST_NODES}, got {nodes}")
        self.problem = staged(problem, FLOAT)
        self.marginal = marginals_of(self.problem, nodes)
        self.nodes, self.weights = self.marginal.measure(self.marginal.limit)
        size = len(self.nodes)
        require_memory(9 * size**2 * FLOAT.itemsize, f"an SVD on {size} nodes", "lower nodes")
        self.root = np.sqrt(self.weights)
        matrix = table(self.problem.kernel, self.nodes, self.nodes) * self.root
        self.left, self.singular_values, right = np.linalg.svd(self.root[:, None] * matrix)
        self.right = right.T
        self.target = self.root * tabulate(self.problem.target, self.nodes)

    def apply(self, f: Any) -> Model:
        """`L_K f`."""
        return self.integral(self._vector(f))

    def adjoint(self, f: Any) -> Model:
        """`L_K* f`, the integral of `K(u, .) f(u)`."""
        return self.integral(self._vector(f), adjoint=True)

    def singular_functions(self, count: int) -> tuple[Model, Model]:
        """The first `phi_j` and `psi_j`, orthonormal, with `L_K psi_j = s_j phi_j`."""
        if checks.count("count", count) > self.rank:
            raise ValueError(f"count must be at most the numerical rank {self.rank}, got {count}")
        left, right = (v[:, :count] / self.singular_values[:count] for v in (self.left, self.right))
        return self.integral(right.T), self.integral(left.T, adjoint=True)

    def power(self, f: Any, r: float) -> Model:
        """`L~**r f`. Below `r = 1/2` it leaves out singular values under 1e-7 of the largest."""
        r = checks.parameter("r", r)
        kept = slice(None if r >= 0.5 else self.rank)
        scaled = self._vector(f) @ self.left[:, kept] * self.singular_values[kept] ** (2 * r - 1)
        return self.integral(self.right[:, kept] @ scaled)

    def isometry(self, f: Any, adjoint: bool = False) -> Model:
        """`V f`, or `V* f`, for the partial isometry in the polar form `L_K* = V L~**(1/2)`."""
        kept = slice(self.rank)
        vectors = (self.right if adjoint else self.left)[:, kept]
        scaled = self._vector(f) @ vectors / self.singular_values[kept]
        return self.integral(vectors @ scaled, adjoint=not adjoint)

    def norm(self, f: Any) -> float:
        """The norm in L2(rho)."""
        return float(np.linalg.norm(self._vector(f)))

    def source_norm(self, r: float, f: Any = None) -> float:
        """`|L~**-r f|`, for the target by default; infinite if the sum does not converge."""
        vector = self.target if f is None else self._vector(f)
        coefficients, size = vector @ self.left, np.linalg.norm(vector)
        resolved = self.singular_values > 1e-12 * self.singular_values[0]
        if np.linalg.norm(coefficients[~resolved]) > 1e-9 * size:
            return np.inf
        # Rounding in a coefficient must not be divided by a tiny singular value.
        used = resolved & (np.abs(coefficients) > 1e-11 * size)
        terms = (
            coefficients[used] / self.singular_values[used] ** (2 * checks.parameter("r", r))
        ) ** 2
        # The last modes that the nodes or float64 can resolve must not carry the sum.
        last = (np.arange(len(vector)) > len(vector) // 4) | (
            self.singular_values < 1e-9 * self.singular_values[0]
        )
        return (
            float(np.sqrt(terms.sum())) if terms[last[used]].sum() <= 0.05 * terms.sum() else np.inf
        )

    def rkhs_norm(self, f: Any) -> float:
        """The norm in the RKHS of `K~`."""
        return self.source_norm(0.5, f)

    @in_float64
    def mercer_kernel(self, size: int | None = None) -> Kernel:
        """`K~`; or with `size`, `K^`, the same integral against the mean of the first marginals."""
        excess = (
            0 if size is None else self.marginal.excess(np.array([checks.count("size", size)]))[0]
        )
        return Mercer(self.problem.kernel, *self.marginal.measure(self.marginal.limit + excess))

    @property
    def rank(self) -> int:
        """How many singular values have enough digits to divide by."""
        return int(np.count_nonzero(self.singular_values > _INVERTIBLE * self.singular_values[0]))

    @in_float64
    def _vector(self, f: Any) -> np.ndarray:
        """`sqrt(w) f(u)`, in which L2(rho) is Euclidean."""
        if not isinstance(f, Model):
            return self.root * tabulate(of_a_point(f, self.problem.dim), self.nodes)
        if f.status.size != 1 or f.outputs not in ((), (1,)):
            raise ValueError(
                f"f must be one function, got a Model with coef of shape {f.coef.shape}"
            )
        return self.root * np.ravel(f(self.nodes))

    def integral(self, vector: np.ndarray, adjoint: bool = False) -> Model:
        """`L_K f` or `L_K* f`, given `sqrt(w) f(u)`."""
        kernel = self.problem.kernel
        return as_model(Adjoint(kernel) if adjoint else kernel, self.nodes, self.root * vector)
