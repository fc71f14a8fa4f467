"""Derivatives against finite differences of NumPy solves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from oracles import KEY, assert_close, data, gauss_rule, gaussian, svd_coef

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef.solvers import Dense, Krylov, LowRank

X, Y = data(12)
X[3] = X[2]
WEIGHTS = np.append(np.linspace(0.5, 2, 11), 1.0)
DX, DY, DW = np.random.default_rng(1).standard_normal((3, 12))
START = np.zeros(5)
SOLVERS = {
    "krylov": Krylov(),
    "tiled": Krylov(store=False),
    "dense": Dense(),
    "low rank": LowRank().prepare(k.Shifted(k.Gaussian(0.25), 0.1), [-0.2, 1.2], 1e-4),
}


def unpack(p, xp):
    """Five directions: lam, the width, x, y and the weights."""
    x = X + 0.1 * p[2] * DX[:, None]
    return 1e-3 * xp.exp(p[0]), 0.3 * xp.exp(p[1]), x, Y + p[3] * DY, WEIGHTS + 0.1 * p[4] * DW


def closure(width):
    return lambda x, u: jnp.exp(-0.5 * jnp.sum(((x - u - 0.1) / width) ** 2))


def differences(function, point, step):
    def along(axis):
        return (function(point + step * axis) - function(point - step * axis)) / (2 * step)

    return np.array([along(axis) for axis in np.eye(len(point))])


def check(function, reference, point=START):
    def gradient_twice(p):
        gradient = jax.grad(function)(p)
        return gradient, gradient

    hessian, gradient = jax.jit(jax.jacfwd(gradient_twice, has_aux=True))(point)
    np.testing.assert_allclose(gradient, differences(reference, point, 1e-5), 1e-6)
    expected = differences(lambda p: differences(reference, p, 3e-4), point, 3e-4)
    assert_close(hessian, expected, 1e-4)


@pytest.mark.parametrize("name", SOLVERS)
def test_fit(name):
    def predicted(p):
        lam, width, x, y, weights = unpack(p, jnp)
        return jc.fit(closure(width), x, y, lam, weights=weights, solver=SOLVERS[name])(
            [0.2, 0.9]
        ).prod()

    def reference(p):
        lam, width, x, y, weights = unpack(p, np)
        coef = svd_coef(gaussian(x, x, width, 0.1), y, lam, weights)
        return (gaussian([0.2, 0.9], x, width, 0.1) @ coef).prod()

    check(predicted, reference)


def brute_force_loo(matrix, y, lam, weights):
    size, residuals = len(y), []
    for i in range(size):
        rest = np.delete(np.arange(size), i)
        coef = svd_coef(
            matrix[np.ix_(rest, rest)], y[rest], lam * (size / (size - 1)) ** 2, weights[rest]
        )
        residuals.append(y[i] - matrix[i, rest] @ coef)
    return np.mean(weights * np.square(residuals))


def brute_force_gcv(matrix, y, lam, weights):
    hat = matrix @ svd_coef(matrix, np.eye(len(y)), lam, weights)
    leverage = np.average(hat.diagonal(), weights=weights)
    return np.mean(weights * (y - hat @ y) ** 2) / (1 - leverage) ** 2


@pytest.mark.parametrize(
    ("score", "brute"), [(jc.loo_error, brute_force_loo), (jc.gcv_error, brute_force_gcv)]
)
def test_scores(score, brute):
    def ours(p):
        lam, width, x, y, weights = unpack(p, jnp)
        return score(k.Shifted(k.Gaussian(width), 0.1), x, y, lam, weights=weights)

    def reference(p):
        lam, width, x, y, weights = unpack(p, np)
        return brute(gaussian(x, x, width, 0.1), y, lam, weights)

    check(ours, reference)
    lams, weights = np.array([1e-14, 1e-8, 10]), np.append(WEIGHTS[:-1], 0)
    expected = [brute(gaussian(X, X, 0.05, 0.1), Y, lam, weights) for lam in lams]
    values = score(k.Shifted(k.Gaussian(0.05), 0.1), X, Y, lams, weights=weights)
    np.testing.assert_allclose(values, expected, 1e-6)


def test_a_slope_in_lam_is_itself_differentiable_in_the_kernel():
    def reference(p):
        matrix = gaussian(X, X, p[1], 0.1)
        return svd_coef(matrix, Y, p[0]).sum() + brute_force_loo(matrix, Y, p[0], np.ones(12))

    def ours(lam, width):
        return jc.fit(closure(width), X, Y, lam).coef.sum() + jc.loo_error(
            closure(width), X, Y, lam
        )

    mixed = jax.jit(jax.grad(jax.grad(ours), 1))(0.05, 0.3)
    expected = differences(lambda p: differences(reference, p, 1e-5), np.array([0.05, 0.3]), 1e-4)
    assert mixed == pytest.approx(expected[1, 0], 1e-4)


@pytest.mark.parametrize("name", ["krylov", "low rank"])
def test_expected_error(name):
    samples = [
        [np.asarray(a) for a in jc.sample(jax.random.fold_in(KEY, i), oracles.problem(), 20)]
        for i in range(2)
    ]
    nodes, weights = gauss_rule(20)

    def ours(p, lam=None):
        problem = oracles.problem(
            closure(0.3 * jnp.exp(p[1])), noise=jc.noise.StudentT(3.0, 0.3 + p[2])
        )
        lam = 1e-3 * jnp.exp(p[0]) if lam is None else lam
        return jc.expected_error(KEY, problem, 20, lam, 2, solver=SOLVERS[name])

    def reference(p):
        errors, width = [], 0.3 * np.exp(p[1])
        for x, y in samples:
            y = y + (y - np.sin(6 * x[:, 0])) * p[2] / 0.3
            coef = svd_coef(gaussian(x, x, width, 0.1), y, 1e-3 * np.exp(p[0]))
            errors.append(
                (gaussian(nodes, x, width, 0.1) @ coef - np.sin(6 * nodes)) ** 2 @ weights
            )
        return np.sqrt(errors).mean()

    check(ours, reference, START[:3])
    expected = differences(reference, START[:3], 1e-5)
    slopes = jax.vmap(jax.grad(lambda lam: ours(START, lam)))(np.array([1e-3, 1e-2]))
    assert slopes[0] == pytest.approx(expected[0] / 1e-3, 1e-6)
    curvature = jax.jit(jax.grad(jax.grad(lambda z: ours(START, 1e-3 * jnp.exp(z)))))(0.0)
    around = [reference(np.array([z, 0, 0])) for z in (-1e-3, 0, 1e-3)]
    assert curvature == pytest.approx(np.diff(around, 2)[0] / 1e-6, 1e-4)
    of_grid = jax.grad(lambda p: ours(p, np.array([1e-3, 1e-2]))[0])(START[:3])
    np.testing.assert_allclose(of_grid[1:], expected[1:], 1e-6)


@pytest.mark.parametrize("solver", [Krylov(), Dense()])
def test_zero_distance_and_tied_singular_values(solver):
    def fitted(h):
        return jc.fit(k.Laplace(h), [0, 0, 1], [1, 2, 0], 0.01, solver=solver)([0, 0, 1]).sum()

    def tied(t):
        return jc.fit(
            k.Precomputed([[1, t], [t, 1]]), [0, 1], [1, 3], 0.5, solver=solver
        ).coef.sum()

    assert jax.grad(fitted)(0.5) == pytest.approx(0.0717454, abs=1e-7)
    assert jax.grad(tied)(0.0) == pytest.approx(4 / 9)


@pytest.mark.parametrize("kernel", [k.Laplace, k.Matern, lambda w: k.Holder(0.5, w)])
def test_duplicate_points_in_a_plane_have_finite_derivatives(kernel):
    x = np.array([[0.0, 0.0], [0.0, 0.0], [1.0, 0.5]])
    gradients = jax.grad(lambda w, x: jc.gram(kernel(w), x).sum(), (0, 1))(0.5, x)
    assert all(np.isfinite(gradient).all() and np.any(gradient) for gradient in gradients)


def test_a_weight_of_zero_has_a_derivative():
    weights, matrix = np.append(np.ones(11), 0), gaussian(X, X, 0.3)
    gradient = jax.grad(lambda w: jc.fit(k.Gaussian(0.3), X, Y, 0.01, weights=w).coef.sum())(
        weights
    )
    expected = differences(
        lambda w: np.linalg.solve(matrix * w @ matrix + 1.44 * np.eye(12), matrix @ (w * Y)).sum(),
        weights,
        1e-5,
    )
    assert_close(gradient, expected, 1e-7)


def test_a_failed_solve_poisons_its_derivative():
    gradient = jax.jit(jax.grad(lambda lam, w: jc.fit(k.Gaussian(w), X, Y, lam)(X).sum(), (0, 1)))
    assert np.isfinite(gradient(1e-3, 0.3)).all()
    for lam in 1e-30, -1.0:
        assert np.isnan(gradient(lam, 0.3)).all()


def test_a_second_derivative_through_a_scan():
    def loss(width, y):
        return jc.fit(k.Gaussian(width), X, y, 1e-3).coef.sum()

    looped = jax.jit(
        jax.hessian(lambda width: jax.lax.map(lambda y: loss(width, y), np.stack([Y, Y])).mean())
    )(0.3)
    around = [svd_coef(gaussian(X, X, width), Y, 1e-3).sum() for width in (0.2999, 0.3, 0.3001)]
    np.testing.assert_allclose(looped, np.diff(around, 2)[0] / 1e-8, 1e-4)


@pytest.mark.parametrize("kind", ["jvp", "vjp", "second"])
def test_custom_rules_from_one_factory_are_told_apart(kind):
    def scaled(factor):
        if kind == "vjp":
            function = jax.custom_vjp(lambda v: v)
            function.defvjp(lambda v: (v, None), lambda _, g: (factor * g,))
        else:
            function = jax.custom_jvp(lambda v: v)
            function.defjvps(lambda t, *_: factor * t)
        return function

    def derivative(factor):
        if kind != "second":
            total = lambda w: jc.gram(lambda x, u: scaled(factor)(w * x @ u), X).sum()  # noqa: E731
            return jax.grad(total)(np.ones(1))[0]
        # The first derivatives are the same program, with different rules of their own.
        outer = jax.custom_jvp(lambda v: v**2 / 2)
        outer.defjvps(lambda t, _, v: scaled(factor)(v) * t)
        return jax.hessian(lambda w: jc.gram(lambda x, u: outer(w) * x @ u, X).sum())(1.0)

    assert [derivative(1.0), derivative(3.0)] == pytest.approx(X.sum() ** 2 * np.array([1, 3]))


def step_error(mean, target=lambda x: x[0] > 0.5):
    marginal = jc.marginals.TruncatedNormal(mean, 0.2)
    problem = jc.Problem(k.Gaussian(0.2), target, marginal, jc.noise.Gaussian(0.1))
    return jc.expected_error(KEY, problem, 32, 1e-3, 2)


def test_samples_that_cross_a_jump_are_not_ignored():
    with pytest.raises(TypeError, match="cross a jump"):
        jax.grad(step_error)(0.15)
    assert np.isnan(jax.jit(jax.grad(step_error))(0.15))

    def moving_step(place):
        problem = jc.Problem(k.Gaussian(0.2), lambda x: jnp.sin(6 * x[0]) - 0.01 * (x[0] > place))
        return jc.l2_error(problem, jc.fit(k.Gaussian(0.2), X, Y, 1e-3))

    with pytest.raises(TypeError, match="cross a jump"):
        jax.grad(moving_step)(0.4)


@pytest.mark.parametrize("sign", [lambda z: jnp.copysign(1.0, z), lambda z: z / jnp.abs(z)])
def test_a_jump_without_a_comparison_is_found(sign):
    model = jc.fit(k.Gaussian(0.2), X, Y, 1e-3)

    def error(place):
        return jc.l2_error(jc.Problem(model.kernel, lambda x: sign(x[0] - place)), model)

    with pytest.raises(TypeError, match="cross a jump"):
        jax.grad(error)(0.4321)


@pytest.mark.optimized
def test_a_rejection_sampler_makes_no_jump():
    from scipy import stats

    model = jc.fit(k.Gaussian(0.2), X, 0 * Y, 1e-3)

    def error(a):
        law = jc.marginals.Sampler(lambda key: jax.random.beta(key, a, 2.0, (1,)))
        problem = jc.Problem(model.kernel, lambda x: jnp.where(x[0] > 0.5, x[0] - 0.5, 0), law)
        return jc.l2_error(problem, model)

    low, high = (stats.beta(a, 2).expect(lambda x: (x - 0.5) ** 2, lb=0.5) for a in (1.99, 2.01))
    assert jax.grad(error)(2.0) == pytest.approx((high**0.5 - low**0.5) / 0.02, 0.02)


def test_a_kink_allows_one_derivative_and_not_two():
    def error(p):
        def kernel(x, u):
            r = jnp.abs(x - u)[0] / p[0]
            return jnp.where(r < 1, 1 - r**2, 0)

        problem = jc.Problem(kernel, lambda x: x[0] > 0.5, noise=jc.noise.Gaussian(p[1]))
        return jc.expected_error(KEY, problem, 32, 1e-3, 2)

    point = np.array([0.1, 0.3])
    np.testing.assert_allclose(jax.grad(error)(point), differences(error, point, 1e-6), 1e-3)
    with pytest.raises(TypeError, match="cross a kink"):
        jax.grad(jax.grad(lambda w: step_error_in(k.Epanechnikov(w))))(0.1)


def step_error_in(kernel):
    return jc.expected_error(KEY, jc.Problem(kernel, oracles.wave), 32, 1e-3, 2)


def test_a_discrete_choice_has_no_derivative():
    def error(rate):
        marginal = jc.marginals.Mixture(jc.marginals.Uniform(), jc.marginals.Uniform(0, 0.2), rate)
        return jc.expected_error(KEY, oracles.problem(marginal=marginal), 10, 0.1, 1)

    with pytest.raises(TypeError, match="Mixture's rate"):
        jax.grad(error)(0.9)


def test_keep_positive_reaches_a_minimum_far_below_its_step():
    optimizer = jc.keep_positive(optax.adam(optax.cosine_decay_schedule(0.5, 200)))

    def step(state, _):
        point, memory = state
        gradient = jax.grad(lambda p: jnp.log(p["lam"] / 1e-7) ** 2 + jnp.log(-p["sign"] / 3) ** 2)(
            point
        )
        change, memory = optimizer.update(gradient, memory, point)
        return (optax.apply_updates(point, change), memory), None

    start = {"lam": jnp.float64(1e-3), "sign": jnp.float64(-1)}
    (point, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=200)
    assert (point["lam"], point["sign"]) == pytest.approx((1e-7, -3), 1e-2)


@pytest.mark.parametrize("reuses", [False, True], ids=["fresh gradient", "from the state"])
def test_keep_positive_with_a_line_search(reuses):
    def loss(p):
        a, b = jnp.log(p["lam"] / 1e-9), jnp.log(-p["sign"] / 3)
        return a**2 + a * b + 5 * b**2

    optimizer = jc.keep_positive(optax.lbfgs())

    @jax.jit
    def step(point, state):
        if reuses:
            value, grad = optax.value_and_grad_from_state(loss)(point, state=state)
        else:
            value, grad = jax.value_and_grad(loss)(point)
        change, state = optimizer.update(grad, state, point, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(point, change), state

    point = {"lam": np.float64(1e4), "sign": np.float64(-1)}
    state = optimizer.init(point)
    for _ in range(12):
        point, state = step(point, state)
    assert (point["lam"], point["sign"]) == pytest.approx((1e-9, -3), 1e-6)


def test_weight_decay_pulls_towards_one():
    optimizer, point = jc.keep_positive(optax.adamw(0.1, weight_decay=1.0)), np.array([0.01, 100])
    change, _ = optimizer.update(0 * point, optimizer.init(point), point)
    np.testing.assert_allclose(point + change, point**0.9)


@pytest.mark.usefixtures("float32")
def test_training_above_the_floor_survives_a_task_without_noise():
    """The loss wants no regularization, and gets there by a small lam or by a large kernel."""
    x = data(40)[0]
    y, optimizer = np.sin(6 * x[:, 0]), jc.keep_positive(optax.adam(1.0))

    def loss(p):
        kernel = p["height"] * k.Gaussian(p["width"])
        return jnp.log(jc.loo_error(kernel, x, y, jc.lam_floor(kernel, x) + p["lam"]))

    def step(state, _):
        point, memory = state
        value, gradient = jax.value_and_grad(loss)(point)
        change, memory = optimizer.update(gradient, memory, point)
        return (optax.apply_updates(point, change), memory), value

    start = jax.tree.map(jnp.float32, {"height": 1, "width": 0.2, "lam": 1e-2})
    (point, _), values = jax.lax.scan(step, (start, optimizer.init(start)), length=300)
    assert np.isfinite(values).all()
    assert values[-1] < values[0] - 3
    assert point["lam"] < 1e-8 * point["height"] ** 2


def test_a_wrapped_shift_has_no_derivative():
    def mean(offset):
        marginal = jc.marginals.Shift(jc.marginals.Uniform(), offset, 0.9, wrap=True)
        return jc.sample(KEY, oracles.problem(marginal=marginal), 5)[0].mean()

    with pytest.raises(TypeError, match="wrapped Shift"):
        jax.grad(mean)(0.3)
