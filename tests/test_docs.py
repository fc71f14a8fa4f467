import json
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest
import reference
from tutorial import code_blocks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HEAVY = "README", "tutorial", "solvers", "4-derivatives"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(plt, "show", lambda: plt.gcf().canvas.draw())

    def run(path, blocks):
        code = "\n".join(blocks)
        # A page starts as a new process would, in float32.
        with jax.enable_x64("jax_enable_x64" in code):
            exec(compile(code, str(path), "exec"), {})

    yield run
    plt.close("all")


def example(page):
    is_heavy = page.stem in HEAVY
    return pytest.param(page, id=page.name, marks=[pytest.mark.optimized] * is_heavy)


@pytest.mark.parametrize("page", [example(page) for page in PAGES if code_blocks(page)])
def test_examples_run(page, run):
    run(page, code_blocks(page))


@pytest.mark.parametrize("path", [example(path) for path in sorted(ROOT.glob("notebooks/*.ipynb"))])
def test_notebooks_run_at_reduced_size(path, run):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    run(path, ["".join(cell["metadata"].get("reduced", cell["source"])) for cell in cells])
    assert plt.get_fignums()


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "run scripts/reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings]
