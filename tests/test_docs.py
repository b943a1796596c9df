"""The code in the README, the docs, the docstrings and the notebooks runs, and links resolve.

A page's `python` blocks run in order, in one namespace and an empty folder. A block directly
below the line `<!-- not run -->` is only compiled.
"""

import doctest
import inspect
import json
import pkgutil
import re
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

import dtensor as dt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))
BLOCK = re.compile(r"^(<!-- not run -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
OPTIONAL = {"h5py", "matplotlib", "netCDF4", "numba", "pandas", "pyttb", "sparse", "tensorly"}
OPTIONAL |= {"constriction", "dask_jobqueue", "xarray"}
NEEDS = {
    "first-fit": ["bokeh"],
    "amino-acids": ["pygenten"],
    "climate": ["constriction", "hdf5plugin", "iris-sample-data", "netCDF4"],
    "el-nino": ["netCDF4"],
    "topics": ["sparse"],
    "stream": ["iris-sample-data", "netCDF4"],
}
SMALL = "shape, chunks = (60, 50, 40), 30"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page):
    text, namespace = page.read_text("utf-8"), {"__name__": "page"}
    for block in BLOCK.finditer(text):
        blank = "\n" * text.count("\n", 0, block.start(2))  # so that tracebacks name the line
        code = compile(blank + block[2], page, "exec")
        try:
            if not block[1]:
                exec(code, namespace)
        except ImportError as error:
            missing = error.name or getattr(error.__cause__, "name", None) or ""
            if missing.partition(".")[0] not in OPTIONAL:
                raise
            pytest.skip(f"needs {missing}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_examples_in_docstrings_hold():
    names = [module.name for module in pkgutil.walk_packages(dt.__path__, "dtensor.")]
    if not all(map(find_spec, ("pandas", "sparse", "xarray"))):
        pytest.skip("Some examples need the files and sparse extras.")
    paths = {name: ROOT / f"{name.replace('.', '/')}.py" for name in names}
    results = [
        doctest.testmod(import_module(name))
        for name, path in paths.items()
        if path.exists() and ">>>" in path.read_text("utf-8")
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def public_names():
    for name in dir(dt):
        yield f"dt.{name}"
        value = getattr(dt, name)
        if inspect.ismodule(value):
            own = [n for n, f in vars(value).items() if inspect.getmodule(f) is value]
            yield from (f"dt.{name}.{n}" for n in getattr(value, "__all__", own) if n[0] != "_")
        elif name in ("TuckerModel", "CPModel", "OnlineTucker", "RankSelection", "Report"):
            fields = {*dir(value), *getattr(value, "__dataclass_fields__", ())}
            yield from (f".{member}" for member in fields if member[0] != "_")


def test_the_reference_covers_every_public_name():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    assert [name for name in public_names() if not re.search(rf"{re.escape(name)}\b", text)] == []
    assert {*re.findall(r"`dt\.(\w+)", text)} <= {*dir(dt), "__version__"}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_notebook_has_no_outputs_and_runs(path, request):
    assert not any(cell.get("outputs") for cell in json.loads(path.read_text("utf-8"))["cells"])
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    for needed in ["ipykernel", "matplotlib", "xarray", *NEEDS[path.stem]]:
        if not any(metadata.distributions(name=needed)):
            pytest.skip(f"needs {needed}")
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += f"\n{SMALL}"
        if "data" in cell.metadata.get("tags", ()):
            folder = request.getfixturevalue("data") / "climate"
            cell.source += f"\npath = {str(folder)!r} + '/' + path"
    nbclient.NotebookClient(notebook, timeout=300).execute()
