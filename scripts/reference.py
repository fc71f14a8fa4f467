"""Write docs/reference.md from the docstrings. A test fails while that page is out of date."""

import functools
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import equinox as eqx

import jaxcoef as jc
from jaxcoef._fitting.predictor import Fitted
from jaxcoef._fitting.select import Selection
from jaxcoef._studies.estimate import Estimate, Rate
from jaxcoef._studies.tune import Tuned
from jaxcoef.theory import Constant, HypothesisError

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = [
    "",
    *[
        ".kernels",
        ".marginals",
        ".noise",
        ".estimators",
        ".measures",
        ".solvers",
        ".theory",
        ".sklearn",
    ],
]
RESULTS = Estimate, Rate, Selection, Tuned
# Users call only these on a pytree. Its other methods serve the layers above it.
PYTREE_METHODS = {
    "Model.__call__",
    "Model.ok",
    "Model.__getitem__",
    "Model.save",
    "Model.outputs",
    "LowRank.prepare",
    "Spectral.target",
}
INTERNAL = {
    "Sweep.about",
    "Sweep.widened",
    "Constants.second_moments",
    "Constants.spectral_target",
    "Operators.integral",
}
NOT_CONSTRUCTED = (
    jc.Comparison,
    jc.Model,
    jc.Predictor,
    jc.Status,
    jc.Sweep,
    Constant,
    HypothesisError,
    *RESULTS,
)


def signature(name, function):
    """Without annotations, whose array shapes the docstrings give in words."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<class '([\w.]+)'>", r"\1", f"{name}{inspect.Signature(parameters)}")


def markdown(docstring):
    def section(match):
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n"
        items = re.sub(r"^([*\w]+):", r"- `\1`:", body, flags=re.M).replace("\n    ", "\n  ")
        return f"{title}:\n\n{items}\n"

    return re.sub(r"^(\w+):\n((?: {4}.*\n?)+)", section, inspect.cleandoc(docstring), flags=re.M)


def members(cls):
    shared = vars(Fitted) if cls is jc.Model else {}
    for name, member in (shared | vars(cls)).items():
        label = f"{cls.__name__}.{name}"
        is_public = name[0] != "_" and label not in INTERNAL and not issubclass(cls, eqx.Module)
        if is_public or label in PYTREE_METHODS:
            if isinstance(member, property | functools.cached_property):
                yield f"`{label}`", member.__doc__
            elif inspect.isfunction(member) and member.__module__.startswith("jaxcoef"):
                yield f"`{signature(label, member)}`", member.__doc__


def entry(prefix, thing):
    name = thing.__name__
    yield f"### {prefix}{name}"
    if thing not in NOT_CONSTRUCTED and not inspect.isabstract(thing):
        function = thing.__init__ if inspect.isclass(thing) else thing
        yield f"`{signature(name, function)}`"
    yield markdown(thing.__doc__)
    for label, docstring in members(thing) if inspect.isclass(thing) else ():
        yield f"**{label}**\n{markdown(docstring)}"


def page():
    parts = [
        "# Reference",
        "Every public name, from its docstring. `scripts/reference.py` writes this page.",
    ]
    for suffix in MODULES:
        module = importlib.import_module(f"jaxcoef{suffix}")
        parts += [f"## {module.__name__}", markdown(module.__doc__)]
        for thing in (getattr(module, name) for name in sorted(module.__all__, key=str.swapcase)):
            if not inspect.ismodule(thing):
                parts += entry(f"{suffix[1:] or 'jc'}.", thing)
    parts += ["## Results", "Calls return these. A `Sweep` is also an `Estimate`."]
    parts += [part for result in RESULTS for part in entry("", result)]
    return "\n\n".join(part.strip() for part in parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
