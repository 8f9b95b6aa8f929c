"""Every snippet of the README and the manual, and every notebook, runs."""

import inspect
import re

import nbformat
import pytest
from nbclient import NotebookClient

import optx
from optx._base import state_classes
from tests.helpers import mostly_full, snippets
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_OUTPUT = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)


def as_pattern(shown):
    """A page may wrap a line, cut it short or make up a file name. Fractions vary by machine."""
    fraction = r"-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+)"
    pieces = re.split(rf"({fraction}|\.\.\.|\w+\.py\b)", " ".join(shown.split()))
    loose = lambda piece: r"[-+\d.e]+" if re.fullmatch(fraction, piece) else ".*"
    return "".join(loose(x) if i % 2 else re.escape(x) for i, x in enumerate(pieces))


@pytest.mark.lenient
@pytest.mark.unsampled
@pytest.mark.parametrize(
    "page", mostly_full(filter(snippets, PAGES), PAGES[:1]), ids=lambda page: page.name
)
def test_a_pages_snippets_run_in_order_and_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # A page may declare a state class, which must not take the place of a test's class.
    monkeypatch.setattr(state_classes, "BY_NAME", dict(state_classes.BY_NAME))
    names = {"__name__": "__main__"}
    for i, (snippet, shown) in enumerate(WITH_OUTPUT.findall(page.read_text("utf-8"))):
        exec(compile(snippet, f"{page.name}, snippet {i + 1}", "exec"), names)
        printed = capsys.readouterr().out
        assert not shown or re.fullmatch(as_pattern(shown), " ".join(printed.split())), printed


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(), re.M))
    public = {f"{m.__name__}.{name}" for m in (optx, optx.amp) for name in m.__all__}
    assert listed == public - {"optx.amp"}


@pytest.mark.full
@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("notebooks/*.ipynb"))])
def test_a_notebook_runs_and_plots(name):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": ROOT}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def public_functions():
    members = [getattr(module, name) for module in (optx, optx.amp) for name in module.__all__]
    return [x for x in members if callable(x) and not inspect.isclass(x)]


@pytest.mark.parametrize("function", public_functions(), ids=lambda function: function.__name__)
def test_a_public_function_documents_each_argument_and_its_result(function):
    text = inspect.getdoc(function) + "\n"
    sections = dict(re.findall(r"^(\w+):\n((?:    .*\n|\n)+)", text, re.M))
    documented = re.findall(r"^    \*{0,2}(\w+):", sections.get("Args", ""), re.M)
    assert sorted(documented) == sorted(inspect.signature(function).parameters)
    assert sections.get("Returns", "").strip()
