"""Every operator, ufunc and `math` function in the registry, against CPython and NumPy."""

import inspect
import itertools
import math
import operator
import warnings

import numpy as np
import pytest
import scipy.special
from support.diagnostics import Refusal
from support.oneliners import assert_same, compiled, interpreted

import unspool
from unspool.frontend.library.arithmetic import OPERATORS
from unspool.frontend.library.registry import FUNCTIONS
from unspool.frontend.library.ufuncs import RULES
from unspool.stdlib import scipy_special

FLOATS = [-np.inf, -7.5, -2.0, -0.6, -0.0, 0.0, 0.1, 1.0, 2.5, 3.0, np.inf, np.nan]
INTEGER_TYPES = [np.int8, np.int32, np.int64, np.uint8, np.uint32, np.uint64]
DIVIDING = {np.floor_divide, np.remainder, np.fmod}
MATH = [function for function, entry in FUNCTIONS.items() if entry.name.startswith("math.")]


def samples(dtype):
    if np.dtype(dtype).kind == "f":
        return np.array(FLOATS, dtype)
    if dtype is bool:
        return np.array([False, True])
    limits = np.iinfo(dtype)
    inside = [n for n in (-7, -1, 0, 1, 2, 6, 70) if n >= limits.min]
    return np.array([limits.min + 1, *inside, limits.max], dtype)


def applying(function):
    return interpreted(lambda *operands: function(*operands))


def type_combinations(ufunc):
    if ufunc.nin == 1:
        return [(t,) for t in (bool, np.int8, np.uint32, np.int64, np.float32, np.float64)]
    mixed = [(np.int8, np.uint8), (np.uint64, np.int64), (bool, np.int32), (np.float32, np.float64)]
    return [(t, t) for t in (bool, np.int8, np.uint32, np.float32)] + mixed + [(float, np.int32)]


@pytest.mark.parametrize("ufunc", RULES, ids=lambda ufunc: ufunc.__name__)
def test_each_ufunc_matches_numpy_on_each_type(ufunc):
    for types in type_combinations(ufunc):
        operands = [samples(dtype) for dtype in types]
        exact = all(x.dtype.kind != "f" for x in operands)
        if exact and ufunc in DIVIDING:
            operands[1] = operands[1][operands[1] != 0]
        if exact and ufunc is np.power:
            operands[1] = operands[1][(operands[1] >= 0) & (operands[1] < 100)]
        if (exact and ufunc is np.reciprocal) or (ufunc is np.ldexp and np.uint64 in types):
            continue
        operands = [grid.ravel() for grid in np.meshgrid(*operands)]
        try:
            with np.errstate(all="ignore"):
                wanted = ufunc(*operands)
                if exact and wanted.dtype.kind == "f":  # Integers give the working precision.
                    wanted = ufunc(operands[0].astype(np.float64), *operands[1:])
        except TypeError:
            with pytest.raises(unspool.CompileError):
                applying(ufunc)(*operands)
            continue
        if ufunc is np.float_power:
            wanted = wanted.astype(np.result_type(*operands) if not exact else float)
        assert_same(applying(ufunc)(*operands), wanted, f"{types}")


@pytest.mark.parametrize("python", OPERATORS, ids=lambda python: python.__name__)
def test_each_operator_matches_cpython_on_its_own_numbers(python):
    kernel = applying(python)
    for operands in itertools.product(
        [True, -7, 3, 0, 2.5, -0.75], repeat=OPERATORS[python].ufunc.nin
    ):
        try:
            with warnings.catch_warnings(action="ignore"):
                wanted = python(*operands)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            in_floats = python is operator.truediv or float in map(type, operands)
            if isinstance(error, ZeroDivisionError) and (in_floats or python is operator.pow):
                continue
            with pytest.raises(unspool.CompileError if type(error) is TypeError else type(error)):
                kernel(*operands)
            continue
        if python is operator.pow and type(wanted) is float and float not in map(type, operands):
            with Refusal(ValueError, operands[1], hint="`2.0 ** k`"):
                kernel(*operands)
        else:
            assert_same(
                kernel(*operands), math.nan if type(wanted) is complex else wanted, operands
            )


