"""Checkpoints, with real processes, kills and devices."""

import contextlib
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from data import write_0_2_0
from oracles import KEY

import jaxcoef as jc
from jaxcoef._studies import checkpoint, devices

LAMS = [1e-6, 1e-4, 1e-2]


def sweep(path, replicates, **change):
    arguments = {"key": KEY, "problem": oracles.problem(), "sizes": [20], "lams": LAMS}
    return jc.sweep(**arguments | change, replicates=replicates, checkpoint=path)


@pytest.fixture
def start(tmp_path):
    """Start `jaxcoef rates` on the same study, in a process that ends with the test."""
    processes = []

    def start(replicates, *flags, cpus=1):
        command = [
            sys.executable,
            "-m",
            "jaxcoef",
            "rates",
            "--sizes",
            "20",
            "--lams",
            "1e-6,1e-4,1e-2",
        ]
        command += [
            "--problem",
            f"{Path(oracles.__file__)}:problem",
            "--replicates",
            str(replicates),
            *flags,
        ]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(cpus), "JAX_PLATFORMS": "cpu"}
        processes.append(
            subprocess.Popen(
                command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def wait_for_parts(folder, process):
    while len(list(folder.glob("*.parts/*.npz"))) < 2:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


@pytest.mark.usefixtures("cpu")
def test_kill_on_three_devices_then_resume_on_one(start, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcoef._studies.checkpoint._WAIT_SECONDS", 0.5)
    path, process = tmp_path / "study.npz", start(10**6, "--checkpoint", "study.npz", cpus=3)
    wait_for_parts(tmp_path, process)
    with pytest.raises(ValueError, match="in use by another run"):
        sweep(path, 10)
    process.kill()
    process.wait()
    done = jc.load(path).replicates
    resumed = sweep(path, done + 7)
    np.testing.assert_allclose(resumed.errors, sweep(None, done + 7).errors, 1e-12)
    assert jc.load(path).replicates == done + 7
    assert [entry.name for entry in tmp_path.iterdir()] == ["study.npz"]


@pytest.mark.usefixtures("cpu")
def test_the_command_keeps_its_progress_through_ctrl_c(start, tmp_path):
    # A child would inherit an ignored SIGINT, as in a background job.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start(10**6)
    signal.signal(signal.SIGINT, inherited)
    wait_for_parts(tmp_path, process)
    # Python drops an interrupt that lands in a garbage collector's callback, and JAX has one.
    for _ in range(3):
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(8)
    assert process.wait() == 130
    assert "resumes" in process.stderr.read()
    (checkpoint,) = tmp_path.glob("*.checkpoint")
    done = jc.load(checkpoint).replicates
    assert start(2).wait() == 0
    assert jc.load(checkpoint).replicates == done
    assert start(done + 1, "--force").wait() == 0
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["rates.npz", "rates.png"]
    np.testing.assert_allclose(
        jc.load(tmp_path / "rates.npz").errors, sweep(None, done + 1).errors, 1e-12
    )


def test_two_hosts_extend_a_checkpoint(start, tmp_path):
    sweep(tmp_path / "study.npz", 3)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", "2"]
    hosts = [
        start(24, *flags, "--process-id", str(i), "--checkpoint", "study.npz", cpus=i + 1)
        for i in (0, 1)
    ]
    assert [host.wait() for host in hosts] == [0, 0], hosts[0].stderr.read()
    study = jc.load(tmp_path / "rates.npz")
    assert "3 devices" in study.info["device"]
    np.testing.assert_allclose(study.errors, sweep(None, 24).errors, 1e-12)


@pytest.mark.parametrize("code", [errno.ENOSYS, 524])
def test_a_file_system_without_flock(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, "not supported")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr("jaxcoef._studies.checkpoint._WAIT_SECONDS", 0.1)
    path = tmp_path / "study.npz"
    with checkpoint.opened(path, {}), pytest.raises(ValueError, match="in use by another run"):
        sweep(path, 2)
    sweep(path, 2)
    np.testing.assert_allclose(sweep(path, 4).errors, sweep(None, 4).errors, 1e-9)


def test_a_run_that_died_on_another_host_does_not_keep_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcoef._studies.checkpoint._LEASE_SECONDS", 0.5)
    path, marker = tmp_path / "study.npz", tmp_path / "study.npz.lock"
    with checkpoint.opened(path, {}):
        held = marker.read_text()
    assert socket.gethostname() in held
    marker.write_text(held.replace(socket.gethostname(), "elsewhere"))
    assert sweep(path, 2).replicates == 2
    assert [entry.name for entry in tmp_path.iterdir()] == ["study.npz"]


@pytest.mark.parametrize("name", write_0_2_0.studies())
def test_checkpoints_of_release_0_2_resume(tmp_path, name):
    arguments, file = write_0_2_0.studies()[name], f"checkpoint-0.2.0-{name}.npz"
    stored = jc.load(shutil.copy(oracles.DATA / file, tmp_path))
    resumed, fresh = (write_0_2_0.sweep(arguments, 3, path) for path in (tmp_path / file, None))
    np.testing.assert_array_equal(resumed.errors[..., :2, :, :], stored.errors)
    # Nodes for a sampler have changed, within their error.
    np.testing.assert_allclose(resumed.errors, fresh.errors, 2e-2 if name == "sampler" else 1e-6)


def test_after_an_upgrade_of_jax_the_results_decide(tmp_path, monkeypatch):
    def run(replicates, target=jnp.sin, measure=jnp.abs):
        problem = oracles.problem(target=lambda x: target(x[0]))
        extras = {"middle": lambda predict, problem: measure(predict([0.5])[:, 0])}
        extras["infinite"] = lambda predict, problem: predict([0.5])[:, 0] / 0
        both = {"one": None, "two": jc.estimators.Iterated(2)}
        return sweep(tmp_path / "s.npz", replicates, problem=problem, extras=extras, estimator=both)

    before = run(2)
    monkeypatch.setattr(jax, "__version__", "99.0")
    for change in {"target": jnp.cos}, {"measure": jnp.negative}:
        with pytest.raises(ValueError, match="a function may have changed"):
            run(3, **change)
    after = run(3, lambda x: -jnp.sin(-x))
    np.testing.assert_array_equal(after.errors[:, :2], before.errors)
    assert after["two"].replicates == 3


def test_an_interrupted_resume_of_release_0_2_keeps_its_progress(tmp_path, monkeypatch):
    """That release wrote this file under another JAX."""
    path = shutil.copy(oracles.DATA / "checkpoint-0.2.0-relu.npz", tmp_path)
    monkeypatch.setattr(checkpoint.Store, "finish", lambda *_: None)
    write_0_2_0.sweep(write_0_2_0.studies()["relu"], 5, path)
    assert jc.load(path).replicates == 5


def test_a_saved_study_extends_without_redoing_or_losing_any(tmp_path, monkeypatch):
    path, run, seen = tmp_path / "study.npz", devices.run_replicates, set()
    sweep(None, 4).save(path)
    monkeypatch.setattr(devices, "run_replicates", lambda *a: seen.update(a[2].tolist()) or run(*a))
    longer = sweep(path, 7)
    assert seen == {4, 5, 6}
    np.testing.assert_array_equal(sweep(path, 2).errors, longer.errors[:2])
    np.testing.assert_allclose(jc.load(path).errors, sweep(None, 7).errors, 1e-9)


def test_a_key_in_a_closure_is_part_of_the_study(tmp_path):
    def problem(seed):
        key = jax.random.key(seed)
        return oracles.problem(target=lambda x: jax.random.normal(key) * x[0])

    sweep(tmp_path / "study.npz", 2, problem=problem(1))
    with pytest.raises(ValueError, match=r"numbers in problem\.target"):
        sweep(tmp_path / "study.npz", 2, problem=problem(2))


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def full(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "study.npz"
    sweep(path, 4)
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", full)
        with pytest.raises(OSError, match="No space"):
            sweep(path, 9)
    np.testing.assert_allclose(sweep(path, 9).errors, sweep(None, 9).errors, 1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": jax.random.key(1)}, r"key was \[0, 0\] and is now \[0, 1\]"),
        ({"sizes": [21]}, "sizes was"),
        ({"lams": [1e-6, 1e-4, 2e-2]}, "lams was"),
        ({"dtype": "float32"}, "dtype was float64"),
        (
            {"problem": oracles.problem(noise=jc.noise.StudentT(4.0, 0.3))},
            "problem.noise.df was 3.0",
        ),
        (
            {"problem": oracles.problem(target=lambda x: jnp.cos(6 * x[0]))},
            "code of problem.target",
        ),
        (
            {"problem": oracles.problem(target=lambda x: jnp.sin(7 * x[0]))},
            "numbers in problem.target",
        ),
        ({"problem": {"a": oracles.problem()}}, "problems were"),
    ],
)
def test_another_study_is_refused_and_left_alone(tmp_path, change, message):
    path = tmp_path / "study.npz"
    sweep(path, 2)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        sweep(path, 4, **change)
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [before]


def test_a_truncated_or_foreign_file_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "study.npz"
    np.savez(path, errors=np.ones(3))
    whole = (oracles.DATA / "study-v1.npz").read_bytes()
    for content in path.read_bytes(), whole[: len(whole) // 2], b"notes", b"":
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole jaxcoef study"):
            sweep(path, 2)
        assert path.read_bytes() == content


def test_a_host_callback_does_not_resume_unasked(tmp_path):
    def target(x):
        result = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(lambda x: slope * x[..., 0], result, x, vmap_method="expand_dims")

    path, problem, slope = tmp_path / "study.npz", oracles.problem(target=target), 1.0
    first = sweep(path, 2, problem=problem)
    with pytest.raises(ValueError, match="trust_checkpoint"):
        sweep(path, 4, problem=problem)
    assert sweep(path, 4, problem=problem, trust_checkpoint=True).replicates == 4
    slope = 9.0
    assert (sweep(None, 2, problem=problem).errors != first.errors).all()


def test_one_schedule_of_a_study_is_another_study(tmp_path):
    path, lams = tmp_path / "study.npz", {"a": 1e-2, "b": [1e-6, 1e-4]}
    sweep(None, 2, lams=lams).schedule("a").save(path)
    with pytest.raises(ValueError, match="lams was"):
        sweep(path, 4, lams=lams)
    assert sweep(path, 4, lams={"a": 1e-2}).errors.shape == (4, 1, 1)


def test_how_keys_draw_is_part_of_the_study(tmp_path):
    path = tmp_path / "study.npz"
    sweep(path, 2)
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match="partitionable"):
        sweep(path, 4)


def test_format_version_1_resumes(tmp_path):
    path = shutil.copy(oracles.DATA / "study-v1.npz", tmp_path)
    stored = jc.load(path)
    lams = {"$slow$": lambda size: size**-0.5, "=grid": LAMS}
    resumed = sweep(path, 6, sizes=[40, 10, 20], lams=lams, slopes=True)
    np.testing.assert_array_equal(resumed.errors[:5], stored.errors)
    expected = oracles.replicate_error(oracles.problem(), 5, 40, np.array(LAMS))
    np.testing.assert_allclose(jc.load(path).errors[5, 0, 1:], expected, 1e-7)


def test_a_wrong_checkpoint_of_release_0_2_is_refused(tmp_path):
    path = shutil.copy(oracles.DATA / "checkpoint-0.2.0-spike.npz", tmp_path)
    with pytest.raises(ValueError, match="left as it is"):
        write_0_2_0.sweep(write_0_2_0.SPIKE, 3, path)
    assert jc.load(path).replicates == 2


def test_a_checkpoint_knows_the_exponent_of_its_target(tmp_path):
    def run(exponent):
        problem = oracles.problem(target=lambda x: x[0] ** exponent)
        return jc.sweep(oracles.KEY, problem, [20], 1e-3, 2, checkpoint=tmp_path / "study.npz")

    np.testing.assert_array_equal(run(0.7).errors, run(0.7).errors)
    with pytest.raises(ValueError, match="target"):
        run(0.3)
