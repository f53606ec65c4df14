"""Arrays as users really have them, and the calls that must be refused."""

import functools
import traceback
from array import ArrayType
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.diagnostics import Diagnostic, Refusal, code_in

from unspool import grad, jit, jvp, parallel, value_and_grad

CLEAN = np.arange(1.0, 13.0).reshape(3, 4)


def weighted(m):
    total = 0.0
    for i, j in parallel(m.shape):
        total += (i + 2 * j + 1) * m[i, j] ** 2
    return total


@jit
def double(m):
    for i, j in parallel(m.shape):
        m[i, j] *= 2
    return m


@jit
def shift(a, b):
    for i in parallel(len(a)):
        a[i] = b[i - 1]


slopes = value_and_grad(weighted)


def unaligned(m, _):
    array = np.zeros(m.nbytes + 1, np.uint8)[1:].view(m.dtype).reshape(m.shape)
    array[...] = m
    return array


def field_of_records(m, _):
    records = np.zeros(m.shape, [("value", "f8"), ("flag", "i4")])
    records["value"] = m
    return records["value"]


def mapped(m, folder):
    array = np.memmap(folder / "array", m.dtype, "w+", shape=m.shape)
    array[...] = m
    return array


LAYOUTS = {
    "fortran": lambda m, _: np.asfortranarray(m),
    "sliced": lambda m, _: np.repeat(m, 2, axis=1)[:, ::2],
    "reversed": lambda m, _: m[::-1, ::-1].copy()[::-1, ::-1],
    "other byte order": lambda m, _: m.astype(m.dtype.newbyteorder()),
    "list": lambda m, _: m.tolist(),
    "unaligned": unaligned,
    "odd strides": field_of_records,
    "memory-mapped": mapped,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_gives_the_result_of_a_clean_array(layout, tmp_path):
    array = layout(CLEAN, tmp_path)
    value, gradient = slopes(array)
    assert value == weighted(CLEAN)
    assert_array_equal(gradient, slopes(CLEAN)[1])
    assert double(array) is array
    assert_array_equal(array, 2 * CLEAN)


def test_each_element_of_a_broadcast_array_has_its_own_gradient():
    array = np.broadcast_to(CLEAN[0], (3, 4))
    assert_array_equal(slopes(array)[1], slopes(array.copy())[1])


def test_an_empty_array_has_an_empty_gradient():
    value, gradient = slopes(np.zeros((0, 4)))
    assert (value, gradient.shape) == (0.0, (0, 4))


def test_an_array_without_axes_has_such_a_gradient():
    gradient = grad(lambda s: s * s)(np.array(3.0))
    assert (gradient.shape, gradient) == ((), 6.0)


def test_a_series_is_an_array():
    pandas = pytest.importorskip("pandas")
    series = pandas.Series([1.0, 2.0, 3.0])
    assert_array_equal(grad(lambda x: x[0] * x[2])(series), [3, 0, 1])


def test_indices_reach_beyond_32_bits():
    def ends(flags):
        return flags[len(flags) - 1] + 2 * flags[2**31], len(flags)

    flags = np.zeros(2**31 + 5, np.int8)  # Its pages are never touched.
    flags[-1], flags[2**31] = 1, 2
    assert jit(ends)(flags) == (5, 2**31 + 5)


def test_python_floats_take_the_working_precision():
    third = jit(lambda x, y, s: s / 3)
    narrow, wide = np.ones(1, np.float32), np.ones(1)
    assert third(narrow, narrow, 1.0) == float(np.float32(1 / 3))
    assert third(narrow, [0.5], 1.0) == float(np.float32(1 / 3))
    assert third(narrow, wide, 1.0) == 1 / 3


def test_mixed_precisions_each_get_their_own_gradient():
    dx, dy = grad(lambda x, y: x[0] * y[0], wrt=("x", "y"))(np.float32([2]), np.float64([3]))
    assert (dx.dtype, dx[0], dy.dtype, dy[0]) == (np.float32, 3, np.float64, 2)


def test_containers_of_arrays_have_gradients_of_their_own_form():
    def f(layers):
        return layers["w"][0][0] * layers["w"][1][1] + layers["b"]

    gradient = grad(f)({"w": [np.array([2.0]), np.array([0.0, 3.0])], "b": 1.0})
    assert ([w.tolist() for w in gradient["w"]], gradient["b"]) == ([[3], [0, 2]], 1)


@dataclass
class Mesh:
    area: object


def first_area(mesh):
    scale = 2.0
    return scale * mesh.area[0]


@pytest.mark.parametrize(
    ("area", "kind", "hint"),
    [
        pytest.param(np.ma.masked_array([1.0, 2.0], [0, 1]), [], "`.filled(...)`", id="masked"),
        pytest.param(np.ones(2, np.float16), ["float16"], "float32", id="float16"),
        pytest.param(np.array([None]), ["object"], "float32", id="object"),
        pytest.param([[1.0], [[2.0], [3.0]]], ["list"], (), id="ragged"),
        pytest.param({1.0}, ["set"], (), id="set"),
    ],
)
def test_unsupported_arguments_are_refused_with_their_name_and_line(area, kind, hint):
    with Refusal(TypeError, "`mesh.area`", *kind, at="scale * mesh.area[0]", hint=hint):
        jit(first_area)(Mesh(area))


def test_an_object_that_contains_itself_is_refused():
    mesh = Mesh(None)
    mesh.area = mesh
    with Refusal(TypeError, "`mesh.area`", at="scale * mesh.area[0]", hint=()):
        jit(first_area)(mesh)


def test_an_int_beyond_64_bits_is_refused():
    successor = jit(lambda n: n + 1)
    assert successor(1) == 2
    with pytest.raises(OverflowError, match="`n`"):
        successor(2**63)


def test_overlap_with_a_written_argument_is_refused():
    x, items = np.arange(8.0), [1.0, 2.0]
    for a, b in [(x, x), (x[:5], x[3:]), (x[::2], x[2:6]), (items, items)]:
        with Refusal(ValueError, "`a`", "`b`", at="a[i] = b[i - 1]"):
            shift(a, b)
    assert_array_equal(x, np.arange(8.0))


def test_interleaved_views_and_overlap_that_is_only_read_are_legal():
    x = np.arange(6.0)
    shift(x[::2], x[1::2])
    assert_array_equal(x, [5, 1, 1, 3, 3, 5])
    assert_allclose(grad(lambda a, b: a[0] * b[1])(x, x), [1, 0, 0, 0, 0, 0])


def test_overlap_with_a_captured_array_is_refused():
    table = np.arange(3.0)

    def reverse(out):
        for i in parallel(3):
            out[i] = table[2 - i]

    with Refusal(ValueError, "`out`", "`table`", at="out[i] = table[2 - i]"):
        jit(reverse)(table)


def test_writing_a_read_only_array_is_refused_before_anything_runs():
    def both(a, b):
        a[0] = 1.0
        b[0] = 1.0

    a = np.zeros(2)
    with Refusal(ValueError, "`b`", at="b[0] = 1.0"):
        jit(both)(a, np.broadcast_to(0.0, 2))
    assert not a.any()


def test_writing_an_array_that_overlaps_itself_is_refused():
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(5), 3, writeable=True)
    with Refusal(ValueError, "`m`", at="m[i, j] *= 2"):
        double(windows)


