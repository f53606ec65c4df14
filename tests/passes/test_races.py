"""A conflict that follows from arithmetic is an error before the loop, and nothing else is."""

import itertools
import re

import numpy as np
import pytest
from support.tracing import Programs, traced

from unspool import CheckError, check_races, grad, jit, parallel
from unspool.ir import nodes
from unspool.ir.notes import Legalization
from unspool.ir.traverse import walk
from unspool.passes import optimize

decided_by_arguments, never = Programs(), Programs()


@decided_by_arguments
def literal_distance(x, k):
    for i in parallel(k):
        x[i + 2] = x[i] * 0.5


@decided_by_arguments
def runtime_distance(x, k):
    for i in parallel(k, len(x)):
        x[i] = x[i - k] * 0.5


@decided_by_arguments
def mirrored(x, k):
    for i in parallel(len(x) // (k + 1)):
        x[i] = 2 * x[len(x) - 1 - i]


@decided_by_arguments
def negative_indices(x, k):
    for i in parallel(-k, k):
        x[i] = i


@decided_by_arguments
def strides(x, k):
    for i in parallel(2, k):
        x[(3 * i) % len(x)] = 1.0 + i


@decided_by_arguments
def overlapping_rows(x, k):
    for i in parallel(2):
        for j in range(4):
            x[i * min(k, 8) + j] = i


@decided_by_arguments
def partner(x, k):
    for i in parallel(8):
        if i % 2:
            x[i] = x[i ^ k % 8]


@decided_by_arguments
def guarded_by_a_scalar(x, k):
    for i in parallel(len(x) - 1):
        if i >= k:
            x[i] += x[i + 1]


@decided_by_arguments
def doubling(x, k):
    for i in parallel(1, k + 1):
        j = i
        while j < len(x):
            x[j] = i
            j *= 3


@decided_by_arguments
def through_views(x, k):
    a, b = x[:4], x[min(k, 8) :]
    for i in parallel(4):
        b[i] = a[i] + 1


@decided_by_arguments
def buffers_not_swapped(x, k):
    old, new = x, x.copy()
    for _ in range(k // 2):
        for i in parallel(1, len(x)):
            new[i] = 0.5 * old[i - 1]
        old = new
    x[:] = new


@decided_by_arguments
def buffers_chosen_apart(x, k):
    other = x.copy()
    source = x if k % 2 else other
    target = other if k % 3 else x
    for i in parallel(1, len(x)):
        target[i] = 0.5 * source[i - 1]


@decided_by_arguments
def buffers_renewed_but_not_swapped(x, k):
    old, new = x.copy(), x.copy()
    for _ in range(k // 2):
        for i in parallel(1, len(x)):
            new[i] = 0.5 * old[i - 1]
        old = new = new * 1.5
    x[:] = new


@decided_by_arguments
def chosen_by_a_scalar(x, k):
    other = x.copy()
    for i in parallel(1, len(x)):
        source = x if k % 2 else other
        target = other if k % 3 else x
        target[i] = 0.5 * source[i - 1]


@decided_by_arguments
def chosen_by_the_index(x, k):
    arrays = (x, x[:11].copy(), x[:10].copy())
    for i in parallel(6):
        arrays[i % 3][i] = 2 * arrays[(i + k) % 3][(i + 1) % 6]


@decided_by_arguments
def shared_or_private(x, k):
    for i in parallel(4):
        scratch = x if k % 2 else np.zeros(3)
        scratch[0] = i
        x[i + 1] = scratch[0]


@decided_by_arguments
def swapped_in_the_iteration(x, k):
    other = x.copy()
    for i in parallel(1, len(x)):
        a, b = x, other
        for _ in range(k // 2):
            a[i] = b[i - 1] * 2
            a, b = b, a


@decided_by_arguments
def reshaped_in_the_iteration(x, k):
    for i in parallel(3):
        x.reshape(3, -1)[i, 0] = x[k + 1] + 1


@decided_by_arguments
def a_shape_for_each_iteration(x, k):
    for i in parallel(1, 3):
        x.reshape(-1, 4 - i * (k % 2) * (i - 1))[i, 0] = i


@decided_by_arguments
def items_of_a_ragged_list(x, k):
    rows = []
    for length in range(2, len(x) - 4):
        rows.append(x[:length].copy())
    for i in parallel(1, len(rows)):
        rows[i][0] = 2 * rows[i - 1][k % 2]
    x[0] = rows[-1][0]


def test_an_array_under_two_shapes_is_tested_as_one():
    def first_column(x, k):
        rows = x.reshape(-1, k)
        for i in parallel(len(rows)):
            rows[i, 0] = x[3 * i + 1] + 1

    compiled, got, wanted = (
        jit(first_column, device="interpreter"),
        np.arange(48.0),
        np.arange(48.0),
    )
    compiled(got, 3), first_column(wanted, 3)
    np.testing.assert_array_equal(got, wanted)
    with pytest.raises(CheckError):
        compiled(got, 8)


class Watched(np.ndarray):
    """Notes which iteration reads and writes each element, by the element's address."""

    log: list = []  # noqa: RUF012
    iteration = None  # The run of the loop, and its index.

    def note(self, index, writes):
        parts = index if isinstance(index, tuple) else (index,)
        if (element := self.view(np.ndarray)[(*parts, ...)]).ndim == 0 and self.iteration:
            place = element.ctypes.data
            self.log.append(((place, self.iteration[0]), self.iteration[1], writes))

    def __getitem__(self, index):
        self.note(index, False)
        return super().__getitem__(index)

    def __setitem__(self, index, value):
        self.note(index, True)
        super().__setitem__(index, value)


def conflicts_in_python(function, x, k, monkeypatch):
    def watched_range(*bounds):
        run = len(Watched.log)
        for index in range(*bounds):
            Watched.iteration = run, index
            yield index
        Watched.iteration = None

    with monkeypatch.context() as patch:
        patch.setitem(globals(), "parallel", watched_range)
        patch.setattr(Watched, "log", [])
        function(x.view(Watched), k)
        pairs = itertools.product(Watched.log, repeat=2)
        return any(a == b and i != j and writes for (a, i, writes), (b, j, _) in pairs)


@pytest.mark.parametrize("function", decided_by_arguments.all)
def test_a_loop_is_refused_exactly_if_it_conflicts(function, monkeypatch):
    compiled, verdicts = jit(function, device="interpreter"), set()
    for k in range(11):
        start = np.linspace(1, 2, 12)
        got, wanted = start.copy(), start.copy()
        verdicts.add(conflicts := conflicts_in_python(function, wanted, k, monkeypatch))
        if conflicts:
            with pytest.raises(
                CheckError, match=rf"(?s)`[^`]+\[[\d, ]+\]`.*in {function.__name__}"
            ):
                compiled(got, k)
        else:
            compiled(got, k)
        np.testing.assert_array_equal(got, start if conflicts else wanted)
    assert verdicts == {False, True}


def test_native_code_and_its_gradient_are_tested_too():
    def total(x, k):
        y = x * x
        runtime_distance(y, k)
        return y.sum()

    x = np.linspace(1, 2, 40_000)
    np.testing.assert_allclose(grad(total)(x, 20_000), 3 * x * (np.arange(len(x)) < 20_000))
    with pytest.raises(CheckError, match=r"\[19999\]"):
        grad(total)(x, 19_999)


@never
def alternate_arrays_chosen_inside(u, n):
    a, b = u[0].copy(), u[1].copy()
    for t in range(n):
        for i in parallel(1, len(a)):
            (a if t % 2 else b)[i] = (b if t % 2 else a)[i - 1]
    return a


@never
def a_row_under_two_shapes(u, n):
    cube = np.ones((n, *u.shape))
    for i in parallel(n):
        cube[i].ravel()[n] = cube[i, 1, 1] + i
    return cube


@never
def each_item_of_a_ragged_list(u, n):
    rows = []
    for length in range(n):
        rows.append(np.ones(length + 2))
    for i in parallel(n):
        for j in range(1, len(rows[i])):
            rows[i][j] = 2 * rows[i][j - 1]
    return rows[-1]


@never
def red_black(u, n):
    for colour in range(2):
        for i, j in parallel((len(u) - 2, u.shape[1] - 2)):
            if (i + j) % 2 == colour:
                u[i + 1, j + 1] = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2]


@never
def red_black_by_steps(u, n):
    for colour in range(2):
        for i in parallel(1, len(u) - 1):
            for j in range(1 + (i + colour) % 2, u.shape[1] - 1, 2):
                u[i, j] = u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]


@never
def next_row(u, n):
    for t in range(n):
        for i in parallel(u.shape[1]):
            u[t + 1, i] = u[t, i - 1] + u[t, (i + 1) % u.shape[1]]


@never
def alternate_rows(u, n):
    for t in range(n):
        for i in parallel(1, u.shape[1]):
            u[(t + 1) % 2, i] = u[t % 2, i - 1]


@never
def elimination(u, n):
    for k in range(n):
        for i in parallel(k + 1, len(u)):
            for j in range(k + 1, len(u)):
                u[i, j] -= u[i, k] * u[k, j]


@never
def symmetrised(u, n):
    for i in parallel(n):
        for j in range(i):
            u[j, i] = u[i, j]


@never
def reversed_in_place(u, n):
    row = u[0]
    for i in parallel(len(row) // 2):
        row[i], row[-1 - i] = row[-1 - i], row[i]


@never
def flattened(u, n):
    out = np.zeros(u.size)
    for i, j in parallel(u.shape):
        out[i * u.shape[1] + j] = max(out[i * u.shape[1] + j], u[i, j])
    return out


@never
def butterflies(u, n):
    row = np.ones(1 << n)
    for stage in range(n):
        half = 1 << stage
        for k in parallel(len(row) // 2):
            low = k // half * 2 * half + k % half
            row[low], row[low + half] = row[low] + row[low + half], row[low] - row[low + half]
    return row


@pytest.mark.parametrize("function", never.all)
def test_a_loop_that_cannot_conflict_gets_no_test(function):
    optimised = optimize(traced(function, np.ones((6, 6)), 3)[0].function)
    code = list(walk(optimised.body.ops))
    assert not [op for op in code if isinstance(op, nodes.Check) and op.failure.kind is CheckError]
    assert not [note for note in optimised.notes if isinstance(note.decision, Legalization)]


def scatter(x, places, out, copy):
    for i in parallel(len(x)):
        copy[i] = x[i]
        out[places[i]] = x[i]


def moving_average(x, places, out, copy):
    for i in parallel(len(x)):
        out[places[i]] = 0.9 * out[places[i]] + x[i]


def relaxed(x, places, out, copy):
    for i in parallel(len(x)):
        out[places[i]] += 0.1 * (x[i] - out[places[i]])


@pytest.mark.parametrize("scatter", [scatter, moving_average, relaxed])
def test_explain_lists_what_depends_on_contents(scatter):
    arguments = np.ones(5), np.array([0, 1, 2, 1, 4]), np.zeros(5), np.zeros(5)
    text = jit(scatter, device="interpreter").explain(*arguments)
    assert re.findall(r": (\w+)\[.*\n.*`check_races`", text) == ["out"]
    with pytest.raises(CheckError):
        check_races(scatter, device="interpreter")(*arguments)
