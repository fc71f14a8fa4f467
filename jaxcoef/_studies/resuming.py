"""What must hold, beyond a matching identity, before new replicates join stored ones."""

import os
from typing import Any

import numpy as np

from .._core import tolerances
from .._core.function import is_opaque
from . import hosts
from .checkpoint import Begun
from .identity import is_of_release_0_2
from .plan import Kinds, Request, tol_of
from .result import sweep_of
from .runner import Runner
from .storage import Records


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
    """Release 0.2 had wrong errors for some problems, so its first replicates are run again."""
    with hosts.together():
        for record, runner in zip(found.values(), runners, strict=False):
            if not is_of_release_0_2(record.info["identity"]):
                continue
            stored, old = sweep_of(record), record.errors[:4]
            runner.start()
            new = runner(np.arange(len(old)))[0].outcome
            doubt = stored.quadrature_error + np.asarray(new.norms.uncertainty)
            allowed = np.minimum(6 * doubt, 0.1 * old) + tolerances.RERUN(old.dtype) * old
            allowed += stored.approximation + new.approximation
            if (~(np.abs(new.error - old) <= allowed) & ~np.isnan(old)).any():
                raise ValueError(
                    f"checkpoint {path} is from release 0.2, and its errors are not those that "
                    "this call gives; see CHANGELOG.md. It is left as it is; run the study again "
                    "at a new path"
                )


def kinds_to_keep(begun: Begun | None, arms: int, sizes: int) -> list[Kinds] | None:
    """A file of another shape is refused later, by its identity."""
    if begun is None or len(begun.kinds[0]) != sizes or arms % len(begun.kinds):
        return None
    # Release 0.2 recorded nothing for an estimator among the extras.
    unknown = [["exact"] * sizes] * (arms // len(begun.kinds) - 1)
    return [kinds for known in begun.kinds for kinds in (known, *unknown)]


def require_tolerance(kinds: list[Kinds], request: Request, path: str | os.PathLike | None) -> None:
    if not request.solver and (tol := max(map(tol_of, kinds))) > request.tol:
        raise ValueError(
            f"checkpoint {path} holds errors that are approximate within tol = {tol:g}, and this "
            f"call asks for {request.tol:g}. It is left as it is; give this study a path of its own"
        )
