"""Branches, loops and early exits mean what they mean in CPython."""

import itertools
import math

import numpy as np
import pytest
from support.oneliners import compiled
from support.tracing import Programs, assert_matches_python, run

from unspool import parallel

program = Programs()


@program
def for_else(x, n):
    total = 0.0
    for limit in (0.2, 5.0):
        for k in range(n):
            if x[k] > limit:
                break
            total += x[k]
        else:
            total *= 3.0
            continue
        total += 1.0
    return total


@program
def while_else_leaves_the_outer_loop(x, n):
    total = 0.0
    for a in range(n):
        k = 0
        while k < a:
            if x[k] * x[a] < 0.0:
                break
            k += 1
        else:
            if a > 2:
                break
        total += x[a] * k
    return total


@program
def endless_loop_returns(x, n):
    k = 0
    while True:
        y = x[k] * 2.0
        if k >= n:
            return y, k
        k += 1


@program
def endless_loop_defines_before_break(x, n):
    k = 0
    while True:
        y = x[k]
        k += 1
        if k > n:
            break
    return y


@program
def loop_that_is_sure_to_leave_early(x, n):
    scale = 2.0
    for _ in range(2):
        break
    else:
        return scale
    for k in range(3):
        return x[k + n]
    return scale


@program
def every_exit_in_one_loop(x, n):
    total = 1
    for a in range(n):
        for b in range(len(x)):
            if b > a + 3:
                break
            if x[b] < -0.8:
                continue
            if x[a] > 0.0:
                if total > 9.0:
                    return -total
                total = total + 1.5
                if b % 3 == 0:
                    continue
            total += abs(x[b])
    return total


@program
def previous_value_is_unset_on_the_first_trip(x, n):
    total = 0.0
    for k in range(n):
        if k > 0:
            total += (x[k] - before) ** 2  # noqa: F821
        before = x[k]  # noqa: F841
    return total


@program
def best_starts_as_none(x, n):
    best = last = None
    rise = 0.0
    for k in range(n):
        if best is None or x[k] < best[0]:
            best = (x[k], k)
        if k:
            rise += x[k] - last
        last = x[k]
    return (0.0, -1, rise) if best is None else (*best, rise)


def first_above(x, limit):
    for k in range(len(x)):
        if x[k] > limit:
            return k, x[k]
    return None


@program
def helper_may_return_none(x, n):
    total = 0.0
    for i in parallel(n):
        if (hit := first_above(x, 0.4 * i)) is not None:
            k, value = hit
            total += k * value
        if not first_above(x, -x[i]):
            total += 7.0
    return total


@program
def boolean_operators_give_their_operands(x, n):
    return n or 5, n and x[0], x[1] > 0 and n > 1, (n - 1) or (n - 2) or 7, not n


@program
def counters_survive_and_are_reassigned(x, n):
    k = -5
    for k in range(n, 0, -2):
        k *= 10
    for j in reversed(range(1, n, 3)):
        k += j
    return k


@program
def iterators_combine(x, n):
    total = 0.0
    for k, (a, b, c) in enumerate(zip(x, reversed(x[:n]), range(3, 50), strict=False), start=2):
        total += k * a - b * c
    for weight, a in zip((1, 2.5, -1), x[:n], strict=False):
        total += weight * a
    for i, j in np.ndindex(2, n):
        total = 0.9 * total + x[i] * j
    return total


@program
def tuples_are_unrolled_with_early_exits(x, n):
    total = 0.0
    for f, scale in ((math.sin, 1), (math.exp, 0.5), (abs, 2), (lambda v: v * v, 3)):
        if x[n] * scale > 1.2:
            continue
        if total > 1.5:
            break
        total += f(x[n] * scale)
    else:
        total += 100.0
    return total


@program
def tuples_take_runtime_indices(x, n):
    offsets = ((0, 1), (1, 0), (0, -1), (-1, 0.5))
    functions = (math.sin, math.cos)
    total = (1, 2.5, x[0])[n % 3 - 3] + offsets[n % 4][1]
    for k in range(2):
        total += functions[k](total)
    return total


@program
def comprehensions(x, n):
    squares = [x[k] ** 2 for k in range(4) if k != 2]
    a, b = (v + 1.0 for v in squares[1:])
    pairs = sum(x[i] * x[j] for i in range(n) for j in range(i) if x[j] > 0.0)
    table = np.array([[x[i] * j for j in range(n + 1)] for i in range(n + 2)])
    extremes = max(abs(v) for v in x), min(x[k] for k in range(n + 1))
    found = any(v > 1.0 for v in x[:n]), all(v > -1.0 for v in x[:n])
    last = 9.0
    pairs += sum(last := x[k] for k in range(n)) + last
    return a, b, pairs, table, extremes, found, {k: k * a for k in (1, 2)}[2]


@program
def variables_change_kind_in_a_loop_of_known_length(x, n):
    total, levels = 0, [x]
    for k in range(3):
        total += x[k : k + n]
        levels = [*levels, levels[-1][::2]]
    return total, levels, sum(x[:2] * k for k in range(n + 1))


