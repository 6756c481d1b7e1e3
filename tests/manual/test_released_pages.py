"""Runs the Python blocks of the release's manual, which are never edited."""

import shutil

import pytest

from tests.manual.test_pages import PAGES, ROOT, blocks, checkpoint, given  # noqa: F401

CURRENT = [blocks(page) for page in PAGES]
RELEASED = sorted(ROOT.glob("tests/released/manual/*.md"))


def case(page):
    skip = pytest.mark.skipif(blocks(page) in CURRENT, reason="Today's page runs the same code.")
    return pytest.param(page, id=page.name, marks=skip)


@pytest.mark.parametrize("page", [case(page) for page in RELEASED])
def test_the_released_code_runs(page, given, checkpoint):  # noqa: F811
    shutil.copytree(checkpoint, "runs/base")  # Its cllm.md starts from the reader's fine-tune.
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"the released {page.name}, block {number}", "exec"), given)
