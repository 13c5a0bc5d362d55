import doctest
import re
import sys

import pytest

from drypoint.pytrace import refusals
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_listings_of_the_walkthrough_are_what_runs(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(blocks("docs/walkthrough.md", "python")[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    try:
        results = doctest.testfile(str(ROOT / "docs/walkthrough.md"), module_relative=False, optionflags=flags)
    finally:
        sys.modules.pop("model", None)
    assert results.attempted and not results.failed


def test_the_readmes_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks("README.md", "python")), {})
    printed = capsys.readouterr().out
    assert "2 native calls, 0 graph breaks" in printed and printed.endswith("(5, 10)\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_each_page(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert page.name == "README.md" or f"(docs/{page.name})" in (ROOT / "README.md").read_text()


def test_the_manual_lists_each_category_of_graph_break():
    manual = (ROOT / "docs/compile.md").read_text()
    assert [category for category in refusals.FIXES if f"`{category}`" not in manual] == []
