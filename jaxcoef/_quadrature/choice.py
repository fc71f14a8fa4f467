"""The rules for a problem. They depend on its target and its limit alone, and are found once."""

import functools
from typing import Any

import jax
import numpy as np

from .._core import checks, hardware
from .._core.function import ByValue, is_opaque
from .._core.placement import in_threads, on_any_mesh
from .._sampling.laws import CubeImage, Law, Marginal
from .._sampling.problem import Problem, default_nodes
from .line import line_rules
from .rule import Rule, Target
from .space import cube_rule, plane_rule, sampler_rule

Rules = tuple[Rule, ...]


def limit_rules(problem: Problem, dtype: np.dtype, smooth_fit: bool = False) -> Rules:
    """For a staged problem. A `smooth_fit` has no cusp at each centre, so it needs fewer nodes."""
    hardware.require_memory(
        32 * problem.nodes * (problem.dim + 2) * dtype.itemsize,
        f"a quadrature of {problem.nodes} nodes",
        "lower the problem's nodes",
    )
    parts = problem.marginal, problem.target
    # Whoever asks for more nodes gets all of them.
    may_thin = problem.nodes <= default_nodes(problem.dim)
    settings: tuple = problem.nodes, dtype, may_thin, smooth_fit and problem.dim == 1
    while (limit := getattr(parts[0], "limit", None)) is not None:
        parts = limit, problem.target
    if checks.is_traced(parts):
        return _traced_rules(*parts, *settings)
    if is_opaque(parts):
        return _on_host(parts, settings)
    return _remembered(ByValue(parts), settings)


def rule_in_space(law: Law, target: Target, count: int, dtype: np.dtype) -> tuple[Rule, Any]:
    """The rule where Gauss panels do not serve, and whether it differs from the plain one."""
    if not isinstance(law, CubeImage):
        return sampler_rule(law, target, count, dtype)
    return (plane_rule if law.dim == 2 else cube_rule)(law, target, count, dtype)


def _rules(
    marginal: Marginal, target: Target, count: int, dtype: np.dtype, may_thin: bool, smooth: bool
) -> Rules:
    law = marginal if isinstance(marginal, Law) else _settled(marginal)
    if law.dim == 1 and isinstance(law, CubeImage):
        return line_rules(
            law, target, count // 4 if may_thin and smooth else count, dtype, may_thin
        )
    return (rule_in_space(law, target, count, dtype)[0],)


_traced_rules = jax.jit(on_any_mesh(_rules), static_argnums=(2, 3, 4, 5))
_settled = jax.jit(lambda marginal: marginal.settled())


@functools.lru_cache(16)
def _remembered(parts: ByValue, settings: tuple) -> Rules:
    return _on_host(parts.tree, settings)


def _on_host(parts: tuple, settings: tuple) -> Rules:
    """As NumPy, which serves any device. A new thread is outside the caller's trace and mesh."""
    (rules,) = in_threads(lambda parts: _rules(*jax.device_get(parts), *settings), [parts], 1)
    return jax.device_get(rules)
