"""Optimizing widths and `lam` without ever making them negative."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    import optax


def keep_positive(optimizer: "optax.GradientTransformation") -> "optax.GradientTransformation":
    """An optax optimizer that steps in the logarithm of each parameter's size.

    Parameters keep their signs, and a learning rate of 0.1 moves each by about 10% whatever its
    units. Pass `params` to `update`. Use `optax.partition` for parameters that may change sign.

    Example:
        >>> import jaxcoef as jc, optax
        >>> optimizer, lam = jc.keep_positive(optax.adam(0.1)), 1e-6
        >>> step, _ = optimizer.update(1e6, optimizer.init(lam), lam)
        >>> f"{optax.apply_updates(lam, step):.2e}"
        '9.05e-07'
    """
    import optax  # Slow to import.

    def logs(params: Any) -> Any:
        return jax.tree.map(lambda p: jnp.log(jnp.abs(p)), params)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError(
                "keep_positive needs the parameters: call update(grads, state, params)"
            )
        steps, state = optimizer.update(
            jax.tree.map(jnp.multiply, gradients, params), state, logs(params)
        )
        # A longer step down could round the parameter to zero.
        return jax.tree.map(
            lambda p, step: p * jnp.expm1(jnp.maximum(step, -10)), params, steps
        ), state

    return optax.GradientTransformation(lambda params: optimizer.init(logs(params)), update)
