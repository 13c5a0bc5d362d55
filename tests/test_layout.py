"""Limits that keep the source easy to find one's way in."""

import collections

import grimp

from tests.helpers import ROOT


def test_no_folder_but_the_lowerings_has_more_than_25_files():
    counts = collections.Counter(path.parent for path in (ROOT / "src").rglob("*.py"))
    assert [folder for folder, count in counts.items() if count > 25 and folder.name != "lowering"] == []


def test_no_import_cycle_has_more_than_4_files():
    """Imports inside functions, and those for type checkers, count too."""
    graph = grimp.build_graph("drypoint", cache_dir=None)
    graph.remove_module("drypoint")  # it names everything, and imports it only at first use
    reached = {module: graph.find_upstream_modules(module) for module in graph.modules}
    cycles = {
        frozenset(other for other in reached[module] if module in reached[other]) | {module} for module in reached
    }
    assert [sorted(cycle) for cycle in cycles if len(cycle) > 4] == []
