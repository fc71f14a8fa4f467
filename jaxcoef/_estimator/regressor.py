"""`CoefficientRegressor`."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted, validate_data

from .._core import checks
from .._core.function import stage
from .._core.program import as_numpy
from .._kernels.algebra import Kernel, as_kernel
from .._kernels.general import Precomputed
from . import parameters
from .scaling import Scaling
from .search import Search, Shape, gaussian
from .table import Table, is_discrete
from .target import Found, Target, fit_target

_PRECOMPUTED = "compute the matrix of similarities yourself, and pass it with kernel='precomputed'"


class CoefficientRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Coefficient-regularized kernel regression that sets itself up from raw data, in float64.

    Whatever is left as None is chosen by leave-one-out, for each target on its own. A sample weight
    counts repeats of a row, and the weights are scaled to mean 1.

    Args:
        kernel: "rbf", a Gaussian on scaled features; "precomputed", where `X` is
            `K[i, j] = k(x_i, centre_j)`, symmetric and positive or not; or a jaxcoef kernel or JAX
            function of two points, which sees the features as they are. A kernel's fields are
            nested parameters, such as `kernel__width`.
        width: for "rbf", in standard deviations; a number, or one for each feature. By default,
            each feature gets its own if that predicts better than a single one.
        lam: as in `jaxcoef.fit`; one value, or several to choose from.
        loss: "squared", or "huber" for outliers in `y`. Huber's scale is taken from the residuals.
        exact: whether every point must be a centre, in time quadratic in their number. By default,
            a large table takes as many centres as help, and at most 4096.
        fit_intercept: whether to subtract the mean of `y` first.
        verbose: whether to print each step of the search.

    Attributes:
        lam_: the `lam` of the fit; for several targets, one for each.
        width_: for "rbf", a number or one for each feature; for several targets, a row for each.
            It is measured after the scaling, which may have drawn in a long tail.
        intercept_: the mean of `y`, or 0.
        huber_scale_: with that loss, the size of residual beyond which it is linear.
        n_centres_: how many centres the fit has.
        centres_: those rows of `X`, or for "precomputed" a column of their indices.
        dual_coef_: one coefficient, or one row of them, for each of `centres_`.
        loo_residuals_: `y` less the prediction of each row by the fit without it.
        loo_score_: the R² of those predictions. The search raised it, so it is a little optimistic.

    Example:
        >>> import numpy as np
        >>> from jaxcoef.sklearn import CoefficientRegressor
        >>> X = np.random.default_rng(0).random((60, 1))
        >>> CoefficientRegressor().fit(X, 100 * X[:, 0] ** 2).predict([[0.5]]).round(1)
        array([25.])
    """

    def __init__(
        self,
        kernel: Any = "rbf",
        *,
        width: Any = None,
        lam: Any = None,
        loss: str = "squared",
        exact: bool = False,
        fit_intercept: bool = True,
        verbose: bool = False,
    ) -> None:
        self.kernel = kernel
        self.width = width
        self.lam = lam
        self.loss = loss
        self.exact = exact
        self.fit_intercept = fit_intercept
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise, tags.input_tags.sparse = _is(self.kernel, "precomputed"), True
        return tags

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """With `deep`, the kernel's fields too."""
        return super().get_params(deep) | (parameters.nested(self.kernel, "kernel") if deep else {})

    def set_params(self, **params: Any) -> Self:
        """A nested parameter replaces the kernel with a changed copy."""
        inner = {name: params.pop(name) for name in list(params) if name.startswith("kernel__")}
        super().set_params(**params)
        for name, value in sorted(inner.items()):
            self.kernel = parameters.changed(self.kernel, name.removeprefix("kernel__"), value)
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Choose whatever is None, and fit. `y` has shape `(T,)` or `(T, m)`."""
        # A refit that fails leaves no part of an earlier fit behind.
        for name in [name for name in vars(self) if name.endswith("_") or name == "_targets"]:
            delattr(self, name)
        X, y = self._validated(X, y=y, multi_output=True, y_numeric=True)
        y = np.asarray(y.toarray() if sparse.issparse(y) else y, float)
        columns, weights = y.reshape(len(y), -1), _weights(sample_weight, len(y))
        kept, options = weights > 0, (bool(self.fit_intercept), self.loss == "huber")
        with jax.enable_x64(True):
            search = self._search(X)
            tables = self._tables(search, X, columns, weights)
            found = [fit_target(search, table, *options) for table in tables]
        self._given, self._targets = copy.deepcopy(self.kernel), [each.target for each in found]
        is_matrix = _is(self.kernel, "precomputed")
        self._kernel = None if is_matrix else search.kernel or gaussian(X.shape[1])
        self._describe(found, y.shape[1:])
        left_out = np.zeros_like(columns)
        left_out[kept] = np.column_stack([each.left_out for each in found])
        if not kept.all():
            left_out[~kept] = self._predicted(X[~kept])
        self.loo_residuals_ = (columns - left_out).reshape(y.shape)
        unit = np.where(columns.any(0), np.abs(columns).max(0), 1)
        self.loo_score_ = np.nan
        if len(y) > 1:
            self.loo_score_ = r2_score(columns / unit, left_out / unit, sample_weight=weights)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """For "precomputed", `X` holds the kernel between new points and the training points."""
        check_is_fitted(self, "dual_coef_")
        return self._predicted(self._validated(X, reset=False)).reshape(
            -1, *self.dual_coef_.shape[1:]
        )

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """`(low, high)`, between which a new `y` falls with the chance `level`.

        They are the prediction plus two quantiles of the leave-one-out residuals, so the noise may
        have any law. The chance is an average over points like the training ones, and the width is
        the same everywhere. With too few rows for that level, it is infinite.
        """
        level, centre = checks.parameter("level", level, checks.OPEN_UNIT), self.predict(X)
        if self._targets[0].misses is None:
            raise ValueError("this estimator was saved without its residuals; fit it again")
        ends = np.array([target.interval(level) for target in self._targets]).T
        low, high = (centre + end.reshape(centre.shape[1:]) for end in ends)
        return low, high

    def __getstate__(self) -> dict[str, Any]:
        """A traced function cannot be pickled, so keep its numbers and trace it again."""
        state = dict(super().__getstate__())  # type: ignore
        state["_numbers"] = jax.tree.leaves(state.pop("_kernel", None))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        numbers = state.pop("_numbers", None)
        super().__setstate__(state if "loss" in state else _from_release_0_2(state))
        self._kernel = None
        if hasattr(self, "dual_coef_") and not _is(self._given, "precomputed"):
            with jax.enable_x64(True):
                self._kernel = gaussian(self.n_features_in_)
                if callable(self._given):
                    leaves, structure = jax.tree.flatten(_staged(self._given, self.n_features_in_))
                    self._kernel = jax.tree.unflatten(structure, numbers or leaves)

    def _validated(self, X: Any, **options: Any) -> Any:
        try:
            found = validate_data(self, X, dtype=float, accept_sparse="csr", **options)
        except ValueError as error:
            if "could not convert string" not in str(error):
                raise
            raise ValueError(f"{error}. Encode text as numbers, or {_PRECOMPUTED}") from None
        X, *y = found if "y" in options else [found]
        X = X.toarray() if sparse.issparse(X) else X
        return (X, *y) if y else X

    def _search(self, X: np.ndarray) -> Search:
        kernel, width, dim = self.kernel, self.width, X.shape[1]
        if not (callable(kernel) or _is(kernel, "rbf") or _is(kernel, "precomputed")):
            raise ValueError(f"kernel must be 'rbf', 'precomputed' or a function, got {kernel!r}")
        if self.loss not in ("squared", "huber"):
            raise ValueError(f"loss must be 'squared' or 'huber', got {self.loss!r}")
        if width is not None:
            if not _is(kernel, "rbf"):
                raise ValueError("width applies only to kernel='rbf'; set it in the kernel itself")
            width = np.array(checks.parameter("width", width, checks.POSITIVE, max_ndim=1), float)
            if width.size not in (1, dim):
                raise ValueError(f"width has {width.size} entries, but X has {dim} features")
        if _is(kernel, "precomputed"):
            if len(X) != dim:
                raise ValueError(f"X must be square for kernel='precomputed', got shape {X.shape}")
            kernel = jax.device_put(_staged(Precomputed(X), 1))
        else:
            kernel = _staged(kernel, dim) if callable(kernel) else None
        lams = None if self.lam is None else np.sort(checks.regularization("lam", self.lam), None)
        lams = None if lams is None else lams.astype(float)
        return Search(
            kernel, width, lams, bool(self.exact), print if self.verbose else lambda _: None
        )

    def _tables(
        self, search: Search, X: np.ndarray, columns: np.ndarray, weights: np.ndarray
    ) -> Iterator[Table]:
        kept, points, features = weights > 0, X, X
        counts = np.full(kept.sum(), is_discrete(X[kept]))
        if _is(self.kernel, "precomputed"):
            points = np.arange(len(X), dtype=float)[:, None]
            features = X @ np.random.default_rng(0).standard_normal((len(X), 8))
        chooses = search.finds_width or search.lams is None or len(search.lams) > 1
        for y in columns.T:
            table = Table.of(points[kept], y[kept], weights[kept], counts)
            by_point = np.zeros((len(table.points), features.shape[1]))
            by_point[table.point[table.row]] = features[kept]
            yield table.without_copies(by_point) if chooses else table

    def _describe(self, found: list[Found], outputs: tuple) -> None:
        def by_target(values: list) -> Any:
            return np.array(values) if len(found) > 1 else values[0]

        self.lam_ = by_target([each.lam for each in found])
        self.intercept_ = np.reshape([each.target.intercept for each in found], outputs)[()]
        if _is(self.kernel, "rbf"):
            widths = [np.array(each.target.shape.width)[()] for each in found]
            self.width_ = by_target(
                [w * np.ones(self.n_features_in_) if found[1:] else w for w in widths]
            )
        if self.loss == "huber":
            self.huber_scale_ = by_target([each.huber_scale for each in found])
        self.centres_, places = np.unique(
            np.vstack([f.centres for f in found]), axis=0, return_inverse=True
        )
        coef = np.zeros((len(self.centres_), len(found)))
        targets = np.repeat(np.arange(len(found)), [len(each.centres) for each in found])
        np.add.at(coef, (places.ravel(), targets), np.hstack([each.target.coef for each in found]))
        if _is(self.kernel, "precomputed"):
            self.centres_ = self.centres_.astype(int)
        self.n_centres_, self.dual_coef_ = len(coef), coef.reshape(-1, *outputs)

    def _predicted(self, X: np.ndarray) -> np.ndarray:
        def one(target: Target) -> np.ndarray:
            if self._kernel is None:
                return target.finished(X[:, target.centres[:, 0].astype(int)] @ target.coef)
            return target.predict(self._kernel, X)

        with jax.enable_x64(True):
            return np.column_stack([one(target) for target in self._targets])


def _is(kernel: Any, name: str) -> bool:
    return isinstance(kernel, str) and kernel == name


def _staged(kernel: Any, dim: int) -> Kernel:
    """With numbers of its own, which no later change to the user's arrays reaches."""
    try:
        staged = stage(as_kernel(kernel), dim, np.dtype(float))
    except TypeError as error:
        if "traceable" not in str(error):
            raise
        raise TypeError(f"kernel must be written with jax.numpy; or else {_PRECOMPUTED}") from error
    return jax.tree.map(lambda leaf: np.array(as_numpy(leaf)), staged)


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


def _from_release_0_2(state: dict[str, Any]) -> dict[str, Any]:
    state |= {"loss": "squared", "exact": False, "verbose": False}
    if "dual_coef_" not in state:
        return state
    centres, coef = state["centres_"], state["dual_coef_"]
    width = state["width_"] if _is(state["kernel"], "rbf") else 1.0
    shape = Shape(None, Scaling(state.pop("_offset"), state.pop("_scale")), width)
    pairs = zip(coef.reshape(len(coef), -1).T, np.ravel(state["intercept_"]), strict=True)
    targets = [Target(shape, centres / width, *pair) for pair in pairs]
    return state | {"_given": state["kernel"], "_targets": targets, "n_centres_": len(centres)}
