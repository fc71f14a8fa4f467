"""What can be checked of the GPU without one: its code paths on the CPU, and its CUDA lowering."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import oracles
import pytest
from jax.extend.core import jaxprs_in_params
from oracles import KEY

import jaxcoef as jc
from jaxcoef._core import hardware

LAMS = np.array([1e-3, 1e-2], np.float32)


@pytest.fixture(scope="module", autouse=True)
def _as_on_a_gpu():
    card = SimpleNamespace(
        platform="gpu",
        device_kind="mock",
        memory_stats=lambda: {"bytes_limit": 2**33, "bytes_in_use": 0},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "device", lambda: card)
        yield


@pytest.mark.parametrize(
    "solver", [jc.solvers.Krylov(), jc.solvers.LowRank()], ids=["krylov", "low rank"]
)
def test_replicates_in_lanes_give_the_same_errors(solver):
    study = jc.sweep(KEY, oracles.problem(), [30, 301], [1e-8, 1e-2], 3, solver=solver)
    assert study.solvers == (type(solver).__name__,) * 2
    for row, size in enumerate(study.sizes):
        expected = oracles.replicate_error(oracles.problem(), 2, size, study.lams[row])
        np.testing.assert_allclose(study.errors[2, row], expected, 1e-7)


def test_many_panels_are_summed_in_copies():
    (x, y), kernel = oracles.data(500), jc.kernels.Laplace(0.2)
    model = jc.fit(kernel, x, y, 1e-3, solver=jc.solvers.LowRank(tol=1e-2, terms=128))
    matrix = np.exp(-abs(x - x.T) / 0.2)
    oracles.assert_close(model(x), matrix @ oracles.svd_coef(matrix, y, 1e-3), 1e-3)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("size", [2048, 2**20], ids=["krylov", "low rank"])
def test_cuda_program_has_no_callback_tf32_or_svd(size):
    solver = jc.solvers.LowRank() if size > 2048 else None

    def error(lams):
        return jc.expected_error(KEY, oracles.problem(), size, lams, 8, solver=solver).sum()

    text = jax.export.export(jax.jit(jax.value_and_grad(error)), platforms=["cuda"])(
        LAMS
    ).mlir_module()
    calls = set(re.findall(r"custom_call @(\w+)", text))
    assert not [call for call in calls if "callback" in call or "gesv" in call]
    assert any("syev" in call for call in calls) == (solver is not None)
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products
    assert all("HIGHEST" in product for product in products)


def test_the_host_is_not_waited_for_at_each_step():
    def loops(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "while":
                yield equation.params["body_jaxpr"].jaxpr
            for inner in jaxprs_in_params(equation.params):
                yield from loops(inner)

    traced = jax.make_jaxpr(lambda x, y: jc.fit(oracles.SMOOTH, x, y, LAMS).coef)(
        *oracles.data(2048)
    )
    bodies = list(loops(traced.jaxpr))
    assert bodies
    for body in bodies:
        assert [e.params["length"] for e in body.eqns if e.primitive.name == "scan"] == [4]
