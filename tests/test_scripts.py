import subprocess
import sys

import differential
import differential_grid
import differential_problems
import gpu
import h100
import pytest
from benchmarks import gpu as sections

OPTIONAL = "flatbuffers flax hatchling numpyro pandas sklearn statsmodels tinygp torch xarray"


def test_random_fits_are_right_or_flagged():
    tally, _ = differential.run(12, seed=1)
    assert set(tally) == {"right", "flagged"}


@pytest.mark.parametrize("name", sections.SECTIONS)
def test_a_section_of_the_gpu_script_at_toy_size(name):
    """Each raises if its result is not NumPy's."""
    assert name in gpu.SECTIONS
    assert "error" in next(iter(list(sections.SECTIONS[name](toy=True)))).note


def test_a_section_that_hangs_or_fails_costs_only_itself():
    code = {"hangs": "import time; time.sleep(99)", "fails": "1 / 0", "works": "import gpu"}
    limits = {"hangs": 1, "fails": 60, "works": 60}
    ended = gpu.run({name: (limits[name], ["-c", text]) for name, text in code.items()})
    assert ended == {"hangs": "ran out of time", "fails": "failed", "works": "ok"}
    assert sum(seconds for seconds, _ in gpu.sections(gpu.SECTIONS, toy=False).values()) < 540


def test_the_gpu_commands_need_no_optional_package():
    files = [word for word in gpu.tests()["tests"][1] if word.endswith(".py")]
    code = (
        "import sys, pytest\n"
        "class Missing:\n"
        "    def find_spec(name, *_):\n"
        f"        if name in {OPTIONAL.split()}: raise ModuleNotFoundError(name=name)\n"
        "sys.meta_path.insert(0, Missing)\n"
        f"code = pytest.main(['--collect-only', '-q', '-n0', *{files}])\n"
        "sys.path.append('scripts'); import benchmarks.gpu; sys.exit(code)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=gpu.ROOT, check=True)


def test_the_h100_script_knows_each_fault():
    product = "%a = f32[8,8]{1,0} dot(%b, %c), lhs_contracting_dims={1}"
    assert not h100.faults(product + ", operand_precision={highest,highest}", 1, 2)
    assert not h100.faults(product.replace("f32", "f64"), 1, 2)
    callback = '%d = f32[] custom-call(), custom_call_target="xla_ffi_python_gpu_callback"'
    found = h100.faults(f"{product}\n{callback}", 3, 2)
    assert found == ["more memory than admitted", "a host callback", "a TF32 product"]


def test_random_problems_are_right_or_flagged():
    tally, _ = differential_problems.run(12, seed=1, part=1, parts=4)
    assert set(tally) <= {"right", "flagged"}
    assert tally["right"] >= 8


@pytest.mark.optimized
def test_the_grid_knows_its_error_on_random_problems():
    ratios = differential_grid.run(12, seed=0, part=0, parts=12)
    assert set(ratios) == {"sweep", "fit"}
    assert all(0.05 < max(found) <= 2 for found in ratios.values())