@pytest.mark.parametrize("function", MATH, ids=lambda function: function.__name__)
def test_each_math_function_matches_cpython(function):
    if function in (math.prod, math.fsum, math.dist):
        points = [(2, 3.5), (-1.0, 4)][: 2 if function is math.dist else 1]
        return assert_same(applying(function)(*points), function(*points))
    try:
        parameters = inspect.signature(function).parameters.values()
        arity = sum(p.kind is not p.KEYWORD_ONLY and p.default is p.empty for p in parameters)
    except ValueError:
        arity = 2
    arity = 2 if function in (math.gcd, math.lcm, math.hypot) else arity
    kernel, compared = applying(function), 0
    for operands in itertools.product([-2.5, 0.3, 1.5, 0, 7, -12, math.inf], repeat=arity):
        try:
            wanted = function(*operands)
        except (ArithmeticError, TypeError, ValueError):
            continue
        assert_same(kernel(*operands), wanted, operands)
        compared += 1
    assert compared > 1


# SciPy's beta subtracts great logarithms, and is right to only 1e-12 here: see test_special.py.
@pytest.mark.parametrize("name", [name for name in scipy_special.FORMULAS if "beta" not in name])
def test_each_special_function_matches_scipy(name):
    function = getattr(scipy.special, name)
    operands = np.meshgrid(*[[-800.5, -2.5, 0.0, 1e-9, 0.3, 0.9, 40.0, np.nan]] * function.nin)
    assert_same(applying(function)(*operands), function(*operands))


@pytest.mark.parametrize("name", [name for name in scipy_special.COMPOSED if "gamma" not in name])
@pytest.mark.parametrize("axis", [None, 1])
def test_each_normaliser_matches_scipy(name, axis):
    function = getattr(scipy.special, name)
    x = np.array([[800.0, 799.0, -np.inf], [0.1, -0.4, 0.1]])
    assert_same(interpreted(lambda x: function(x, axis))(x), function(x, axis))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 2.0, 0.5, -0.5, -1.5, 1.5, 17, 0.3])
def test_a_literal_power_has_the_value_and_the_slope_of_any_other(exponent):
    x = np.array([0.4, 1.7, 0.0, -1.3])[: 4 if exponent in range(20) else 2]
    power = compiled(f"np.sum(x ** {exponent})", "x")
    value, slope = unspool.value_and_grad(power, device="interpreter")(x)
    assert_same(value, power(x))
    assert_same(slope, exponent * x ** (exponent - 1) if exponent else 0 * abs(x))


def test_a_runtime_integer_power_has_two_derivatives_at_zero_and_below():
    def series(x, count):
        total = 0.0
        for k in range(count):
            total += np.sum(x**k)
        return total

    x = np.array([0.0, -2.0, 1.5])
    assert_same(unspool.grad(series, device="interpreter")(x, 4), 1 + 2 * x + 3 * x * x)
    assert_same(unspool.hvp(series, device="interpreter")(x, 4, tangents=np.ones(3)), 2 + 6 * x)


@pytest.mark.parametrize(
    ("expression", "arguments"),
    [
        ("a + b", (np.float32(1.5), 0.1)),
        ("a + b", (np.int8(100), 27)),
        ("a + b", (np.True_, True)),
        ("a * b", (np.uint8(3), 0.5)),
        ("a / b", (np.uint8(3), 1000)),
        ("a < b", (np.uint8(3), -1)),
        ("a > b", (np.uint64(2**63), -1)),
        ("a == b", (np.uint64(2**64 - 1), np.int64(-1))),
        ("a >> b", (-5, 70)),
        ("a % b", (-1e-20, 1.0)),
        ("a // b", (1.0, 0.1)),
        ("2 ** a + 2.0 ** b", (5, -3)),
        ("a * 2 ** -2 + (1 << 62) // b", (3, 2**60)),
        ("(a * 0x9E3779B97F4A7C15 & 2**63 - 1) % b", (12345, 1000)),
        ("(2**63 if a else b) // 4, min(2**63, b)", (True, 5)),
        ("((2**63 if a else b * 6364136223846793005) % 2**64) >> 8", (False, 2)),
        ("s = a * 0x9E3779B97F4A7C15 % 2**64; (s >> 40) - 2**24, 2 * (s % b) - 99", (7, 10)),
        ("s = a * 0x9E3779B97F4A7C15 % 2**64; -(s & 255), s % 3 + b, s // 2**60 * b", (7, -5)),
        ("s = a * 0x9E3779B97F4A7C15 % 2**64; -2 * (s >> 11), ~(s & 7), b % (s % 7 + 2)", (7, -5)),
        ("s = a * 0x9E3779B97F4A7C15 % 2**64; min(s % 9, b), (s >> 40 | 1) - 2**30", (7, -5)),
        ("math.hypot(a, b) ** 2", (math.inf, math.nan)),
        ("divmod(a, b)", (-7, 2)),
        ("round(a), round(b), round(b, 1), int(b)", (2.5, -3.57)),
        ("max(a, b), min(a, b), max(b, a)", (math.nan, 1.0)),
        ("int(max(a, b))", (np.uint8(3), 300)),
        ("abs(a) + pow(a, 2) + float(b) + bool(b)", (-3, np.int8(4))),
        ("np.int16(a) // 16, np.uint8(b), np.float32(a)", (np.uint8(200), np.int64(-3))),
        ("math.hypot(a, b, 2.0), math.log(a, 3)", (1e200, 1e200)),
        ("(a, b) == (1, 2), (a,) + (b,) * 2", (1, 2)),
    ],
)
def test_python_and_numpy_numbers_meet_as_in_numpy_2(expression, arguments):
    function = compiled(expression, "a, b")
    assert_same(interpreted(function)(*arguments), function(*arguments))


