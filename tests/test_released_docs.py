"""Programs that follow the released docs keep working."""

import re
from pathlib import Path

import pytest

TEXT = (Path(__file__).parent / "fixtures" / "docs-0.1.md").read_text("utf-8")
PAGES = dict(page.split("\n", 1) for page in TEXT.split("\n## ")[1:])
NEEDS = {
    "analysis": ["matplotlib"],
    "gaps-and-sparsity": ["pandas", "sparse", "xarray"],
    "migrating": ["pyttb", "tensorly"],
}


@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_released_page_runs(page, tmp_path, monkeypatch):
    for library in NEEDS.get(page, ()):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    blocks = re.findall(r"^```python\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "page"})