@pytest.mark.parametrize("wrt", ["n", "xx", ("x", "n"), 0])
def test_a_wrong_wrt_lists_what_can_be_differentiated(wrt):
    with pytest.raises(TypeError) as caught:
        grad(lambda x, n, gain: x[0] * n * gain, wrt=wrt)(np.ones(1), 2, 3.0)
    assert code_in(Diagnostic(caught.value).hint) == ["wrt", "x", "gain"]


@pytest.mark.parametrize(
    ("f", "refusal"),
    [
        (lambda x: x, Refusal(TypeError, 1, "float64", hint="`jacobian`")),
        (lambda x: len(x), Refusal(TypeError, "integer", at="len(x)")),
        (lambda x: None, Refusal(TypeError, "None")),
        (lambda x: (x[0], x[0]), Refusal(TypeError, "tuple", hint="`has_aux=True`")),
    ],
)
def test_a_loss_that_is_not_one_float_is_described(f, refusal):
    with refusal:
        grad(f)(np.ones(1))


def past_the_end(x):
    return x[len(x)]


def uses_a_set(x):
    return len({x[0]})


@pytest.mark.parametrize("f", [past_the_end, uses_a_set, first_area, lambda x: x])
def test_tracebacks_have_no_frames_of_the_compiler(f):
    with pytest.raises(Exception, match=r"test_arguments\.py") as caught:
        grad(f)(np.ones(1))
    text = "".join(traceback.format_exception(caught.value))
    assert all(__file__ in line for line in text.splitlines() if 'File "' in line)


def test_a_tangent_may_be_an_argument_that_is_written():
    def smear(x, out):
        for i in range(len(x)):
            out[i] = 5.0 * x[i - 1]
        return out

    out = np.ones(3)
    _, tangent = jvp(smear)(np.arange(3.0), out, tangents=out)
    assert_array_equal(tangent, [5, 5, 5])


@jit
def first_row(rows, x):
    rows[0][0] = x[0]


def test_a_written_list_keeps_the_numbers_that_were_not_written():
    rows = [[0.1, 0.1], [0.1, 3]]
    first_row(rows, np.ones(1, np.float32))
    assert repr(rows) == "[[1.0, 0.1], [0.1, 3]]"


def test_a_written_list_may_not_hold_one_row_twice():
    with Refusal(ValueError, "`rows`", "list", hint=()):
        first_row([[0.0, 0.0]] * 2, np.ones(1))


def test_the_standard_library_s_arrays_are_shared():
    x = ArrayType("d", [1.0, 2.0])
    shift(memoryview(x), ArrayType("d", [3.0, 4.0]))
    assert list(x) == [4.0, 3.0]


def test_instances_of_one_class_may_fill_different_slots():
    class Slots:
        __slots__ = ("a", "b")

    few, full = Slots(), Slots()
    few.a, full.a, full.b = 1.0, 2.0, 3.0
    slope = grad(lambda s: s.a * s.a)
    assert [slope(s).a for s in (few, full, full, few)] == [2, 4, 4, 2]


def test_a_function_that_is_edited_in_place_gets_its_new_defaults_and_parameters():
    def f(x, k=2.0):
        return x * k

    compiled = jit(f)
    assert compiled(1.0) == 2
    f.__defaults__ = (3.0,)
    assert compiled(1.0) == 3
    f.__code__ = (lambda a, b: a - b).__code__
    assert compiled(1.0, 5.0) == compiled(1.0, b=5.0) == -4


def test_a_wrapper_keeps_its_own_parameters():
    @functools.wraps(weighted)
    def scaled(k, x):
        return k * weighted(x)

    assert grad(scaled)(2.0, CLEAN) == weighted(CLEAN)


def test_numpy_s_functions_can_be_differentiated_as_they_are():
    assert grad(np.tanh)(0.0) == 1
    assert_array_equal(jit(np.clip)(CLEAN, 2.0, 3.0), np.clip(CLEAN, 2, 3))
    assert_array_equal(grad(np.sum)(CLEAN), np.ones_like(CLEAN))
