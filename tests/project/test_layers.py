"""Imports run the way that the architecture page says."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
PACKAGE = ROOT / "src/unspool"


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "unspool" and len(name) > 1)


def test_the_page_names_every_folder():
    assert sorted(LAYERS) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_imports_none_below_it(layer):
    below = set(LAYERS[LAYERS.index(layer) + 1 :])
    files = (PACKAGE / layer).rglob("*.py")
    assert [path for path in files if below.intersection(imported_folders(path))] == []