@program
def iterators_of_the_standard_library(x, n):
    for k in itertools.count(2, 3):
        if k > n:
            break
    total = sum(x[i] * j for i, j in itertools.combinations(range(4), 2))
    for (i, j), v in np.ndenumerate(x.reshape(3, 4)):
        total += v * i * (j + 1)
    for i, j in itertools.product(range(n)[::-2], range(2)):
        total = 0.5 * total + i - j
    return k, total


@program
def reductions_in_every_spelling(x, n):
    def plus(a, b):
        return a + b

    a, b, count, low, high = 1, 2.0, 0, math.inf, -3
    for i in parallel(n):
        a = x[i] + a - 0.5 + 2
        b = plus(b, x[i] ** 2)
        count += x[i] > 0.0
        low = np.minimum(x[i], low)
        for j in parallel(1, i, 2):
            high = max(high, x[j], 0.1 * i)
            b -= x[j]
    return a, b, count, low, high


@program
def reductions_through_a_closure(x, n):
    total = 0.0

    def add(v):
        nonlocal total
        total += v

    for i in parallel(n):
        add(x[i])
    for k in range(n):
        add(total * x[k])
    return total + sum(x[i] for i in parallel(n))


@program
def private_names_hide_outer_ones(x, n):
    t = 5.0
    total = t
    for i in parallel(n):
        for k in range(2):
            t = x[i] + k
        total += t
    for i in range(3):
        t = x[i]
    return total + t + i


@program
def integers_keep_their_width(x, n):
    data = np.arange(200, 200 + n + 1).astype(np.uint32)
    h, best = 2166136261, -1
    for k in range(len(data)):
        h = (h ^ data[k]) * 16777619
        if x[k] > 0.0:
            best = data[k]
    mask = np.uint64((1 << 64) - 1) >> np.uint64(n + 11)
    return h * 31, int(best) - 1000, mask / 2**64


@program
def matches(x, n):
    match n:
        case 0:
            y = x[0]
        case 1 | 2 if x[0] > -9.0:
            y = 2
        case other:
            y = x[other]
    return y


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("n", [0, 1, 4, 9])
@pytest.mark.parametrize("function", program.all)
def test_control_flow_matches_python(function, n):
    assert_matches_python(function, np.random.default_rng(n).standard_normal(12), n)


def test_assert_and_raise_show_their_values():
    class Diverged(ArithmeticError):
        pass

    def guarded(x, n):
        assert n > 0, f"needs {n} > 0 {{sic}}"
        for k in range(n):
            if x[k] < 0.0:
                raise Diverged(f"x[{k}] is {x[k]:.1f}")
        return x[0]

    x = np.array([1.0, -2.04])
    assert run(guarded, x, 1) == 1.0
    with pytest.raises(AssertionError, match=r"needs 0 > 0 \{sic\}"):
        run(guarded, x, 0)
    with pytest.raises(Diverged, match=r"x\[1\] is -2.0\n"):
        run(guarded, x, 2)


def test_print_shows_numbers_tuples_and_arrays(capsys):
    def talk(x, n):
        for k in range(n):
            print("{step}", k, (x[k], k > 0), f"{x[k]:6.2f}", sep="|", end=";")
        print("%d%% {%.2f}" % (n, x[0]), "{1} {v:.0f}".format(0, n, v=x[1]), x[:2] * 2.0)  # noqa: UP031, UP032, F523

    run(talk, np.array([0.5, 1.5, 2.5]), 2)
    wanted = "{step}|0|(0.5, False)|  0.50;{step}|1|(1.5, True)|  1.50;2% {0.50} 2 2 [1.0 3.0]\n"
    assert capsys.readouterr().out == wanted


@pytest.mark.parametrize(
    "text",
    [
        "next(i for i in range(len(x)) if x[i] > 0.5), next((v for v in x if v > 9), -1.0)",
        "k = next((i for i in range(n) if x[i] > 9), None); 0 if k is None else k",
        "max((v for v in x if v > 9), default=0.5), min([v for v in x if v > 0.2], default=9)",
        "sum((v for v in x if v > 0.2), 1.5), sum((x * k for k in range(n)), start=x)",
        "np.sum([v for v in x if v > 0.3]), np.mean([x * k for k in range(n) if k])",
        "np.max([a - b for a in x for b in x]), np.min([x * k for k in range(n) if k])",
        "len([v for v in x if v > 0.3]), np.sum([v for v in x if v > 9])",
        "import itertools; sum(a * 7**b for a, b in itertools.combinations(x, 2))",
        "import itertools; np.array([p for p in itertools.combinations(range(n * 9), 2)])",
        "n in {1, 3}, n not in {3}, (n, x[0]) < (3, 0.5), (n, 1) >= (3, 1, 0), [n] <= [3]",
        "{0: 1.0, 3: x[1], 'a': 2.0}[n], x[0][()], x[0][..., None]",
        "s = (n * 6364136223846793005 + 1) % 2**64; s = (s * 2862933555777941757) % 2**64; s >> 40",
    ],
)
def test_an_idiom_of_plain_python_matches(text):
    assert_matches_python(compiled(text, "x, n"), np.linspace(0, 1, 6), 3)
