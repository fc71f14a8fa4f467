"""Optimizing widths and `lam` without ever leaving their range."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
lazy import optax

from .._core.numerics import underflow

# A longer step down, added to the parameter, could round it to zero.
_LONGEST_STEP = 10.0


def keep_positive(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """An optax optimizer that steps in the logarithm of each parameter's size.

    Parameters keep their signs, and a learning rate of 0.1 moves each by about 10% whatever its
    units. Pass `params` to `update`, and for `optax.lbfgs` its usual `value`, `grad` and
    `value_fn`. Use `optax.partition` for parameters that may change sign. Weight decay, as in
    `optax.adamw`, shrinks the logarithms, and so pulls each parameter towards 1 and not towards 0.

    Example:
        >>> import jaxcoef as jc, optax
        >>> optimizer, lam = jc.keep_positive(optax.adam(0.1)), 1e-6
        >>> step, _ = optimizer.update(1e6, optimizer.init(lam), lam)
        >>> f"{optax.apply_updates(lam, step):.2e}"
        '9.05e-07'
    """
    inner = optax.with_extra_args_support(optimizer)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError(
                "keep_positive needs the parameters: call update(grads, state, params)"
            )
        logs = _logs(params)

        def in_logs(gradients: Any) -> Any:
            return jax.tree.map(jnp.multiply, gradients, params)

        def value_at(new_logs: Any, **options: Any) -> Array:
            """A line search backs off from an infinite value, so it asks only for steps allowed."""
            steps = jax.tree.map(jnp.subtract, new_logs, logs)
            allowed = jax.tree.map(lambda p, s: (s >= _lowest_step(p)).all(), params, steps)
            moved = jax.tree.map(lambda p, s: p * jnp.exp(s), params, _limited(params, steps))
            value = extra["value_fn"](moved, **options)
            return jnp.where(jnp.all(jnp.array(jax.tree.leaves(allowed))), value, jnp.inf)

        converted = dict(extra)
        if "grad" in extra:
            converted["grad"] = in_logs(extra["grad"])
        if "value_fn" in extra:
            # optax reads from the signature which further arguments the function takes.
            converted["value_fn"] = functools.wraps(extra["value_fn"])(value_at)
        steps, state = inner.update(in_logs(gradients), state, logs, **converted)
        steps = _limited(params, steps)
        # `optax.value_and_grad_from_state` hands a line search's last gradient to the caller.
        if "value_fn" in extra and (kept := optax.tree.get(state, "grad")) is not None:
            kept = jax.tree.map(lambda g, p, s: g / (p * jnp.exp(s)), kept, params, steps)
            state = optax.tree.set(state, grad=kept)
        return jax.tree.map(lambda p, step: p * jnp.expm1(step), params, steps), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(_logs(params)), update)


def _logs(params: Any) -> Any:
    return jax.tree.map(lambda p: jnp.log(jnp.abs(p)), params)


def _lowest_step(parameter: Array) -> Array:
    to_underflow = math.log(underflow(jnp.result_type(parameter, float))) - _logs(parameter)
    return jnp.clip(to_underflow, -_LONGEST_STEP, 0)


def _limited(params: Any, steps: Any) -> Any:
    return jax.tree.map(lambda p, step: jnp.maximum(step, _lowest_step(p)), params, steps)
