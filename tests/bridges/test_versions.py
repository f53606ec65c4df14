"""A framework that is too old is refused, with the version needed."""

import importlib
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import pytest
from support.diagnostics import Refusal

from unspool.bridges import versions

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def framework(name, version):
    module = ModuleType(name)
    module.__version__ = version
    return module


@pytest.mark.parametrize(
    ("name", "version"), [("torch", "2.7.1+cu126"), ("torch", "1.13.0"), ("jax", "0.9.2")]
)
def test_an_old_framework_is_refused_before_anything_of_it_is_used(name, version, monkeypatch):
    monkeypatch.setitem(sys.modules, name, framework(name, version))
    monkeypatch.delitem(sys.modules, f"unspool.{name}", raising=False)
    (requirement,) = (r for r in PROJECT["optional-dependencies"][name] if r.startswith(name))
    oldest = requirement.partition(">=")[2]
    with Refusal(ImportError, name, oldest, version, hint=f'"{requirement}"'):
        importlib.import_module(f"unspool.{name}")


@pytest.mark.parametrize(
    ("name", "version"), [("torch", "2.8.0a0+git1"), ("torch", "2.10.0"), ("jax", "1.0.0.dev3")]
)
def test_a_later_one_is_accepted(name, version):
    assert versions.require(framework(name, version)) is None
