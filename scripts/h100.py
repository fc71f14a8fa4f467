"""Compile the hot programs for an H100 without one, and fail if one would not suit it.

    python scripts/h100.py [word ...]

A program fails if it needs more memory than jaxcoef admits it at, calls back to the host, or has a
float32 product that may use TF32. Nothing runs, so this proves no result and no speed. The first
call downloads NVIDIA's compiler and JAX's CUDA plugin, 700 MB, into a folder of the environment.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from benchmarks.tools import LAMS, laplace, rough, smooth, tilted
from cards import Card

import jaxcoef as jc
from jaxcoef._core import checks, hardware
from jaxcoef._core.function import stage
from jaxcoef._kernels.algebra import as_kernel
from jaxcoef._solvers.base import Job
from jaxcoef._solvers.centres import OnCentres
from jaxcoef._studies import devices, grid, plan, runner
from jaxcoef._studies.extras import Extras
from jaxcoef.solvers import Dense, Krylov, LowRank

MEMORY = 84_942_979_072
TARGET = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  device_memory_size: {MEMORY} memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
}}
"""
# JAX reserves three quarters of a card.
H100 = Card("9.0", (("bytes_limit", MEMORY * 3 // 4),))


class Program(NamedTuple):
    function: object
    arguments: tuple
    # The bytes that jaxcoef counts on, apart from tiles.
    admitted: float


def fit(work, size, solver, lams=LAMS, gradient=False):
    dtype = checks.default_dtype()
    job = Job(size, work.dim, dtype, lams.min(), lams=len(lams))
    if isinstance(solver, LowRank):
        solver = solver.prepare(work.builtin, np.outer([0, 1], np.ones(work.dim)), lams)
    kernel = stage(as_kernel(work.builtin), work.dim, dtype)
    memory = solver.for_job(kernel, None, None, job).memory(job)

    def coef(kernel, x, y):
        return jc.fit(kernel, x, y, lams, solver=solver).coef

    function = jax.grad(lambda *arguments: coef(*arguments).std()) if gradient else coef
    x, y = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(size, work.dim), (size,)])
    return Program(function, (kernel, x, y), memory + job.result_bytes)


def over_centres(work, size, count, lams=LAMS):
    dtype = checks.default_dtype()
    job = Job(size, work.dim, dtype, lams.min(), lams=len(lams), centres=count)
    shapes = [(size, work.dim), (size,), (count, work.dim)]
    data = sum(map(math.prod, shapes)) * dtype.itemsize
    return Program(
        lambda x, y, u: jc.fit(work.builtin, x, y, lams, centres=u).coef,
        tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes),
        OnCentres().memory(job) + job.result_bytes + data,
    )


def sweep(work, sizes, lams=LAMS, estimator=None):
    cells, dtype = grid.make_grid(sizes, lams), checks.default_dtype()
    arm = plan.Arm(work.problem(), estimator or jc.estimators.Tikhonov())
    plans = plan.plan(
        [arm], cells.sizes, cells.lams, plan.Request(None, dtype, 1e-3), 1, widen=False
    )
    stages = runner.Runner(
        jax.random.key(0), plans, cells, dtype, 1000, Extras.of([], False)
    ).stages()
    last, method = stages[-1], plans[0][-1]
    numbers = np.zeros((devices.slots(last.lanes), last.lanes), np.uint32)
    job = method.job(max(sizes), cells.lams)
    each = method.solver.memory(job) + job.result_bytes
    return Program(
        lambda *arguments: devices.in_slots(last.program, *arguments),
        (last.arguments, numbers, 1),
        last.lanes * each,
    )


def error_gradient(work, size):
    problem, dtype, replicates = work.problem(), checks.default_dtype(), 64

    def error(kernel, lam):
        changed = jc.Problem(kernel, problem.target, problem.marginal, problem.noise)
        return jc.expected_error(jax.random.key(0), changed, size, lam, replicates)

    job = Job(size, work.dim, dtype, np.nan, nodes=problem.nodes, has_gradient=True)
    admitted = min(Krylov().lanes(job), replicates) * (Krylov().memory(job) + job.result_bytes)
    return Program(jax.grad(error, (0, 1)), (work.builtin, 1e-3), admitted)


