"""Each entry of the table of array operations, against NumPy and finite differences."""

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.oneliners import compiled
from support.optimizer import numbers

import unspool
from unspool import ad, passes
from unspool.ad.symmetry import as_ordinary_code
from unspool.backends.interpreter import interpret
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import (
    ARRAY_OPERATIONS,
    ArrayOperation,
    Compaction,
    Contraction,
    Fourier,
    Ranking,
    Recurrence,
    Scan,
    Window,
    compaction,
    emit_body,
    fourier,
    ranking,
    scan,
)
from unspool.ir.printer import show
from unspool.ir.types import F64, Array, scalar_of
from unspool.ir.verifier import InvalidIR, verify
from unspool.passes.editing import edit
from unspool.stdlib.linalg import determinants, lu, qr, rotations, triangular
from unspool.stdlib.linalg.operations import MatrixOperation


@dataclass(frozen=True)
class Exponentials(ArrayOperation):
    """exp(x) and exp(-x): an entry with two outputs, which its rules read."""

    outputs = 2

    def shapes(self, inputs):
        return [(F64, inputs[0].shape)] * 2

    def numpy(self, x):
        return np.exp(x), np.exp(-x)

    def body(self, inputs, outputs, in_kernel):
        def element(*at):
            for output, sign in zip(outputs, (1, -1), strict=True):
                output.store(at, ops.exp(sign * inputs[0].load(at)))

        build.each(inputs[0].shape, element, in_kernel)

    def forward(self, inputs, outputs, tangents, into):
        self.scale(outputs, [*tangents] * 2, into)

    def transpose(self, inputs, outputs, cotangents, into):
        self.scale(outputs, cotangents, [*into] * 2)

    def scale(self, outputs, sources, targets):
        def element(*at):
            for y, source, target, sign in zip(outputs, sources, targets, (1, -1), strict=True):
                if source and target:
                    target.add_to(at, sign * y.load(at) * source.load(at))

        build.each(outputs[0].shape, element, in_kernel=False)


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    """Each method starts at a size that the interpreter can afford."""
    for module in (compaction, ranking, scan):
        monkeypatch.setattr(module, "SHORTEST_CHUNK", 16 if module is ranking else 3)
    monkeypatch.setattr(ranking, "LONGEST_COUNTED", 15)
    monkeypatch.setattr(scan, "LONGEST_SERIAL", 4)
    monkeypatch.setattr(fourier, "LARGEST_PRIME", 5)
    monkeypatch.setattr(fourier, "PLAIN_RADIX", 5)


def on_pairs(transform, **options):
    return lambda x: transform(x @ [1, 1j], **options)[..., None].view(float)


def recurrence(a, b):
    gains = np.cumprod(a, -1)
    return gains * np.cumsum(b / gains, -1)


