import re

import pytest

from drypoint import passes
from drypoint.codegen.targets import TARGETS
from drypoint.ir.graph import OPS, Graph
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = [
    f"/{path.relative_to(ROOT)}"
    for folder in ("src", "tests", "tools", "benchmarks", "examples")
    for path in (ROOT / folder).rglob("*.py")
]


def test_each_op_is_described():
    page = (ROOT / "docs/ir.md").read_text()
    assert [name for name in OPS if f"`{name}`" not in page] == []


def test_the_passes_are_listed_in_their_order():
    section = (ROOT / "docs/backend.md").read_text().partition("## Passes")[2].partition("\n#")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == [*passes.pipeline(Graph("g"), TARGETS["avx2"])]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`([\w/]+\.py)`", page.read_text())
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in SOURCES)] == []
