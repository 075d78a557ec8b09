"""The import graph is acyclic and follows `PACKAGE_ORDER`."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import fasttab

PACKAGE = Path(fasttab.__file__).parent
# Each package imports only from itself and from those before it.
PACKAGE_ORDER = (
    "utils compat backends columns targets preprocessing data layers models archs training inference ensemble "
    "serialization learner workflows all __init__ __main__"
).split()


def list_imports():
    """For each module, as a tuple of its path, the fasttab modules that it imports, by relative or absolute name."""
    modules = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}
    modules.pop(("_modidx",), None)
    graph = {}
    for module, path in modules.items():
        names = []
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names += [alias.name.split(".") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parent = ["fasttab", *module][: -node.level] if node.level else []
                parent += node.module.split(".") if node.module else []
                names += [parent, *([*parent, alias.name] for alias in node.names)]
        graph[module] = {tuple(name[1:]) for name in names if name[0] == "fasttab"} & modules.keys()
    return graph


def test_imports_are_acyclic_and_follow_package_order():
    graph = list_imports()
    assert [(a, b) for a in graph for b in graph[a] if PACKAGE_ORDER.index(b[0]) > PACKAGE_ORDER.index(a[0])] == []
    assert set(TopologicalSorter(graph).static_order()) == set(graph)  # A cycle raises an error


def test_architectures_never_import_each_other():
    graph, shared = list_imports(), {("archs", "registry"), ("archs", "blueprint")}
    pairs = {(a, b) for a in graph for b in graph[a] if b[0] == "archs" and b not in shared}
    assert {a for a, _ in pairs} == {("archs", "registry")}


def test_only_entry_points_are_at_the_top_level():
    assert {module[0] for module in list_imports() if len(module) == 1} == {"__init__", "__main__", "all", "learner"}