# For each entry: settings, the same in NumPy, and the inputs or their shapes.
EXAMPLES = {
    Exponentials: [(Exponentials(), lambda x: (np.exp(x), np.exp(-x)), [(3,)])],
    Scan: [
        (Scan(combiner), partial(combiner.numpy.accumulate, axis=-1), [shape])
        for combiner in (ops.add, ops.mul, ops.maximum)
        for shape in ((2, 4), (7,))
    ],
    Recurrence: [(Recurrence(), recurrence, [shape] * 2) for shape in ((4,), (2, 7), (0,))],
    Ranking: [
        (Ranking(), partial(np.argsort, kind="stable"), [keys])
        for keys in ((15,), (16,), (2, 0), np.arange(80, dtype=np.int16).reshape(2, 40) * 7 % 13)
    ],
    Compaction: [
        (Compaction(), lambda mask: np.stack(np.nonzero(mask)), [numbers(*shape) > level])
        for shape, level in (((3,), 0), ((11,), 0.5), ((2, 3, 2), 0), ((4,), 9), ((0, 2), 0))
    ],
    # 7 takes Bluestein's algorithm, whose convolution of 16 takes two passes. 2 takes one.
    Fourier: [(Fourier((0, 1), 1, 0.5), on_pairs(np.fft.ifft2, norm="ortho"), [(7, 2, 2)])],
    Contraction: [
        (Contraction("ik,kj->ij"), np.matmul, [(5, 3), (3, 2)]),
        (Contraction("ik,k->i"), np.matmul, [(2, 3), (3,)]),
        (Contraction("abik,bkj->abij"), np.matmul, [(3, 2, 2, 2), (2, 2, 1)]),
        (Contraction("ikl,klj->ij"), np.tensordot, [(2, 3, 2), (3, 2, 2)]),
        (Contraction("ik,ik->i"), np.vecdot, [(2, 3), (2, 3)]),
        (Contraction("ik,kj->ij"), np.matmul, [(2, 0), (0, 3)]),
    ],
}
# A factorisation has its rules in the language, so its examples are expressions of a matrix `a`,
# each with the shape of that less its size. Squares hide the signs that are free.
PROGRAMS = {
    triangular.TriangularSolve: [
        ("scipy.linalg.solve_triangular(a, a[..., :1])", (0, 0)),
        ("scipy.linalg.solve_triangular(a, a, 'C', True, True)", (0, 0)),
    ],
    triangular.Cholesky: [("np.linalg.cholesky(a)", (0, 0))],
    lu.Elimination: [
        ("scipy.linalg.lu_factor(a[..., ::-1, :])[0]", (0, 0)),
        ("sign, size = np.linalg.slogdet(a[..., ::-1, :]); sign + size", (0, 0)),
    ],
    lu.FactoredSolve: [("np.linalg.solve(a[..., ::-1, :], np.cos(a))", (0, 0))],
    determinants.CompleteElimination: [("np.linalg.det(a[..., ::-1, :] / 3)", (0, 0))],
    qr.Householder: [
        ("q, r = np.linalg.qr(a); q @ np.cos(r)", (0, 1)),
        ("q, r = np.linalg.qr(a, 'complete'); np.cos(q) @ (r + 1)", (2, 0)),
    ],
    rotations.Eigen: [
        ("w, v = np.linalg.eigh(a); v * v * w[..., None]", (0, 0)),
        ("np.linalg.eigvalsh(a, 'U')", (0, 0)),
    ],
    rotations.Singular: [
        # The phase of the extra vector is free too.
        ("u, s, v = np.linalg.svd(a); (u * u.conj())[..., 1:] * s[..., None, :] @ (v * v)", (1, 0)),
        ("np.linalg.svdvals(a)", (0, 1)),
        ("np.linalg.pinv(a)", (0, 1)),
    ],
}
KINDS = [entry for entry in ARRAY_OPERATIONS if entry is not MatrixOperation]
FACTORISATIONS = [
    program for entry in KINDS if issubclass(entry, MatrixOperation) for program in PROGRAMS[entry]
]
CASES = [example for entry in KINDS if entry not in PROGRAMS for example in EXAMPLES[entry]]
OF_FLOATS = [case for case in CASES if not isinstance(case[0], Ranking | Compaction)]


def each_of(cases):
    ids = [str(case[0]) for case in cases]
    return pytest.mark.parametrize(("operation", "oracle", "shapes"), cases, ids=ids)


def as_it_is(function):
    return function


def by_its_body(function):
    def change(op):
        return emit_body(op, in_kernel=False) or () if isinstance(op, nodes.ArrayOp) else None

    return edit(function, change)


def as_compiled(function):
    return passes.finish(passes.optimize(function))


def applying(operation, shapes):
    def body(*arrays):
        inputs = (Window.of(array, build.shape(array)) for array in arrays)
        return [output.array for output in operation(*inputs)]

    types = [Array(scalar_of(x.dtype), (None,) * x.ndim) for x in inputs_of(shapes)]
    return build.function("f", types, body)


def inputs_of(shapes, seed=0):
    return [
        numbers(*shape, seed=seed + place) if isinstance(shape, tuple) else shape
        for place, shape in enumerate(shapes)
    ]


def slopes(function, point, direction, step=1e-5):
    """Of every result, by central differences."""
    ahead, behind = (
        interpret(function, [x + sign * step * v for x, v in zip(point, direction, strict=True)])
        for sign in (1, -1)
    )
    return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


def dot(first, second):
    return sum(np.vdot(a, b) for a, b in zip(first, second, strict=True))


def forward(function, point):
    """The derivative, and a point for it."""
    tangents = inputs_of([x.shape for x in point], seed=10)
    return ad.forward(function, range(len(point))), point + tangents


def reverse(function, point):
    cotangents = inputs_of([y.shape for y in interpret(function, point)], seed=20)
    derivative = ad.pullback(function, range(len(point)), range(len(cotangents)), False)
    return as_ordinary_code(derivative), point + cotangents


MODES = [[forward], [reverse], *itertools.product([forward, reverse], repeat=2)]  # Inner first.


@each_of(CASES)
@pytest.mark.parametrize("form", [as_it_is, by_its_body, as_compiled])
def test_it_computes_what_numpy_does(operation, oracle, shapes, form):
    function, point = form(applying(operation, shapes)), inputs_of(shapes)
    verify(function)
    wanted = oracle(*point)
    wanted = wanted if isinstance(wanted, tuple) else [wanted]
    for got, right in zip(interpret(function, point), wanted, strict=True):
        np.testing.assert_allclose(got, right, strict=True)


