import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close, data, gaussian
from scipy.spatial.distance import cdist

import jaxcoef as jc
from jaxcoef import kernels as k

sk = pytest.importorskip("sklearn.gaussian_process.kernels")
pairwise = pytest.importorskip("sklearn.metrics.pairwise")

X, U = data(7, 3)[0], data(5, 3, seed=1)[0]
R, W = cdist(X, U), np.array([0.5, 1.0, 2.0])
FAMILIES = {
    "gaussian": (k.Gaussian(W.tolist()), sk.RBF(W)(X, U)),
    "laplace": (k.Laplace(0.7), np.exp(-R / 0.7)),
    **{f"matern {nu}": (k.Matern(W, nu), sk.Matern(W, nu=nu)(X, U)) for nu in (0.5, 1.5, 2.5, 4.5)},
    "polynomial": (k.Polynomial(3, 0.5, -1), pairwise.polynomial_kernel(X, U, 3, 0.5, -1)),
    "periodic": (
        k.Periodic(0.8, 0.3),
        np.prod([sk.ExpSineSquared(0.8, 0.3)(X[:, [i]], U[:, [i]]) for i in range(3)], 0),
    ),
    "tanh": (k.Tanh(2.5, -0.75), pairwise.sigmoid_kernel(X, U, 2.5, -0.75)),
    "epanechnikov": (k.Epanechnikov(0.8), np.maximum(0, 1 - (R / 0.8) ** 2)),
    "truncated l1": (k.TruncatedL1(1.2), np.maximum(0, 1 - cdist(X, U, "cityblock") / 1.2)),
    "multiquadric": (k.Multiquadric(2), np.hypot(1, R / 2)),
    "holder": (k.Holder(0.3), 1 - R**0.3),
    "shifted": (k.Shifted(k.Gaussian(0.5), W / 4), gaussian(X, U, 0.5, W / 4)),
    "variable width": (
        k.VariableWidth(lambda u: 0.2 + u[0]),
        np.exp(-0.5 * (R / (0.2 + U[:, 0])) ** 2),
    ),
    "finite rank": (k.FiniteRank(jnp.sin, lambda u: u**2), np.sin(X) @ (U**2).T),
    "algebra": (
        2 - np.float64(3) * k.Laplace(1) * k.Holder(1) / 4 + (lambda x, u: x @ u) - k.Constant(0.5),
        1.5 - 0.75 * np.exp(-R) * (1 - R) + X @ U.T,
    ),
    "plain": (
        lambda x, u: jax.nn.relu(1 - jnp.linalg.norm(x - u)) ** 1.5,
        np.maximum(1 - R, 0) ** 1.5,
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_values(name):
    kernel, expected = FAMILIES[name]
    assert_close(jc.gram(kernel, X, U), expected, 1e-12)


def test_spectral_kernel_and_target():
    x, j = np.linspace(0, 1, 9), np.arange(1, 41)
    waves = np.pi * np.outer(x, j)
    expected = 2 * np.cos(waves) * (-1.0) ** (j + 1) / j**1.5 @ np.sin(waves).T
    kernel = k.Spectral(1.5, 40)
    assert_close(jc.gram(kernel, x), expected, 1e-13)
    assert_close(jax.vmap(kernel.target(0.5))(x[:, None]), 2**0.5 * np.cos(waves) @ j**-2.0, 1e-13)


def test_features_reproduce_a_composite_kernel():
    kernel = k.Polynomial(3, W, -0.5) * k.FiniteRank(jnp.cos) - 2
    phi, psi = (jax.vmap(kernel.features)(points)[side] for side, points in enumerate((X, U)))
    assert phi.shape[1] == kernel.rank(3) == 61
    assert_close(phi @ psi.T, jc.gram(kernel, X, U), 1e-13)


@pytest.mark.parametrize("index", [3, -1, 0.5])
def test_precomputed_index_that_does_not_exist(index):
    kernel, points = k.Precomputed([[1, 2], [3, 4], [5, 6]]), np.array([2, index])
    np.testing.assert_array_equal(jax.jit(jc.gram)(kernel, points, [1, 0]), [[6, 5], [np.nan] * 2])
    for call in (
        lambda: jc.gram(kernel, points, [1, 0]),
        lambda: jc.fit(kernel, [0, 1], [1, 2], 1)(points),
    ):
        with pytest.raises(ValueError, match="a point must be a whole number below 3"):
            call()


def test_tiled_gram_matches():
    # 300 numbers a pair exceed the budget for one piece, and 1001 rows do not divide into tiles.
    x = data(1001, 300)[0]
    assert_close(jc.gram(k.Gaussian(5.0), x), np.exp(-cdist(x, x, "sqeuclidean") / 50), 1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: k.Gaussian(0), "width"),
        (lambda: k.Laplace([1, np.nan]), "width"),
        (lambda: k.Matern(1, 2), "nu"),
        (lambda: k.Polynomial(1.5), "degree"),
        (lambda: k.Gaussian(1) * "2", "constant"),
        (lambda: k.Precomputed([1, 2]), "matrix"),
        (lambda: jc.gram(k.Gaussian([1, 2]), X), "width has 2"),
        (lambda: jc.gram(k.Gaussian, X), "kernel must be an instance"),
        (lambda: jc.gram("rbf", X), "kernel must be a function"),
        (lambda: jc.gram(lambda x, u: x - u, X), r"kernel must return a scalar.*\(3,\)"),
        (lambda: jc.gram(lambda x, u: np.exp(x[0]), X), "jax.numpy"),
        (lambda: jc.gram(k.Spectral(), X), "one-dimensional"),
        (lambda: jc.gram(k.Gaussian(1), X, U[:, :2]), "same dimension"),
        (lambda: jc.gram(k.Gaussian(1), np.zeros(10**7)), "GiB"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    ("kernel", "curvature"),
    [(k.Matern(0.5, 1.5), -12), (k.Matern(0.5, 2.5), -20 / 3), (k.Holder(2.0, 0.5), -8)],
)
@pytest.mark.parametrize("dim", [1, 2])
def test_curvature_at_the_centre(kernel, curvature, dim):
    hessian = jax.hessian(lambda x: jc.gram(kernel, x[None], np.zeros((1, dim)))[0, 0])
    assert_close(hessian(np.zeros(dim)), curvature * np.eye(dim), 1e-12)


def test_a_kernel_called_on_matrices_is_refused():
    with pytest.raises(TypeError, match=r"jaxcoef\.gram"):
        k.Gaussian(1.0)(X, X)
