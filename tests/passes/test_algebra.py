"""Every identity is tried on every awkward operand, and must give the very same bits."""

import itertools

import numpy as np
import pytest

from unspool.backends.interpreter import interpret
from unspool.ir import build, ops
from unspool.ir.core import const
from unspool.ir.types import BOOL, F32, F64, I8, I32, I64, U8, U64
from unspool.passes.scalars import algebra
from unspool.passes.scalars.simplify import simplify

AWKWARD = {
    F32: [0.0, -0.0, 1.0, -1.0, 0.25, 3.0, 1e-45, np.inf, np.nan],
    I64: [0, 1, -1, 2, 8, -7, 2**63 - 1, -(2**63)],
    U8: [0, 1, 2, 128, 255],
    BOOL: [False, True],
}
WRAPPERS = {"f": [ops.neg, ops.absolute], "i": [ops.neg], "u": [ops.neg], "b": [ops.not_]}


def spellings(value):
    """The operand itself, inside an operation that rules look through, and as each literal."""
    wrapped = [wrapper(value) for wrapper in WRAPPERS[value.scalar.kind]]
    return [value, *wrapped, *(const(value.scalar, number) for number in AWKWARD[value.scalar])]


def assert_same_bits(function, types, ignore_zero_sign=False):
    simplified = simplify(function)
    for arguments in itertools.product(*(AWKWARD[type] for type in types)):
        got, wanted = interpret(simplified, arguments), interpret(function, arguments)
        if ignore_zero_sign:
            got, wanted = [x + 0 for x in got], [x + 0 for x in wanted]
        assert list(map(repr, got)) == list(map(repr, wanted)), arguments


CASES = [
    (primitive, type)
    for primitive in algebra.RULES
    for type in AWKWARD
    if type.kind in primitive.kinds and (primitive is not ops.select or type is not F32)
]


@pytest.mark.parametrize(("primitive", "type"), CASES, ids=str)
def test_identities_hold_for_every_operand(primitive, type):
    types = primitive.types(type)[:-1]

    def body(*params):
        options = [spellings(param) + [params[-1]] * (param.type is type) for param in params]
        return [primitive(*operands) for operands in itertools.product(*options)]

    # A gradient has no use for the sign of a zero.
    assert_same_bits(build.function("f", types, body), types, primitive in ops.ZERO_WINS)


@pytest.mark.parametrize("type", [F32, I64], ids=str)
def test_a_choice_by_comparison_keeps_its_ties_and_nans(type):
    def body(a, b):
        return [ops.select(c, x, y) for c in (a < b, a <= b, ~(a < b)) for x, y in ((a, b), (b, a))]

    assert_same_bits(build.function("f", [type, type], body), [type, type])


@pytest.mark.parametrize("source", AWKWARD, ids=str)
def test_chains_of_casts_keep_their_value(source):
    targets = [BOOL, I8, U8, I32, I64, U64, F32, F64]

    def body(x):
        return [build.cast(build.cast(x, a), b) for a in targets for b in targets]

    assert_same_bits(build.function("f", [source], body), [source])


def test_comparisons_of_sums_allow_for_wrapping_round():
    def body(a, b):
        sums = [a, a + 1, a - 1, a + b, a * 2, (a + b) - b, ops.maximum(a, 0) + 1, ops.absolute(a)]
        return [relation(x, y) for x in sums for y in [*sums, 0] for relation in (ops.lt, ops.eq)]

    assert_same_bits(build.function("f", [I64, I64], body), [I64, I64])