@pytest.mark.parametrize(
    ("expression", "arguments", "error"),
    [
        ("a // b", (np.int32(1), np.int32(0)), ZeroDivisionError),
        ("a + b", (np.uint8(1), 300), OverflowError),
        ("np.int8(a)", (128, 0), OverflowError),
        ("(2**63 if a else -1) < 0", (False, 0), OverflowError),
        ("(2**63 if a else b) < 0", (True, np.int64(1)), OverflowError),
        ("(a * 0x9E3779B97F4A7C15 % 2**64 >> 32) * b", (7, -1), OverflowError),
        ("min(2**63, a)", (-1, 0), OverflowError),
        ("int(a)", (math.nan, 0), ValueError),
        ("math.floor(a)", (math.inf, 0), OverflowError),
        ("math.factorial(a)", (21, 0), OverflowError),
        ("a + 10**20", (1, 0), unspool.CompileError),
        ("np.sin(a, where=b)", (1.0, True), unspool.CompileError),
    ],
)
def test_a_number_that_cannot_be_right_is_an_error_with_its_line(expression, arguments, error):
    with pytest.raises(error) as caught:
        interpreted(compiled(expression, "a, b"))(*arguments)
    assert expression in str(caught.value)


@pytest.mark.parametrize("dtype", INTEGER_TYPES)
def test_an_integer_never_widens_a_float(dtype):
    function = interpreted(compiled("x * k, k / 2, np.sqrt(k), np.ones(2), np.mean(k)", "x, k"))
    results = function(np.ones(2, np.float32), np.ones(2, dtype))
    assert {result.dtype for result in results} == {np.dtype(np.float32)}


def parts_of_a_hash(seed, n):
    state = seed * 0x9E3779B97F4A7C15 % 2**64
    last, total, low, best, found, walk = 0, state >> 40, state & 0xFFFFFFFF, -1, -1, 0
    for _ in range(n):
        walk += last - 2**24
        state = (state * 6364136223846793005 + 1) % 2**64
        last = state >> 40 if state & 256 else state >> 44
        total += last
        best = max(best, state % 100)
        found = state >> 11
        low = (low * 0xD2511F53 >> 32) ^ (state >> 32)  # This product needs the top bit.
    either = state >> 32 if n > 2 else n
    return walk, last - 2**24, total - 2**40, best, found, low, -low, either - 2**33


def test_a_small_part_of_a_hash_can_go_negative_after_a_loop_or_a_branch():
    compiled = unspool.jit(parts_of_a_hash, device="interpreter")
    for n in (0, 1, 9):
        assert compiled(12345, n) == parts_of_a_hash(12345, n)


def hash_with_a_small_multiplier(seed, n):
    for k in range(n):
        seed = seed * 31 + k
    mixed = seed
    for _ in range(n):
        mixed = mixed * 0x9E3779B97F4A7C15 % 2**64
    return mixed, (mixed >> 32) * seed % 2**64


def test_a_hash_that_has_wrapped_round_does_not_count_as_negative():
    compiled = unspool.jit(hash_with_a_small_multiplier, device="interpreter")
    for seed in range(3, 7):
        assert compiled(seed, 40) == hash_with_a_small_multiplier(seed, 40)


