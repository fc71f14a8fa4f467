"""What can be checked of the GPU without one: its code paths on the CPU, and its CUDA lowering."""

import re

import jax
import numpy as np
import oracles
import pytest
from cards import Card, as_on_a_gpu
from jax.extend.core import jaxprs_in_params
from oracles import KEY

import jaxcoef as jc
from jaxcoef._core import hardware
from jaxcoef._core.program import operations
from jaxcoef._core.transforms import map_rows
from jaxcoef._solvers.golub_kahan import next_direction
from jaxcoef._studies import devices

LAMS = np.array([1e-3, 1e-2], np.float32)


@pytest.fixture(autouse=True)
def _as_on_a_gpu():
    with as_on_a_gpu():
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
    x, y = oracles.data(500)
    model = jc.fit(jc.kernels.Gaussian(0.01), x, y, 1e-3, solver=jc.solvers.LowRank())
    assert model.shortcut.expansion.basis.panels > 64
    matrix = oracles.gaussian(x, x, 0.01)
    oracles.assert_close(model(x), matrix @ oracles.svd_coef(matrix, y, 1e-3), 1e-6)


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


def test_a_usual_run_does_not_wait_for_the_host_at_each_step():
    def loops(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "while":
                yield equation.params["body_jaxpr"].jaxpr
            for inner in jaxprs_in_params(equation.params):
                yield from loops(inner)

    def bodies(size, solver):
        traced = jax.make_jaxpr(lambda x, y: jc.fit(oracles.SMOOTH, x, y, LAMS, solver=solver).coef)
        return list(loops(traced(*oracles.data(size)).jaxpr))

    # The first has no room for a long run, and the second takes Lanczos too.
    for size, steps in (2048, 256), (1024, 1024):
        found = bodies(size, jc.solvers.Krylov(max_steps=steps))
        strides = [
            [e.params["length"] for e in b.eqns if e.primitive.name == "scan"] for b in found
        ]
        assert strides.count([4]) == 3
        assert len(strides) == 3 + (steps > 256)


def test_a_long_run_reads_only_the_rows_that_it_has_filled():
    """Rows that are never read may hold anything."""
    rng = np.random.default_rng(0)
    rows, vector = np.linalg.qr(rng.standard_normal((2048, 300))).Q.T, rng.standard_normal(2048)
    basis = np.vstack([rows, np.zeros((212, 2048)), np.full((1536, 2048), np.nan)])
    direction, length, _ = jax.jit(next_direction)(vector, basis, 300)
    oracles.assert_close(direction * length, vector - rows @ vector @ rows, 1e-12)


def test_a_new_count_of_replicates_compiles_nothing(compilations):
    def both(replicates):
        study = jc.sweep(KEY, oracles.problem(), [30], [1e-2], replicates)
        return study.mean[0, 0], jc.expected_error(KEY, oracles.problem(), 30, 1e-2, replicates)

    right = [oracles.replicate_error(oracles.problem(), i, 30, 1e-2) for i in range(9)]
    both(1)
    compilations.clear()
    for replicates in 3, 9:
        np.testing.assert_allclose(both(replicates), np.mean(right[:replicates]), 1e-7)
    assert not compilations


def test_a_lone_failure_is_retried_in_one_lane(monkeypatch):
    run, calls = devices.run_replicates, []

    def first_fails(program, arguments, replicates, lanes, workers):
        batch = jax.tree.map(np.array, run(program, arguments, replicates, lanes, workers))
        calls.append((len(replicates), lanes))
        batch[0].status[:1] = jc.Status.OUT_OF_STEPS * (len(replicates) > 1)
        return batch

    monkeypatch.setattr(devices, "run_replicates", first_fails)
    with hardware.planned_for(hardware.current()._replace(lanes=8)):
        study = jc.sweep(KEY, oracles.problem(), [30], [1e-2], 8)
    assert calls[1:] == [(8, 8), (1, 1)]
    assert study.solvers == ("Dense, Krylov",)


@pytest.mark.parametrize("statistics", [None, (("bytes_in_use", 0),)])
def test_a_device_need_not_tell_its_memory(statistics):
    x, y = oracles.data(30)
    with hardware.planned_for(hardware.describe(Card(statistics=statistics))):
        coef = jc.fit(oracles.SMOOTH, x, y, 1e-3).coef
    oracles.assert_close(coef, oracles.svd_coef(oracles.smooth(x, x), y, 1e-3), 1e-7)


def test_slow_float64_enters_the_estimate_of_time():
    def plan(capability, dtype):
        x, card = (
            jax.ShapeDtypeStruct((3 * 10**6,), dtype),
            Card(capability, (("bytes_limit", 2**36),)),
        )
        with hardware.planned_for(hardware.describe(card)):
            jax.eval_shape(lambda x: jc.fit(oracles.SMOOTH, x, x, 1e-3).coef, x)

    plan("9.0", "f8")
    plan("8.9", "f4")
    with pytest.raises(ValueError, match="hours"):
        plan("8.9", "f8")


def test_a_loop_over_tiles_has_no_barrier():
    """A GPU's compiler works out where each tile goes, and fails if a barrier hides that."""
    program = jax.make_jaxpr(lambda x: map_rows(jax.lax.sin, x, 8))(np.ones(20))
    names = {step.primitive.name for step in operations(program.jaxpr)}
    assert "scan" in names
    assert "optimization_barrier" not in names
