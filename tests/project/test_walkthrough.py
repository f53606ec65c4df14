"""The listings of the walkthrough are the compiler's. Run this file to write them anew."""

import re
import runpy
import tempfile
from pathlib import Path

import numpy as np

import unspool
from unspool import passes
from unspool.backends.cpu.compiler import lower
from unspool.backends.cpu.target import host_target
from unspool.dispatch.stages import Variant
from unspool.ir.printer import show

PAGE = Path(__file__).parents[2] / "docs/internals/walkthrough.md"
LISTING = re.compile(r"^(```(?:text|llvm)\n)(.*?)^```", re.MULTILINE | re.DOTALL)


def reverse_trip(llvm):
    """The basic block that pops, with names that do not depend on the rest of the function."""
    (block,) = (block for block in re.split(r"^\w+:\n", llvm, flags=re.M) if "i64 -8" in block)
    numbers = {}
    return re.sub(
        r"%([vb])\d+", lambda m: f"%{m[1]}{numbers.setdefault(m[0], len(numbers))}", block
    ).rstrip("\n")


def listings(folder):
    script = Path(folder, "page.py")
    script.write_text(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    gradient = unspool.grad(runpy.run_path(str(script))["product"], device="cpu")
    specialization, _ = gradient._dispatcher.find((np.ones(9),), {})
    finished = specialization.program.stage.finished(Variant())
    stages = specialization.plan.function, passes.optimize(specialization.trace.function), finished
    llvm = lower(finished, host_target()).text()
    return [f"{text}\n" for text in (*map(show, stages), reverse_trip(llvm))]


def test_the_listings_are_what_the_compiler_prints(tmp_path):
    assert [text for _, text in LISTING.findall(PAGE.read_text())] == listings(tmp_path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        remaining = iter(listings(folder))
    PAGE.write_text(LISTING.sub(lambda found: f"{found[1]}{next(remaining)}```", PAGE.read_text()))
