import re
from pathlib import Path


def test_the_code_on_the_drafter_page_runs(capsys):
    page = (Path(__file__).parents[1] / "docs" / "drafters.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec("\n".join(blocks), {"__name__": __name__})
    assert "* [" in capsys.readouterr().out
    assert max(block.count("\n") for block in blocks) < 30
