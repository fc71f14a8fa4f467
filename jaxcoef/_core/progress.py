"""A progress bar for one long compiled call."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from tqdm import tqdm

from .checks import is_eager

_LONG_SECONDS = 10
# JAX's caches of traces follow it, so a program that nobody watches has no callback.
_is_watched = jax.make_user_context(False)
_bars: list[tqdm] = []


def shown(call: Callable[[], Any], seconds: float) -> Any:
    """`call()`, with a bar if it is eager, on a terminal, and likely to take long."""
    is_terminal = getattr(sys.stderr, "isatty", bool)()
    # Hosts that share a fit must all run the same program.
    if seconds < _LONG_SECONDS or not is_terminal or not is_eager() or jax.process_count() > 1:
        return call()
    layout = "fitting {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=1.0, bar_format=layout, leave=False) as bar, _is_watched(True):
        _bars.append(bar)
        try:
            return jax.block_until_ready(call())
        finally:
            _bars.remove(bar)


def report(fraction: Callable[[], Array]) -> None:
    """From a compiled loop, how much of it is done."""
    if _is_watched.value:
        jax.debug.callback(_move, jnp.clip(jnp.nan_to_num(fraction()), 0, 1))


def report_digits(residual: Array, threshold: Array) -> None:
    """From a run whose residuals start at 1, the share of their digits that it has gained."""
    report(lambda: jnp.where(threshold < 1, jnp.log(abs(residual)) / jnp.log(threshold), 1).min())


def _move(fraction: Array) -> None:
    for bar in _bars[-1:]:
        bar.n = float(fraction)
        bar.update(0)
