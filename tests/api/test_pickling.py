"""Compiled functions travel to other processes."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import unspool

SCRIPT = """
import multiprocessing
import sys
import unspool

class Squarer:
    def __call__(self, x):
        return x * x

@unspool.custom_gradient(lambda x, result, g: g)
def same(x):
    return x

HELPERS = [Squarer()]

@unspool.jit
def cube(x):
    return same(x) * HELPERS[0](x)

if __name__ == "__main__":
    {action}
"""


@unspool.grad(wrt="y")
def product(x, y):
    return x * y


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout


def test_workers_can_take_a_decorated_function_and_its_derivatives(tmp_path):
    action = """with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(cube, [2.0]), pool.map(unspool.grad(cube), [2.0, 3.0]))"""
    (tmp_path / "script.py").write_text(SCRIPT.format(action=action))
    assert run(tmp_path / "script.py").strip() == b"[8.0] [12.0, 27.0]"


def test_cloudpickle_takes_the_source_of_a_script_along(tmp_path):
    pytest.importorskip("cloudpickle")
    action = "import cloudpickle; sys.stdout.buffer.write(cloudpickle.dumps(unspool.grad(cube)))"
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(action=action))
    pickled = run(script)
    script.unlink()
    assert pickle.loads(pickled)(2.0) == 12.0


def test_a_copy_keeps_its_options():
    assert copy.deepcopy(unspool.grad(product, memory=1))(np.float32(2), np.float32(3)) == 1.0
    assert product(2.0, 3.0) == 2.0
