"""Run the code of docs/tutorial.md, which redraws its figures."""

import contextlib
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


if __name__ == "__main__":
    with contextlib.chdir(DOCS):
        exec("\n".join(code_blocks(DOCS / "tutorial.md")), {})
