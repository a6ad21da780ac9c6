"""Runs every Python block of the README and the manual, page by page."""

import re
from pathlib import Path

import jax
import pytest
import reference

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def run(page, selected):
    namespace = {"__name__": page.stem}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for i, block in enumerate(selected):
            exec(compile(block, f"{page.name}, block {i + 1}", "exec"), namespace)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    run(page, [block for block in blocks(page) if "import torch" not in block])


@pytest.mark.frameworks
def test_pages_that_need_pytorch():
    pytest.importorskip("torch")
    for page in PAGES:
        if any("import torch" in block for block in blocks(page)):
            run(page, blocks(page))


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.render(), "run python tests/reference.py"