ONE, COARSE = np.array([1e-3]), np.geomspace(1e-3, 1e-1, 32)
PROGRAMS = {
    "fit, T = 256, float32": lambda: fit(rough(10), 256, Krylov(), COARSE),
    "fit, T = 44,000, float64": lambda: fit(rough(10), 44_000, Krylov()),
    "fit, stored, T = 70,000, float64": lambda: fit(rough(10), 70_000, Krylov(store=True)),
    "its gradient, T = 44,000, float64": lambda: fit(rough(10), 44_000, Krylov(), ONE, True),
    "fit, Dense, T = 16,384, float32": lambda: fit(rough(10), 16_384, Dense(), COARSE),
    "fit, matrix-free, T = 1e6, float32": lambda: fit(
        rough(10), 10**6, Krylov(max_hours=math.inf), ONE
    ),
    "fit, LowRank, T = 1e7, float64": lambda: fit(smooth(1), 10**7, LowRank()),
    "sweep, smooth, T to 2^20, float64": lambda: sweep(smooth(1), 2 ** np.arange(7, 21)),
    "sweep, smooth, T to 2^20, float32": lambda: sweep(smooth(1), [2**10, 2**20], COARSE),
    "sweep, smooth, d = 2, T = 2^20, float64": lambda: sweep(smooth(2), [2**20]),
    "fit, grid, d = 2, T = 1e7, float64": lambda: fit(laplace(2), 10**7, LowRank(tol=1e-3)),
    "fit, grid, d = 2, T = 1e6, float32": lambda: fit(laplace(2), 10**6, LowRank(tol=1e-3), COARSE),
    "sweep, grid, d = 1, T = 2^20, float64": lambda: sweep(laplace(1), [2**20]),
    "sweep, grid, d = 2, T = 2^20, float64": lambda: sweep(laplace(2), [2**20]),
    "sweep, grid, d = 3, T = 2^20, float64": lambda: sweep(laplace(3), [2**20]),
    "sweep, full core, d = 2, T = 2^20, float64": lambda: sweep(tilted(2), [2**20]),
    "sweep, rough, T = 2048, float64": lambda: sweep(rough(10), [2048]),
    "fit, 1000 centres, T = 1e7, float32": lambda: over_centres(rough(10), 10**7, 1000, COARSE),
    "sweep, 256 centres, T = 2^20, float64": lambda: sweep(
        rough(10), [2**20], estimator=jc.estimators.Nystrom(256)
    ),
    "sweep, gradient flow, T = 2048, float64": lambda: sweep(
        rough(10), [2048], estimator=jc.estimators.GradientFlow()
    ),
    "sweep, Huber, T = 2^20, float64": lambda: sweep(
        smooth(1), [2**20], ONE, jc.estimators.Huber(0.3)
    ),
    "sweep, Lasso, T = 2048, float64": lambda: sweep(
        rough(10), [2048], COARSE, jc.estimators.Lasso()
    ),
    "sweep, selected and averaged, T = 2^20, float64": lambda: sweep(
        smooth(1), [2**20], estimator=jc.estimators.Averaged(8, jc.estimators.Selected())
    ),
    "gradient of expected_error, T = 2048, float32": lambda: error_gradient(rough(10), 2048),
}


def faults(hlo, needed, admitted):
    """What is wrong with a compiled program, given its optimized HLO and its bytes."""
    found = ["more memory than admitted"] * (needed > admitted)
    if re.search(r'custom_call_target="[^"]*callback| (in|out)feed\(| (send|recv)\(', hlo):
        found.append("a host callback")
    for line in hlo.splitlines():
        is_product = re.search(r' dot\(|custom_call_target="__cublas\$(gemm|lt\$matmul)', line)
        is_single = re.search(r"= \(?(f32|c64)\[", line)
        if is_product and is_single and line.lower().count("highest") < 2:
            return [*found, "a TF32 product"]
    return found


def compile_for(card, program):
    sharding = jax.sharding.make_single_device_sharding(card)

    def shape(leaf):
        leaf = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    traced = jax.jit(program.function).trace(*jax.tree.map(shape, program.arguments))
    compiled = traced.lower(lowering_platforms=("cuda",)).compile()
    sizes = compiled.memory_analysis()
    needed = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes
    return compiled.as_text(), needed


def run(words):
    from jax.experimental import topologies

    jax.devices()
    topology = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x1")
    failed, matrix = 0, np.ones((512, 512), np.float32)
    # The form of the compiler's output is not promised, so make sure that a fault still shows.
    if not faults(
        compile_for(topology.devices[0], Program(lambda a: a @ a, (matrix,), 0))[0], 0, 0
    ):
        sys.exit("this script does not recognize a TF32 product under this release of JAX")
    print(f"{'program':<48}{'needs':>10}{'admitted':>12}{'compiles':>10}")
    for name, build in PROGRAMS.items():
        if not any(word in name for word in words or [""]):
            continue
        with checks.precision(name[-7:]), hardware.planned_for(hardware.describe(H100)):
            program, started = build(), time.monotonic()
            admitted = hardware.with_tiles(program.admitted)
            try:
                hlo, needed = compile_for(topology.devices[0], program)
                found = faults(hlo, needed, admitted)
            except jax.errors.JaxRuntimeError as error:
                needed, found = math.nan, [f"does not compile: {str(error)[:300]}"]
        failed += bool(found)
        print(
            f"{name:<48}{needed / 2**30:>6.2f} GiB{admitted / 2**30:>8.2f} GiB"
            f"{time.monotonic() - started:>8.0f} s  {', '.join(found) or 'ok'}",
            flush=True,
        )
    return int(failed > 0)


def with_compiler():
    """Start again with the plugin on the path. Installed beside JAX, it would look for a GPU."""
    folder = Path(sys.prefix) / f"cuda-compiler-{jax.__version__}"
    if not folder.exists():
        plugin = [f"jax-cuda13-{part}=={jax.__version__}" for part in ("pjrt", "plugin")]
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*install, folder, *plugin, "nvidia-cuda-nvcc", "nvidia-nvvm"], check=True)
    settings = {
        "PYTHONPATH": str(folder),
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={folder}/nvidia/cu13",
    }
    return subprocess.run([sys.executable, *sys.argv, "--ready"], env=os.environ | settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="only the programs whose names hold one of these")
    parser.add_argument("--ready", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sys.exit(run(arguments.words) if arguments.ready else with_compiler().returncode)
