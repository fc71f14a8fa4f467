"""Several devices and several hosts. Each case runs this file as a script, on loopback only."""

import os
import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxcoef as jc
from jaxcoef._core import hardware
from jaxcoef._kernels.sharded import Sharded
from jaxcoef._studies import runner, storage

# A host must join its cluster before anything, such as making a key, starts JAX.
if __name__ == "__main__" and sys.argv[1] == "host":
    ADDRESS, NUMBER = sys.argv.pop(2), int(sys.argv[2])
    jax.distributed.initialize(
        ADDRESS, 2, NUMBER, cluster_detection_method="deactivate", coordinator_bind_address=ADDRESS
    )

import oracles
from oracles import KEY, SMOOTH, assert_close, smooth, svd_coef

LAMS = np.array([1e-4, 1e-2])


def start(*words, devices=1):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, __file__, *map(str, words)]
    return subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        for process in processes:
            errors = process.communicate(timeout=170)[1]
            assert process.returncode == 0, errors[-3000:]
    finally:
        stop(*processes)


def stop(*processes):
    for process in processes:
        with process:
            process.kill()


@pytest.fixture(scope="module", autouse=True)
def hosts(tmp_path_factory):
    """Two hosts and their folder. One comes late, so the other tests run meanwhile."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    folder = tmp_path_factory.mktemp("hosts")
    processes = [start("host", address, number, folder, devices=2 - number) for number in (0, 1)]
    yield processes, folder
    stop(*processes)


def test_arrays_sharded_over_explicit_axes():
    finish(start("sharded", devices=2))


def test_one_large_fit_spreads_its_rows():
    finish(start("spread", devices=3))


def test_the_device_of_the_data_decides():
    finish(start("committed", devices=2))


def test_unlike_hosts_finish_with_the_result_of_one(hosts):
    processes, folder = hosts
    finish(*processes)
    alone = jc.sweep(KEY, oracles.problem(), [20], LAMS, 200)
    for number in 0, 1:
        np.testing.assert_allclose(jc.load(folder / f"{number}.npz").errors, alone.errors, 1e-9)


def sharded():
    mesh, problem = jax.make_mesh((2,), ("rows",)), oracles.problem()

    def spread(array):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec("rows")))

    xs, ys = map(np.stack, zip(*(oracles.data(20, seed=seed) for seed in range(2)), strict=True))
    fitted = [
        svd_coef(smooth(x, x), y, LAMS) @ smooth(x, xs[0]) for x, y in zip(xs, ys, strict=True)
    ]
    errors = np.mean([oracles.replicate_error(problem, i, 20, LAMS) for i in range(2)], 0)
    x, y = spread(xs[0]), spread(ys[0])
    assert_close(jc.fit(SMOOTH, x, y, LAMS)(x), fitted[0], 1e-7)
    assert_close(jc.expected_error(KEY, problem, 20, spread(LAMS), 2), errors, 1e-7)
    with jax.set_mesh(mesh):
        stack = jax.vmap(lambda x, y: jc.fit(SMOOTH, x, y, LAMS))(spread(xs), spread(ys))
        assert jax.typeof(stack.coef).sharding.spec[0] == "rows"
        assert_close(stack(xs[0]), fitted, 1e-7)
        assert_close(stack[1, 0](x), fitted[1][0], 1e-7)
        assert_close(jc.fit(SMOOTH, x, y, LAMS, solver=jc.solvers.LowRank())(x), fitted[0], 1e-7)

        def total(scale, x, y):
            return jc.fit(lambda x, u: scale * SMOOTH(x, u), x, y, scale**2 * LAMS)(x).sum() * scale

        assert_close(jax.jit(jax.grad(total))(jnp.ones(()), x, y), fitted[0].sum(), 1e-7)
        weights = spread(np.array([2.0, 0.0]))
        network = jc.kernels.FiniteRank(lambda x: jax.nn.relu(x * weights))
        matrix = 4 * xs[0] @ xs[0].T
        assert_close(jc.fit(network, x, y, LAMS).coef, svd_coef(matrix, ys[0], LAMS), 1e-7)
        keys = spread(jnp.stack([KEY, KEY]))
        by_key = jax.vmap(lambda key: jc.expected_error(key, problem, 20, LAMS, 2))(keys)
        assert_close(by_key, [errors, errors], 1e-7)
        assert_close(jc.sweep(jax.random.key(0), problem, [20], LAMS, 2).mean[0], errors, 1e-7)


def spread_fit(place, **options):
    """A fit that counts as large, and the rows of each matrix that a device evaluated."""
    (x, y), seen, whole = oracles.data(100), [], Sharded._on_each

    def watched(self, function, *arguments):
        def on_one(part, *rest):
            seen.append(len(part.x if part.is_recomputed else part.matrix))
            return function(part, *rest)

        return whole(self, on_one, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sharded, "_on_each", watched)
        for module in "_fitting.fit", "_fitting.arguments", "_solvers.krylov":
            patch.setattr(f"jaxcoef.{module}.SPREADING_PAYS", 64)
        model = jc.fit(SMOOTH, place(x), y, LAMS, **options)
    assert_close(model(x), svd_coef(smooth(x, x), y, LAMS) @ smooth(x, x), 1e-7)
    return model, set(seen)


def spread():
    model, rows = spread_fit(lambda x: x)
    assert rows == {34}
    assert not model.coef.committed
    assert not spread_fit(lambda x: jax.device_put(x, jax.devices()[1]))[1]
    two = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    tiled = jc.solvers.Krylov(store=False)
    assert spread_fit(lambda x: jax.device_put(x, two), solver=tiled)[1] == {50}

    def slope(x):
        def total(scale):
            return jc.fit(scale * SMOOTH, x, jnp.sin(x[:, 0]), 1e-3, solver=tiled).coef.sum()

        return jax.grad(total)(1.0)

    x = oracles.data(100)[0]
    low, high = (
        svd_coef(s * smooth(x, x), np.sin(x[:, 0]), 1e-3).sum() for s in (1 - 1e-5, 1 + 1e-5)
    )
    jc._solvers.krylov.SPREADING_PAYS = 64
    assert_close(jax.jit(slope)(jax.device_put(x, two)), (high - low) / 2e-5, 1e-6)


def committed():
    """The second device poses as one with little memory."""
    describe, second = hardware.describe, jax.devices()[1]
    small = describe(second)._replace(memory=2**25, memory_limit=2**25)
    hardware.describe = lambda device: small if device == second else describe(device)
    x = np.zeros(4000)
    assert jc.gram(SMOOTH, x).shape == (4000, 4000)
    x = jax.device_put(x, second)
    for request in (
        lambda: jc.gram(SMOOTH, x),
        lambda: jc.fit(SMOOTH, x, x, 0.1, solver=jc.solvers.Dense()),
        lambda: jc.loo_error(SMOOTH, x, x, 0.1),
        lambda: jc.fit(SMOOTH, x[:9], x[:9], np.ones(4000))(np.zeros(4000)),
        lambda: jc.sample(jax.device_put(KEY, second), oracles.problem(), 10**7),
        lambda: jc.expected_error(KEY, oracles.problem(), 10, x + 1, 1),
    ):
        with pytest.raises(ValueError, match=r"has 0\.0312 GiB"):
            request()
    study = jc.sweep(jax.device_put(KEY, second), oracles.problem(), [20], LAMS, 2)
    assert_close(study.errors[1, 0], oracles.replicate_error(oracles.problem(), 1, 20, LAMS), 1e-7)


def host(number, folder):
    """Host 1 has one core, one device and little memory. It is slow, and it comes late."""
    number, call, seen = int(number), runner.Runner.__call__, []

    def slowly(self, replicates):
        seen.extend(replicates)
        time.sleep(len(replicates) * (0.01, 0.1)[number])
        return call(self, replicates)

    runner.Runner.__call__ = slowly
    if number:
        runner.devices.cores, hardware.host_memory = lambda: 1, lambda: 2**30
        hardware.describe.cache_clear()
    both = NamedSharding(Mesh(np.array(jax.devices()[-2:]), ("rows",)), PartitionSpec("rows"))

    def shared(x):
        return jax.make_array_from_callback(x.shape, both, x.__getitem__)

    assert spread_fit(shared)[1] == {50}
    with pytest.raises(ValueError, match="has 1 GiB"):
        jc.fit(SMOOTH, shared(np.ones(6000)), np.ones(6000), 0.1, solver=jc.solvers.Dense())
    time.sleep(35 * number)

    def sweep(replicates=200, key=0, sizes=(20,), **options):
        return jc.sweep(jax.random.key(key), oracles.problem(), sizes, LAMS, replicates, **options)

    sweep(checkpoint=f"{folder}/shared.npz").save(f"{folder}/{number}.npz")
    assert (len(seen) < 50) == number
    assert sweep(1).replicates == 1
    with pytest.raises(ValueError, match="has 1 GiB"):
        sweep(sizes=[6000], solver=jc.solvers.Dense())
    with pytest.raises(ValueError, match=r"same call.*key was"):
        sweep(key=number)
    storage.write = lambda *_: open(folder).close()
    with pytest.raises((OSError, ValueError), match="Is a directory"):
        sweep(201, checkpoint=f"{folder}/shared.npz")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
