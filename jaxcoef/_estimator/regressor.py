"""`CoefficientRegressor`."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from .._core import checks
from .._core.function import stage
from .._kernels.algebra import Kernel, as_kernel
from .._kernels.general import Precomputed
from .._kernels.operator import Tiled
from .._kernels.radial import Gaussian
from . import search

_FLOAT = np.dtype(float)


class CoefficientRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Coefficient-regularized kernel regression that sets itself up from raw data, in float64.

    Whatever is left as None is chosen by exact leave-one-out. A sample weight counts repeats of a
    row, of its centre too, and the weights are scaled to mean 1.

    Args:
        kernel: "rbf", a Gaussian on standardized features; "precomputed", where `X` is
            `K[i, j] = k(x_i, centre_j)`, symmetric and positive or not; or a jaxcoef kernel or JAX
            function of two points, which sees the features as they are.
        width: the width of "rbf", in standard deviations.
        lam: as in `jaxcoef.fit`; one value, or several to choose from.
        fit_intercept: whether to subtract the mean of `y` first.

    Attributes:
        lam_: the `lam` of the fit.
        width_: the width, for "rbf".
        intercept_: the mean of `y`, or 0.
        centres_: the distinct training points as the kernel sees them, or their indices.
        dual_coef_: one coefficient, or one row of them, for each of `centres_`.
    """

    def __init__(
        self,
        kernel: Any = "rbf",
        *,
        width: float | None = None,
        lam: Any = None,
        fit_intercept: bool = True,
    ) -> None:
        self.kernel = kernel
        self.width = width
        self.lam = lam
        self.fit_intercept = fit_intercept

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is("precomputed")
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Choose whatever is None, and fit. `y` has shape `(T,)` or `(T, m)`."""
        if not (callable(self.kernel) or self._is("rbf") or self._is("precomputed")):
            raise ValueError(
                f"kernel must be 'rbf', 'precomputed' or a function, got {self.kernel!r}"
            )
        if self.width is not None and not self._is("rbf"):
            raise ValueError("width applies only to kernel='rbf'; set it in the kernel itself")
        X, y = validate_data(self, X, y, dtype=float, multi_output=True, y_numeric=True)
        if self._is("precomputed") and X.shape[0] != X.shape[1]:
            raise ValueError(f"X must be square for kernel='precomputed', got shape {X.shape}")
        y = np.asarray(y, float)
        lams = None if self.lam is None else np.sort(checks.regularization("lam", self.lam), None)
        points = np.arange(len(X), dtype=float)[:, None] if self._is("precomputed") else X
        table = search.Table.of(points, y.reshape(len(y), -1), _weights(sample_weight, len(y)))

        intercept = np.average(table.y, 0, table.weights) * bool(self.fit_intercept)
        as_given: tuple[np.ndarray, np.ndarray] = np.zeros(1), np.ones(1)
        self._offset, self._scale = _standardization(table) if self._is("rbf") else as_given
        table = table._replace(
            x=(table.x - self._offset) / self._scale,
            y=table.y - intercept,
            row_y=table.row_y - intercept,
        )
        with jax.enable_x64(True):
            sample = table.thinned(search.LARGEST_SEARCH)
            fits = [
                search.best_fit(k, sample, lams, reach) for k, reach in self._kernels(X, sample)
            ]
            _, lam, kernel, coef = min(fits, key=lambda fit: fit.score)
            if sample is not table:
                # The best lam * T hardly depends on T.
                lam *= len(sample.x) / len(table.x) if lams is None else 1
                coef = search.large_fit(kernel, table, lam)
        if isinstance(kernel, Gaussian) and self._is("rbf"):
            self.width_ = float(kernel.width)
        self._kernel = None if self._is("precomputed") else kernel
        self.lam_, self.centres_ = lam, table.x
        self.dual_coef_ = coef.reshape(-1, *y.shape[1:])
        self.intercept_ = intercept.reshape(y.shape[1:])[()]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """For "precomputed", `X` holds the kernel between new points and the training points."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=float, reset=False)
        if self._kernel is None:
            return X[:, self.centres_[:, 0].astype(int)] @ self.dual_coef_ + self.intercept_
        with jax.enable_x64(True):
            points = map(search.padded, [(X - self._offset) / self._scale, self.centres_])
            values = Tiled(self._kernel, *points).times(search.padded(self.dual_coef_, "constant"))
        return np.asarray(values)[: len(X)] + self.intercept_

    def __getstate__(self) -> dict[str, Any]:
        """A traced function cannot be pickled, so keep its numbers and trace it again."""
        state = dict(super().__getstate__())
        state["_numbers"] = jax.tree.leaves(state.pop("_kernel", None))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        numbers = state.pop("_numbers", None)
        super().__setstate__(state)
        self._kernel = None
        if hasattr(self, "centres_") and not self._is("precomputed"):
            with jax.enable_x64(True):
                kernel = Gaussian(self.width_) if self._is("rbf") else self.kernel
                leaves, structure = jax.tree.flatten(_staged(kernel, self.centres_))
            self._kernel = jax.tree.unflatten(structure, numbers or leaves)

    def _is(self, name: str) -> bool:
        return isinstance(self.kernel, str) and self.kernel == name

    def _kernels(self, X: np.ndarray, table: search.Table) -> list[tuple[Kernel, float | None]]:
        """The kernels to try, and how far from the data each must stay tame."""
        if not self._is("rbf"):
            return [
                (_staged(Precomputed(X) if self._is("precomputed") else self.kernel, table.x), None)
            ]
        distance = search.median_distance(table.x)
        widths = distance * search.WIDTHS[::-1]
        if self.width is not None:
            widths = np.array([checks.parameter("width", self.width, checks.POSITIVE)])
        guarded = self.lam is None
        return [
            (_staged(Gaussian(w), X), 2 * min(w, distance) if guarded else None) for w in widths
        ]


def _staged(kernel: Any, x: np.ndarray) -> Kernel:
    return stage(as_kernel(kernel), x.shape[1], _FLOAT)


def _weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = np.asarray(
        checks.real_array("sample_weight", 1 if sample_weight is None else sample_weight)
    )
    if weights.shape not in ((), (rows,)):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weights.shape}")
    checks.require("sample_weight", weights, checks.NON_NEGATIVE)
    if not weights.any():
        raise ValueError("sample_weight must hold at least one non-zero number")
    return np.broadcast_to(weights.astype(float), rows)


def _standardization(table: search.Table) -> tuple[np.ndarray, np.ndarray]:
    mean = np.average(table.x, 0, table.weights)
    deviation = np.sqrt(np.average((table.x - mean) ** 2, 0, table.weights))
    return mean, np.where(np.ptp(table.x, axis=0) > 0, deviation, np.inf)
