"""pandas and xarray: the answer that Python gives, or a warning; and silence where labels agree."""

import warnings

import numpy as np
import pytest
from support.oneliners import compiled, interpreted

import unspool

pd = pytest.importorskip("pandas")

S = pd.Series([1.0, 2.0, 4.0])
BACKWARDS, GAPPED = S[::-1], S.where(S != 2)
DATED = pd.Series([3.0, 5.0, 6.0], pd.date_range("2020", periods=3))
FRAME = pd.DataFrame({"x": DATED, "y": 2 * DATED, "count": [1, 2, 3]})


class DataArray:
    """As much of xarray's as the compiler may look at."""

    def __init__(self, values, *dims, **coords):
        self.values, self.dims, self.coords = np.array(values), dims, coords

    def __array__(self, dtype=None, copy=None):
        return self.values


def quietly(function, *args):
    with warnings.catch_warnings(action="error"):
        return function(*args)


@pytest.mark.parametrize(
    ("text", "a", "b"),
    [
        ("a.std() + np.std(a) + (a * b).var() + a.var(ddof=0)", S, S),
        ("t = 2 * a; t.std() + np.asarray(t).std() + a.values.std()", S, S),
        ("(np.eye(3) @ a).std() + sum([a, b]).std() + np.exp(a).std()", S, S),
        ("t = np.zeros(3); t += a; u = np.add(t, b, out=t); u.std()", S, S),
        ("divmod(a, 3)[1].std() + np.modf(a / 3)[0].std()", S, S),
        ("np.repeat(a, 2).std() + np.flip(a).std()", S, S),
        ("np.sum(a[(2 * a > 3) & (b < 99)] * b[(2 * a > 3) & (b < 99)])", S, S),
        (
            "m = a.x > 1; np.sum(a.x[m] * a.y[m]) + np.sum(a.x[a.y > 2] * a['y'][a['y'] > 2])",
            FRAME,
            S,
        ),
        ("k = np.array([2, 0]); np.sum(a.take(k) * b.take(k))", S, S),
        ("a[0] + a[:2][1] + np.sum(a[1:] * b[1:])", S, S),
        ("np.sum(a * b) + a[a > 3].mean() + a @ b", DATED, DATED + 1),
        ("np.sum(a**2) + np.sum(b**2) + np.dot(a, b)", S, BACKWARDS),
        ("np.asarray(a)[0] + np.sum(a.to_numpy() * b) + np.diff(a)[0]", BACKWARDS, S),
        ("np.nanmean(a) + np.sum(a > 1) + np.where(np.isnan(a), 0, a).sum()", GAPPED, S),
        ("np.sum((a['y'] - a.x) ** 2) + a['count'].std() + len(a)", FRAME.assign(name="abc"), S),
        ("np.sum((a @ b - a.y) ** 2) + np.asarray(a)[0, 1] + a.shape[1]", FRAME, np.ones(3)),
        ("np.sum(a[['x', 'y']].to_numpy()) + a.sum(axis=1).std()", FRAME, S),
        ("np.sum(a @ b)", pd.DataFrame(np.eye(3)), np.ones(3)),
    ],
)
def test_the_answer_is_pandas_own(text, a, b):
    function = compiled(text, "a, b")
    assert quietly(interpreted(function), a, b) == pytest.approx(function(a, b))


SQUARE = np.arange(4.0).reshape(2, 2)


@pytest.mark.parametrize(
    ("text", "a", "b"),
    [
        ("np.mean(a + 1)", GAPPED, S),
        ("a[0]", BACKWARDS, S),
        ("a[1:][1]", S, S),
        ("a[-1]", S, S),
        ("a[b < b[1]] - a[b > b[1]]", S, pd.Series([0.0, 1, 2])),
        ("np.flip(a)[0]", S, S),
        ("a.take(np.array([2, 0]))[0]", S, S),
        ("a.take(np.array([2, 0])) - a.take(np.array([1, 2]))", S, S),
        ("np.argsort(a)[0]", BACKWARDS, S),
        ("np.sum(a * b)", S, BACKWARDS),
        ("t = a.copy(); t += b; t", S, BACKWARDS),
        ("a[1:] - a[:-1]", S, S),
        ("4.0 in a", S, S),
        ("a.sum()", FRAME, S),
        ("a * b", FRAME, FRAME[["y", "x", "count"]]),
        ("a.x * b", FRAME, S),
        ("a[0]", pd.DataFrame(SQUARE), S),
        ("a.sum()", DataArray([1, np.nan], "x"), S),
        ("a * b", DataArray([1.0, 2], "x"), DataArray([1.0, 2], "y")),
        ("a * b", DataArray([1.0, 2], "x", x=[0, 1]), DataArray([1.0, 2], "x", x=[1, 0])),
        ("t = np.zeros(3); t += a; t.sum()", GAPPED, S),
        ("t = np.zeros(3) if b[0] > 9 else np.ones(3) * a; t.sum()", GAPPED, S),
        ("a @ a", DataArray(SQUARE, "x", "y"), S),
        ("a[[0, 1], [1, 0]]", DataArray(SQUARE, "x", "y"), S),
        ("a * a.T", DataArray(SQUARE, "x", "y"), S),
        ("a[1:] - a[:-1]", DataArray([1.0, 2], "x", x=[0, 1]), S),
    ],
)
def test_labels_that_matter_are_warned_of(text, a, b):
    with pytest.warns(UserWarning, match=r"\.to_numpy\(\)"):
        interpreted(compiled(text, "a, b"))(a, b)


def test_axes_that_line_up_are_not_warned_of():
    function = compiled(
        "np.sum(a * b) + a[1, 0] + b.std() + np.sum(b[1:] - b[:-1]) + np.sum(a @ b)", "a, b"
    )
    a, b = DataArray(SQUARE, "x", "y", x=[5, 7]), DataArray([1.0, 2], "y")
    assert quietly(interpreted(function), a, b) == function(a.values, b.values)


def test_each_call_is_tested_and_loops_keep_their_labels():
    @interpreted
    def compound(a, b, steps):
        for _ in range(steps):
            a = a * b
        return a.sum()

    assert quietly(compound, S, S, 2) == 73
    with pytest.warns(UserWarning, match=r"(?s)`a`.*`b`.*a = a \* b.*\.to_numpy\(\)"):
        compound(S, BACKWARDS, 2)


def test_a_captured_frame_is_a_struct_too():
    frame = FRAME.copy()
    loss = unspool.grad(lambda w: np.sum(w * frame["count"] * frame.x), device="interpreter")
    assert quietly(loss, 1.0) == 31
    frame["x"] = [1.0, np.nan, 1.0]
    with pytest.warns(UserWarning, match="`frame.x`"):
        loss(1.0)


def test_the_gradient_of_a_frame_has_its_columns():
    def loss(table):
        return np.sum(table.x * table["y"])

    frame = FRAME[["x", "y"]]
    gradient = unspool.grad(loss, device="interpreter")(frame)
    assert gradient.x.tolist() == gradient["x"].tolist() == [6, 10, 12]
    np.testing.assert_array_equal(frame - 0.5 * gradient, [[0, 4.5], [0, 7.5], [0, 9]])
    assert unspool.jvp(loss, device="interpreter")(frame, tangents=frame) == (140, 280)


def test_a_column_of_text_is_refused_where_it_is_used():
    with pytest.raises(unspool.CompileError, match="'name'"):
        interpreted(lambda table: np.asarray(table))(FRAME.assign(name="abc"))
