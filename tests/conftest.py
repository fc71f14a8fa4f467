import contextlib
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import matplotlib
import pytest
lazy from cards import as_on_a_gpu

lazy from jaxcoef._core import hardware

# Most of the tests' time is compilation.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling,xla_cpu_disable_tiled_emitter",
)
# The workers fill the cores, so NumPy's own threads would only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Each worker would otherwise reserve three quarters of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_include_full_tracebacks_in_locations", False)
jax.config.update("jax_numpy_rank_promotion", "raise")
matplotlib.use("Agg")
# Tracing makes many objects, and few of them are garbage.
gc.set_threshold(200_000, 50, 100)


def pytest_addoption(parser):
    parser.addoption("--as-gpu", action="store_true", help="take a GPU's code paths on the CPU")


def pytest_configure(config):
    """Modules, workers and their subprocesses compile many of the same programs, so they share a
    cache. Later runs use it too, until `pytest --cache-clear`."""
    if not hasattr(config, "workerinput"):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.cache.mkdir("programs"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        # They share Python's own bytecode too, where the installation has none.
        os.environ["PYTHONPYCACHEPREFIX"] = str(config.cache.mkdir("bytecode"))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    else:
        _put_the_compiler_first()


def _put_the_compiler_first():
    """XLA sets up one more compiler for each kernel that has to wait for its threads. On busy cores
    that takes a tenth of the time. On Linux, a thread has the priority of the one that started it.
    """
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=[19]) as pool:
        pool.submit(jax.devices).result()
    # No cache holds this program, so it starts the compiler's threads.
    jax.jit(lambda x: x + os.getpid())(0)
    os.nice(19)


@pytest.fixture(scope="module", autouse=True)
def _free_programs():
    """Each compiled program holds memory maps, of which Linux allows a process only so many."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session", autouse=True)
def _hardware(pytestconfig):
    with as_on_a_gpu() if pytestconfig.getoption("as_gpu") else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _optimize_where_it_pays(request):
    is_marked = bool(request.node.get_closest_marker("optimized"))
    jax.config.update("jax_disable_most_optimizations", not is_marked)


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def cpu():
    """For what holds on a CPU alone, such as the refusal of work that a GPU would accept."""
    with jax.default_device(jax.devices("cpu")[0]), hardware.planned_for(None):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one with each XLA compilation."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
