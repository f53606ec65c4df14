"""Imports run the way that the architecture page and the front end's map say."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ARCHITECTURE = (ROOT / "docs/internals/architecture.md").read_text()
PACKAGE = ROOT / "src/unspool"
MAP_OF_THE_FRONT_END = (PACKAGE / "frontend/__init__.py").read_text()
ORDERS = {
    "unspool": re.findall(r"^\| `(\w+)` \|", ARCHITECTURE, re.MULTILINE),
    "unspool.frontend": re.findall(r"^    (\w+)   ", MAP_OF_THE_FRONT_END, re.MULTILINE),
}


def folder_of(package):
    return PACKAGE.joinpath(*package.split(".")[1:])


def imported_folders(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if name.startswith(f"{package}."):
                    yield name.removeprefix(f"{package}.").split(".")[0]


@pytest.mark.parametrize("package", ORDERS)
def test_the_map_names_every_folder(package):
    folders = [path.parent.name for path in folder_of(package).glob("*/__init__.py")]
    assert sorted(ORDERS[package]) == sorted(folders)


@pytest.mark.parametrize(
    ("package", "layer"), [(package, layer) for package in ORDERS for layer in ORDERS[package]]
)
def test_a_folder_imports_none_below_it(package, layer):
    layers = ORDERS[package]
    below = set(layers[layers.index(layer) + 1 :])
    files = (folder_of(package) / layer).rglob("*.py")
    assert [path for path in files if below.intersection(imported_folders(path, package))] == []
