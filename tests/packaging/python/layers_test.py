"""The package's files lie in layers: their imports point one way, and stand at their tops."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import libkvpress as kv
import pytest

PACKAGE = Path(kv.__file__).parent


def sources(package):
    """Of each Python file and stub: its module, the package that it lies in, and its syntax tree."""
    for file in sorted([*package.rglob("*.py"), *package.rglob("*.pyi")]):
        parts = file.relative_to(package.parent).with_suffix("").parts
        yield ".".join(parts).removesuffix(".__init__"), ".".join(parts[:-1]), ast.parse(file.read_text())


def imports_within(package):
    """By each module, those that it imports anywhere in its text."""
    graph = {module: set() for module, _, _ in sources(package)}
    for module, parent, tree in sources(package):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), parent)
                graph[module] |= {own if (own := f"{origin}.{alias.name}") in graph else origin for alias in node.names}
    return {module: imported & graph.keys() for module, imported in graph.items()}


def circle_in(package):
    try:
        graphlib.TopologicalSorter(imports_within(package)).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_files_import_each_other_in_a_circle():
    assert "libkvpress._core" in imports_within(PACKAGE)["libkvpress._transformers.survey"]
    assert " imports ".join(circle_in(PACKAGE)) == ""


def test_no_function_or_class_imports():
    hidden = {
        f"{module}:{node.lineno}"
        for module, _, tree in sources(PACKAGE)
        for owner in ast.walk(tree)
        if isinstance(owner, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        for node in ast.walk(owner)
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert hidden == set()


@pytest.mark.parametrize(
    "closing",
    [
        "from ..upper import name",
        "from .. import upper",
        "from .. import name",
        "import sample.upper",
        "from sample import upper",
        "def late():\n    from ..upper import name",
        "if TYPE_CHECKING:\n    from ..upper import name",
    ],
)
def test_a_circle_is_found_however_it_is_closed(closing, tmp_path):
    package = tmp_path / "sample"
    (package / "inner").mkdir(parents=True)
    (package / "__init__.py").write_text("from .upper import name")
    (package / "upper.py").write_text("from .inner import lower")
    (package / "inner/lower.py").write_text("import os")
    assert circle_in(package) == []
    (package / "inner/lower.py").write_text(closing)
    assert {"sample.upper", "sample.inner.lower"} <= set(circle_in(package))