def fnv(seed, n):
    h, fixed = seed, -5
    for row in range(n):
        for byte in range(row):
            h = (h ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
        fixed = (fixed * 31 + row) % 2**64
    return h >> 11, fixed, (fixed >> 20) * seed % 2**64


def xorshift(seed, n):
    h = seed
    for _ in range(n):
        h = (h ^ h >> 7) * 0x9E3779B97F4A7C15 % 2**64
    return h


def counts_up_unmasked(seed, n):
    h = seed
    for k in range(n):
        h = h * 0x9E3779B97F4A7C15 % 2**64 if k == 5 else h + 1
    return h


@pytest.mark.parametrize("seed", [7, -7, -(2**62)])
def test_a_negative_seed_is_right_once_it_is_masked(seed):
    assert unspool.jit(fnv, device="interpreter")(seed, 4) == fnv(seed, 4)


@pytest.mark.parametrize(("function", "n"), [(fnv, 1), (xorshift, 2), (counts_up_unmasked, 2)])
def test_a_negative_seed_whose_sign_matters_is_an_error(function, n):
    compiled = unspool.jit(function, device="interpreter")
    assert compiled(7, n) == function(7, n)
    with pytest.raises(OverflowError, match="-7"):
        compiled(-7, n)


TWO_HASHES = "g = a * 0x9E3779B97F4A7C15 % 2**64; h = g * 0xBF58476D1CE4E5B9 % 2**64; "
SEEDS = [(a, b) for a in (0, 1, 2, 3, 7, -4) for b in (5, -5)]


@pytest.mark.parametrize(
    "expression",
    [
        "(g - 2**63) / 2**63, float(g - h), (h - g) * 0.5, -g * np.float64(2), ~g / 3",
        "abs(g - h), g - h < 0, g - h > h - g, -g <= b, g + b == b, g - h + h, -(-g), ~(~g)",
        "(g - h) % 1000 - 500, (g - h) % 2**32, (b ^ g) % 7, b % (g | 1), (g * -1) % 9",
        "g & -g, g & ~h, g & (g - 1), g & -4, (g | b) < 0, (-g & -h) < 0, (g ^ b) < 0",
        "(g - h) % 2**64, (g * b - h << 3) & 2**64 - 1, (g - h >> 32) & 0xFFFFFFFF, ~g & 255",
        "(g - h if g > h else h - g), (g - h if b > 0 else ~g) % 2**64, (g - h if b > 0 else 0.5)",
    ],
)
def test_a_negative_result_from_a_whole_hash_has_its_sign(expression):
    function = compiled(TWO_HASHES + expression, "a, b")
    jitted = interpreted(function)
    for seeds in SEEDS:
        assert jitted(*seeds) == pytest.approx(function(*seeds), rel=1e-15, abs=1e-15)


@pytest.mark.parametrize(
    "expression",
    [
        *("g - h", "-g", "~g", "g + b", "g ^ b", "g | b", "g // b", "g % b", "b // (g | 1)"),
        *("(g - h) >> 40", "(g - h) // 2**40", "min(g - h, 5)", "b >> (g & 1)", "b ** (g & 1)"),
    ],
)
def test_a_negative_result_that_loses_its_sign_is_an_error(expression):
    function = compiled(TWO_HASHES + expression, "a, b")
    jitted = interpreted(function)
    for seeds in SEEDS:
        try:
            assert jitted(*seeds) == function(*seeds)
        except OverflowError as error:
            assert expression in str(error)
            assert function(*seeds) < 0 or seeds[1] < 0


def low_word(x):
    return x & 0xFFFFFFFFFFFFFFFF


def mixed(a, b, c):
    a = low_word(a - b - c) ^ (c >> 43)
    b = low_word(b - c - a) ^ low_word(a << 9)
    return a, b, low_word(c - a - b) ^ (b >> 8)


def masked_later(seed, n):
    a = b = c = low_word(seed * 0x9E3779B97F4A7C15)
    unmasked, total, gaps = a, 0, 0
    for k in range(n):
        for _ in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13):
            a, b, c = mixed(a, b, c)
        unmasked = unmasked * 31 - (a if k % 2 else ~b)
        gap = a - b
        if gap < 0:
            gap = -gap
        gaps += gap >> 32
    for k in unspool.parallel(n):
        total += a * k - b
    return c, unmasked % 2**64, total % 2**32, gaps


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
def test_a_difference_may_be_masked_after_a_loop_or_by_a_helper(device):
    compiled = unspool.jit(masked_later, device=device)
    for seed in (3, -4):
        assert compiled(seed, 5) == masked_later(seed, 5)