@each_of(OF_FLOATS)
@pytest.mark.parametrize("modes", MODES, ids=lambda modes: "-".join(m.__name__ for m in modes))
def test_its_derivatives_match_differences_to_second_order(operation, oracle, shapes, modes):
    *earlier, mode = modes
    function, point = applying(operation, shapes), inputs_of(shapes)
    for first in earlier:
        function, point = first(function, point)
    derivative, arguments = mode(function, point)
    verify(derivative)
    seeds = arguments[len(point) :]
    for form in (derivative, passes.finish(derivative)):
        found = interpret(form, arguments)[len(function.body.yields) :]
        if mode is forward:
            for got, wanted in zip(found, slopes(function, point, seeds), strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-6)
        else:
            direction = inputs_of([x.shape for x in point], seed=30)
            wanted = dot(seeds, slopes(function, point, direction))
            assert dot(found, direction) == pytest.approx(wanted, rel=1e-6)


def entries(*shape, kind, seed=0):
    real = numbers(*shape, seed=seed)
    return real + 1j * numbers(*shape, seed=seed + 5) if kind is complex else real


def dominant(batch, size, extra, kind):
    shape = size + extra[0], size + extra[1]
    return entries(*batch, *shape, kind=kind) / 2 + np.eye(*shape) * np.linspace(3, 6, shape[1])


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("text", "extra"), FACTORISATIONS)
@pytest.mark.parametrize(("batch", "kind"), [((), float), ((), complex), slow((2,), float)])
def test_a_factorisation_is_numpys_by_every_method(text, extra, batch, kind, monkeypatch):
    """Serial and parallel loops, and LAPACK. Only a stack has both sides of a switch on the CPU."""
    monkeypatch.setattr(MatrixOperation, "large", 6)
    function = compiled(text, "a")
    # The test of derivatives runs the loops on complex numbers.
    for device in ("interpreter", "cpu")[kind is complex :]:
        jitted = unspool.jit(function, device=device)
        for size in (5, 6):
            a = dominant(batch, size, extra, kind)
            np.testing.assert_allclose(jitted(a), function(a), atol=1e-12, strict=True)


@pytest.mark.parametrize(("text", "extra"), FACTORISATIONS)
@pytest.mark.parametrize(("order", "kind"), [(1, float), slow(2, float), slow(2, complex)])
def test_a_factorisations_derivatives_match_differences(text, extra, order, kind):
    """The second order takes the forward rule and the reverse one through both."""
    *statements, result = text.split("; ")
    function = compiled("; ".join([*statements, f"np.sum(np.sin(({result}).real))"]), "a")
    a, step = dominant((), 5, extra, kind), 1e-4
    direction = entries(*a.shape, kind=kind, seed=1)
    behind, ahead = function(a - step * direction), function(a + step * direction)
    if order == 1:
        slope = unspool.grad(function, device="interpreter")(a)
        assert np.vdot(slope, direction) == pytest.approx((ahead - behind) / (2 * step), rel=1e-5)
    else:
        product = unspool.hvp(function, device="interpreter")(a, tangents=direction)
        wanted = (ahead - 2 * function(a) + behind) / step**2
        assert np.vdot(product, direction).real == pytest.approx(wanted, rel=1e-4, abs=1e-5)


def test_a_rule_sees_an_output_as_it_was_before_a_later_write():
    def body(x):
        grown, _ = Exponentials()(Window.of(x, build.shape(x)))
        first = grown.load([build.i64(0)])
        grown.clear()
        return [first]

    function = build.function("f", [Array(F64, (None,))], body)
    _, gradient = interpret(ad.gradient(function, [0], 0, False), [np.array([2.0, 3.0])])
    np.testing.assert_allclose(gradient, [np.exp(2), 0])


def test_it_prints_with_its_windows():
    text = show(applying(Contraction("ik,k->i"), [(2, 3), (3,)]))
    assert "%0[i0, i1 for i0 < %2, i1 < %3], %1[i0 for i0 < %4] -> %5[i0 for i0 < %2]" in text


def test_the_verifier_holds_it_to_its_shapes():
    def body(x):
        matrix = Window.of(x, build.shape(x))
        Contraction("ik,kj->ij").emit([matrix, matrix], [Window.new(F64, matrix.shape[:1])])

    with Refusal(InvalidIR, [(F64, 1)], [(F64, 2)], "ArrayOp"):
        verify(build.function("f", [Array(F64, (None, None))], body))
