"""The limits of docs/solvers.md, tried in a process whose memory is capped."""

import os
import resource
import subprocess
import sys

import jax
import numpy as np
import oracles
import pytest
from oracles import KEY, SMOOTH

import jaxcoef as jc
from jaxcoef import kernels, theory
from jaxcoef._core.hardware import cgroup_limits
from jaxcoef.solvers import Dense, Krylov, LowRank

CAP = 4 * 2**30


def fit(size, dim=1, kernel=SMOOTH, lam=0.1, **options):
    return jc.fit(kernel, *oracles.data(size, dim), lam, **options)


def under_the_cap():
    problem, rough, many = oracles.problem(), kernels.Laplace(0.2), np.ones(40_000)
    extras = [theory.NoiseAverage()]
    for request, message in [
        # Each of these would fit in a machine of 16 GiB.
        (lambda: jc.gram(SMOOTH, np.zeros(30_000)), "has 4 GiB"),
        (lambda: fit(10_000, solver=Dense()), "has 4 GiB"),
        (lambda: fit(30_000, solver=Krylov(store=True)), "has 4 GiB"),
        (lambda: fit(10_000, lam=many), "has 4 GiB"),
        (lambda: fit(8, lam=many)(np.zeros(20_000)), "has 4 GiB"),
        (lambda: jc.loo_error(SMOOTH, *oracles.data(10_000), 0.1), "has 4 GiB"),
        (lambda: jc.sample(KEY, problem, 10**8), "has 4 GiB"),
        (lambda: jc.expected_error(KEY, problem, 8, many, 2), "has 4 GiB"),
        (lambda: jc.sweep(KEY, problem, [8], many, 2), "has 4 GiB"),
        (lambda: jc.sweep(KEY, problem, [8], [0.1], 10**9), "replicates.*GiB"),
        (lambda: theory.Operators(problem, nodes=8000), "has 4 GiB"),
        (lambda: jc.sweep(KEY, jc.Problem(SMOOTH, oracles.wave, nodes=10**9), [8], 1, 1), "4 GiB"),
        (lambda: jc.l2_error(jc.Problem(SMOOTH, oracles.wave, nodes=10**9), fit(8)), "has 4 GiB"),
        (lambda: jc.l2_error(problem, fit(8, lam=many[:30_000])), "has 4 GiB"),
        (lambda: fit(10**7, 4, rough), "hours"),
        (lambda: jc.sweep(KEY, problem, [2**44 + 1], [0.1], 1), "sizes must be at most"),
        (lambda: fit(50, 4, solver=LowRank()), "up to 3 dimensions"),
        (lambda: fit(50, 3, kernels.Gaussian(0.05), solver=LowRank()), "6400 terms"),
        (lambda: fit(50, 4, rough, solver=LowRank(tol=1e-3)), "cannot serve"),
        (lambda: LowRank(tol=1e-3, terms=2**18 + 1), "at most 262144"),
        (lambda: fit(50, 20, kernels.Polynomial(4), solver=LowRank()), "LowRank cannot serve"),
        (lambda: theory.Operators(problem, 8193), "at most 8192"),
        (lambda: theory.dual_norm(*oracles.data(401, 2)), "at most 400"),
        (lambda: jc.sweep(KEY, problem, [8193], [0.1], 1, solver=Krylov(), extras=extras), "8192"),
    ]:
        with pytest.raises(ValueError, match=message):
            request()

    # This matrix alone would exceed the cap, and Krylov must not try to store it.
    (x, y), size = oracles.data(24_000), 24_000
    model = jc.fit(kernels.TruncatedL1(0.5), x, y, 0.1, solver=Krylov())
    pull = np.maximum(1 - abs(x[:9] - x.T) / 0.5, 0) @ (y - model(x))
    oracles.assert_close(model.coef[:9], pull / (0.1 * size**2), 1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_limits_follow_a_memory_cap():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "MALLOC_ARENA_MAX": "2"}
    settings["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "0"
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True)


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Shifted(kernels.Gaussian(1.0), 0.1) + kernels.Laplace(1.0),
        lambda x, u: (x - u).cumsum().max(),
    ],
    ids=["sum", "own"],
)
def test_a_matrix_in_many_dimensions_never_holds_every_difference(kernel):
    """XLA does not fuse these kernels, and their differences would take 8 GB."""
    points = jax.ShapeDtypeStruct((4000, 64), float)
    program = jax.jit(lambda x: jc.gram(kernel, x)).lower(points).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**30


def test_a_container_or_a_batch_job_caps_the_memory(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/old\n3:cpuset:/other\n0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "2000\n",
        "sys/fs/cgroup/other/memory.max": "1\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000\n",
    }
    assert not list(cgroup_limits(tmp_path))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cgroup_limits(tmp_path)) == [2000, 3000]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    under_the_cap()
