"""Pickles of every past format load, and new ones name nothing that could move."""

import pickle
import subprocess
import sys
from io import BytesIO

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import pickled
from support.diagnostics import Diagnostic, Refusal

import unspool

X = np.array([1.0, 2.0])
FORMATS = sorted(folder.name for folder in pickled.FOLDER.iterdir())


def load(format, group):
    return pickle.loads((pickled.FOLDER / format / f"{group}.pickle").read_bytes())


@pytest.mark.parametrize("format", [*FORMATS, "today"])
def test_each_kind_of_compiled_function_comes_back_whole(format):
    fresh = format == "today"
    f = pickle.loads(pickle.dumps(pickled.compiled())) if fresh else load(format, "compiled")
    assert f["jit"](X, 2.0) == 18.0
    assert_allclose(np.hstack(f["grad"](X, 2.0)), [9, 6, 24])
    recipe = f["grad"]._dispatcher.recipe
    assert (recipe.device, recipe.memory) == ("interpreter", 4096)
    assert f["value_and_grad"](X, 2.0)[0] == (18.0, 7)
    assert_allclose(f["vjp"](X, 2.0)[1](0.5), [3, 12])
    assert f["jvp"](X, 2.0, tangents=2.0) == (18.0, 18.0)
    assert_allclose(f["hvp"](X, 2.0, tangents=X), [12, 48])
    assert_allclose(f["stacked"](X, 2.0), [[12, 0], [0, 24]])
    assert f["decorated"](X, 2.0) == 9.0
    assert_allclose(f["method"](X), [6, 24])
    assert_allclose(f["rule"](X, 2.0), X)
    with pytest.raises(unspool.CheckError):
        f["check_races"](np.zeros(2), np.zeros(2, int))
    assert (f["report"].elements, f["report"].kinks) == (2, [])
    Diagnostic(f["report"]).assert_shows(2)
    assert (type(f["error"]), str(f["error"])) == (unspool.CompileError, "no\nhint: yes")
    assert [each for each in f["public"] if each is not getattr(unspool, each.__name__)] == []


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the files hold bytecode")
@pytest.mark.parametrize("format", FORMATS)
def test_functions_that_went_by_value_come_back_whole(format):
    pytest.importorskip("cloudpickle")
    f = load(format, "by_value")
    assert_allclose(f["grad"](X), [5, 5])
    assert f["check_grad"](X, 2.0).elements == 2


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_bridged_functions_come_back_whole(format, framework):
    module = pytest.importorskip(framework)
    x = (module.numpy if framework == "jax" else module).asarray([1.0, 2.0])
    f = load(format, framework)
    assert float(f(x, 2.0)) == 18.0
    assert f._compiled._dispatcher.recipe.memory == 4096


def test_an_old_module_is_found_before_unspool_is_imported():
    code = "import pickle; pickle.loads(b'cunspool.runtime.recipes\\nRecipe\\n.')"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_new_pickles_name_no_private_module():
    cloudpickle = pytest.importorskip("cloudpickle")
    named = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    Listing(BytesIO(cloudpickle.dumps([pickled.compiled(), pickled.by_value()]))).load()
    assert {module for module in named if module.startswith("unspool")} == {"unspool"}


def test_a_function_that_names_its_compiled_self_keeps_its_defaults():
    cloudpickle = pytest.importorskip("cloudpickle")

    @unspool.jit(device="interpreter")
    def scaled(x, gain=3.0):
        return scaled(x, 1.0) if gain is None else gain * x

    assert pickle.loads(cloudpickle.dumps(scaled))(2.0) == 6.0


def test_a_version_from_the_future_is_refused():
    loader, (version, *rest) = unspool.jit(pickled.cubes).__reduce__()
    with Refusal(pickle.UnpicklingError, version + 1, version, hint="unspool"):
        loader(version + 1, *rest)
