"""Which variables of a loop are reductions."""

import pytest

from unspool.analysis.reductions import combiner
from unspool.ir import build, ops
from unspool.ir.types import I64


def in_a_loop(limit, start, update):
    return build.for_(limit, [start], lambda j, inner: [update(inner, j)])[0]


def in_a_kernel(extent, start, kind):
    return build.parallel([extent], lambda i: [i], [(kind, start)])[0]


UPDATES = {
    "sum": (lambda s, k: k + s - 3, ops.add),
    "unchanged": (lambda s, k: s, ops.add),
    "maximum": (lambda s, k: ops.maximum(k, s), ops.maximum),
    "in a branch": (lambda s, k: build.if_(k > 2, lambda: [s + k], lambda: [s])[0], ops.add),
    "nested sum": (lambda s, k: in_a_loop(k, s, ops.add), ops.add),
    "nested minimum": (lambda s, k: in_a_loop(k, s, ops.minimum), ops.minimum),
    "through a kernel": (lambda s, k: in_a_kernel(k, s, ops.maximum), ops.maximum),
    "negated": (lambda s, k: k - s, None),
    "doubled": (lambda s, k: s + s, None),
    "mixed": (lambda s, k: ops.maximum(s + k, 0), None),
    "mixed across loops": (lambda s, k: in_a_loop(k, s + 1, ops.minimum), None),
    "reset": (lambda s, k: build.if_(k > 2, lambda: [s + k], lambda: [k])[0], None),
    "compared": (lambda s, k: ops.select(s > 9, s, s + k), None),
    "an inner term": (lambda s, k: in_a_loop(k, s, lambda inner, _: inner + s), None),
    "an inner limit": (lambda s, k: s + in_a_loop(s, k, ops.add), None),
    "an extent": (lambda s, k: s + in_a_kernel(s, k, ops.add), None),
}


@pytest.mark.parametrize(("update", "expected"), UPDATES.values(), ids=UPDATES)
def test_a_reduction_only_combines_terms(update, expected):
    function = build.function("loop", [I64], lambda n: [in_a_loop(n, n, update)])
    (loop,) = function.body.ops
    assert combiner(loop, loop.carries[0]) is expected
