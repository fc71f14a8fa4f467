import os
import subprocess
import sys
from pathlib import Path

import oracles

import jaxcoef as jc

ROOT = Path(__file__).parents[1]


def test_a_wheel_works_outside_the_checkout(tmp_path):
    site = tmp_path / "site"

    def run(*command, cwd=tmp_path):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=cwd, env=environment, text=True)

    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", site, wheel)

    source, installed = (
        {file.relative_to(root) for file in root.glob("jaxcoef/**/*.py")} for root in (ROOT, site)
    )
    assert installed == source
    assert (site / "jaxcoef/py.typed").exists()
    assert run(sys.executable, "-c", "import jaxcoef; print(jaxcoef.__file__)").startswith(
        str(site)
    )

    flags = "--problem", f"{oracles.__file__}:problem", "--sizes", "10:40", "--replicates", "3"
    run(site / "bin/jaxcoef", "rates", *flags)
    assert repr(jc.load(tmp_path / "rates.npz")) in run(
        sys.executable, "-m", "jaxcoef", "show", "rates.npz"
    )
