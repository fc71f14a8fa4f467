"""The cost of a value with its gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoef as jc

from . import peers
from .report import Row
from .tools import checked, rough, smooth, timed

KEY = jax.random.key(0)


def against_value(name, function, argument, target):
    value, both = (
        timed(functools.partial(jax.jit(f), argument))
        for f in (function, jax.value_and_grad(function))
    )
    return Row(name, both[0], ("the value", value[0]), target, overhead=True), both[1][1]


def derivatives():
    for work, size in (smooth(1), 1024), (rough(10), 1024), (smooth(1), 2**16):
        problem = work.problem()
        solver = jc.solvers.choose(problem, size, 1e-4) if size > 4096 else None
        name = f"expected_error, {work.name}, T = {size}, 16 replicates"

        def error(kernel, lam, problem=problem, size=size, solver=solver):
            changed = jc.Problem(kernel, problem.target, problem.marginal, problem.noise)
            return jc.expected_error(KEY, changed, size, lam, 16, solver=solver)

        yield against_value(f"{name}, in λ", functools.partial(error, work.builtin), 1e-4, 1.3)[0]
        yield against_value(
            f"{name}, in the kernel", functools.partial(error, lam=1e-4), work.builtin, 3
        )[0]

    for dim in 1, 10:
        x, y = rough(dim).data(4096)
        x_new, widths = jnp.asarray(x[:256] / 2), jnp.full(dim, 0.1 * dim)

        def loss(widths, lam=1e-4, x=x, y=y, x_new=x_new):
            return jnp.square(jc.fit(jc.kernels.Gaussian(widths), x, y, lam)(x_new)).mean()

        def dense_loss(widths, x=x, y=y, x_new=x_new):
            def kernel(x, u):
                return jnp.exp(-0.5 * jnp.sum(((x - u) / widths) ** 2))

            coef = peers.cholesky(kernel, jnp.asarray(x), jnp.asarray(y), jnp.array([1e-4]))[0]
            return jnp.square(
                jax.vmap(lambda a: jax.vmap(lambda b: kernel(a, b))(x))(x_new) @ coef
            ).mean()

        name = f"fit, Gaussian, d = {dim}, T = 4096"
        yield against_value(f"{name}, in λ", functools.partial(loss, widths), 1e-4, 1.3)[0]
        row, gradient = against_value(f"{name}, in the widths", loss, widths, 3)
        yield row
        seconds, expected = timed(functools.partial(jax.jit(jax.grad(dense_loss)), widths))
        yield Row(
            row.work,
            row.seconds,
            ("jax.grad of Cholesky", seconds),
            5,
            note=checked(gradient, np.asarray(expected)),
        )
