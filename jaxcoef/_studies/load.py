"""Opening any file that jaxcoef wrote."""

import os
from pathlib import Path
from typing import Any

import jax

from .._core.files import archive
from .._fitting import model_file
from .._fitting.model import Model
from .._kernels.algebra import KernelLike
from . import storage
from .comparison import from_records


def load(path: str | os.PathLike, kernel: KernelLike | None = None) -> Any:
    """Read a saved `Model`, `Sweep` or `Comparison`, or all that a checkpoint holds so far.

    Args:
        path: a `.npz` file.
        kernel: for a model whose kernel holds a function, that kernel with the parameters that it
            had in the fit. Any other kernel is refused.

    Example:
        >>> import jaxcoef as jc, tempfile
        >>> kernel = lambda x, u: x[0] + 2 * u[0]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jc.fit(kernel, [0, 1], [1, 2], lam=0.25).save(f"{folder}/model.npz")
        ...     model = jc.load(f"{folder}/model.npz", kernel)
        >>> round(19 * float(model(2)), 3)
        48.0
    """
    with open(Path(path).expanduser(), "rb") as file, archive(file, path, "study or model") as held:
        version = int(held.get(model_file.VERSION_ENTRY, 0))
        fields = model_file.read(held) if 0 < version <= model_file.FORMAT_VERSION else None
    if version > model_file.FORMAT_VERSION:
        raise ValueError(f"{path} has model format {version}, which needs a newer jaxcoef")
    if fields is None:
        if kernel is not None:
            raise ValueError(f"kernel is for loading a model, and {path} is not one")
        return from_records(storage.read_with_parts(path))
    model = Model(**model_file.with_kernel(fields, kernel, str(path)))
    return model if model.is_wider else jax.device_put(model)
