"""What must hold, beyond a matching identity, before new replicates join stored ones."""

import os
from functools import partial
from typing import Any

import numpy as np

from .._core import tolerances
from .._core.function import is_opaque
from .._montecarlo.experiment import Outcome
from . import hosts
from .checkpoint import Begun
from .identity import is_of_another_jax, is_of_release_0_2
from .plan import Kinds, Request, tol_of
from .result import sweep_of
from .runner import Runner
from .storage import Record, Records


def require_comparable(staged: Any, path: str | os.PathLike | None) -> None:
    if is_opaque(staged):
        raise ValueError(
            f"checkpoint {path} may belong to another study: the problem runs a callback or a "
            "class of yours, which cannot be compared. It is left as it is; if that code has not "
            "changed, pass trust_checkpoint=True (--trust-checkpoint)"
        )


def require_same_errors(
    found: Records, runners: list[Runner], path: str | os.PathLike | None
) -> None:
    """Run the first replicates again, if the identity cannot vouch for them.

    Release 0.2 had wrong errors for some problems, and another JAX hides a change of code.
    """
    if not (first := next(iter(found.values()), None)):
        return
    is_old = is_of_release_0_2(first.info["identity"])
    if not is_old and not is_of_another_jax(first.info):
        return
    with hosts.together():
        numbers = np.arange(min(4, *(len(record.errors) for record in found.values())))
        for runner in runners:
            runner.start()
        outcomes = [batch.outcome for runner in runners for batch in runner(numbers)]
        if not all(map(partial(_agrees, is_old), found.values(), outcomes, strict=True)):
            origin = "release 0.2" if is_old else f"jax {first.info['versions']['jax']}"
            cause = "see CHANGELOG.md" if is_old else "a function may have changed"
            raise ValueError(
                f"checkpoint {path} is from {origin}, and its errors are not those that this call "
                f"gives; {cause}. It is left as it is; run the study again at a new path"
            )


def _agrees(had_other_nodes: bool, record: Record, new: Outcome) -> bool:
    stored, old = sweep_of(record), record.errors[: len(new.error)]
    allowed = tolerances.RERUN(old.dtype) * old + stored.approximation + new.approximation
    pairs = [(old, new.error)]
    if had_other_nodes:
        doubt = stored.quadrature_error + np.asarray(new.norms.uncertainty)
        allowed += np.minimum(6 * doubt, 0.1 * old)
    else:
        pairs += [(values[: len(old)], new.extras[name]) for name, values in record.extras.items()]
    # An extra may be infinite, and is then compared for equality.
    with np.errstate(invalid="ignore"):
        for was, now in pairs:
            is_near = np.abs(now - was) * old <= allowed * np.maximum(np.abs(was), old)
            if not (np.isnan(was + old) | (now == was) | is_near).all():
                return False
    return True


def kinds_to_keep(begun: Begun | None, arms: int, sizes: int) -> list[Kinds] | None:
    """A file of another shape is refused later, by its identity."""
    if begun is None or len(begun.kinds[0]) != sizes or arms % len(begun.kinds):
        return None
    # Release 0.2 recorded nothing for an estimator among the extras.
    unknown: list = [["exact"] * sizes] * (arms // len(begun.kinds) - 1)
    return [kinds for known in begun.kinds for kinds in (known, *unknown)]


def require_tolerance(kinds: list[Kinds], request: Request, path: str | os.PathLike | None) -> None:
    if not request.solver and (tol := max(map(tol_of, kinds))) > request.tol:
        raise ValueError(
            f"checkpoint {path} holds errors that are approximate within tol = {tol:g}, and this "
            f"call asks for {request.tol:g}. It is left as it is; give this study a path of its own"
        )
