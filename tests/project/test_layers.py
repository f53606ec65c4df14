"""Imports run the way that the architecture page and the maps of the folders say."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ARCHITECTURE = (ROOT / "docs/internals/architecture.md").read_text()
PACKAGE = ROOT / "src/unspool"


def folder_of(package):
    return PACKAGE.joinpath(*package.split(".")[1:])


def mapped_folders(package):
    return re.findall(r"^    (\w+)   ", (folder_of(package) / "__init__.py").read_text(), re.M)


MAPPED = ["unspool.frontend", "unspool.backends.cpu", "unspool.backends.gpu"]
ORDERS = {
    "unspool": re.findall(r"^\| `(\w+)` \|", ARCHITECTURE, re.MULTILINE),
    **{package: mapped_folders(package) for package in MAPPED},
}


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
