"""Whole-array code against NumPy: values, types, effects on the arguments, and derivatives."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.diagnostics import Refusal, as_in_python
from support.oneliners import assert_same, compiled, interpreted

import unspool
from unspool.frontend.library.arithmetic import OPERATORS
from unspool.frontend.library.registry import ATTRIBUTES, FUNCTIONS, METHODS
from unspool.frontend.library.ufuncs import RULES

PARAMETERS = "x, y, m, t, k"

PROGRAMS = """
np.sum((x[1:] - x[:-1]) ** 2)
x[1:-1] += 0.1 * y[2:]; x
x[1:] = x[:-1]; x
x[:] = x[::-1] * x; x
x[:] = np.roll(x, 2) + x[0]; x
x[:-1] *= x[1:]; x[2:] -= x[:-2]; x
m[:, 0] = m[:, 1]; m[1:] = m[0]; m /= m[2]; m
m[:5] = m[:5].T; m[0] = [1, 2, 3, 4, 5]; m[1] = x[None, :5]; m
m[:5] @= m[1:]; m
m * y[:5] + x[:1] * m[:, :1] - m[:1] / x[:6, None]
x[k[0] : k[0] + 1] * m + m[: k[0] - 2]
np.add(x, y, out=x); np.negative(y, y); x
np.where(x > y, x, 0), np.where(m > 0, 1, 2.5), np.where(x > 0)
np.clip(x, -0.5, 0.5), x.clip(min=y), np.clip(k.astype(np.uint8), -1, 300), np.clip(2, 3, 1)
np.round(x, 1), np.around(k), x.round(), np.sinc(x), np.sinc(0.1 * x), np.divmod(k, -2)
np.modf(3 * x), np.frexp(x), np.nan_to_num(np.array([np.nan, x[0], -np.inf]), neginf=-1.0)
np.isclose(x, x + 1e-9 * y), np.allclose(x, y), np.count_nonzero(m > 0, axis=0)
np.zeros(3), np.ones((2, len(x)), np.int32), np.full(len(x), y[0])
np.full((2, 7), x), np.full(2, 1)
np.zeros_like(k), np.ones_like(m, dtype=bool), np.full_like(x, 2), np.empty(0), np.empty_like(x[:0])
z = x.copy(); w = np.array(x); v = np.copy(x); x[0] = 5.0; z + w + v
z = np.asarray(x); w = np.asanyarray(x); x[0] = 5.0; z + w, np.asarray(k, float)
np.array([[x[0], 1], [2, y[1]]]), np.array([x, y]), np.array((1, True)), np.array(x[0])
np.arange(len(x)), np.arange(9, 1, -3), np.arange(0.5, 2, 0.4), np.arange(3, dtype=np.int8)
np.linspace(x[0], y[0], len(x)), np.linspace(0, 1, 4, endpoint=False), np.linspace(2, 3, 1)
np.eye(len(x)), np.eye(2, 3, k=1), np.identity(2, int), np.triu(m, 1), np.tril(m)
np.meshgrid(x, y[:3]), np.meshgrid(x, k, y[:2], indexing="ij")
x.astype(np.int32), np.astype(k, float), np.float32(k), np.float64(x), np.bool(k), x[0].item()
np.int8(k), np.int16(k), np.int32(k), np.int64(k)
np.uint8(k), np.uint16(k), np.uint32(k), np.uint64(k)
np.finfo(x.dtype).eps + x, np.iinfo(np.dtype("int16")).max, x.dtype == np.float32
t.shape, t.ndim, t.size, np.shape(x[0]), np.ndim(m), np.size(m), operator.index(k[0])
operator.truth(x[0]), operator.not_(k[1]), operator.matmul(x, y), bool(k[0]), float(k[0]), int(x[0])
round(x[0]), abs(x), pow(x, 2), divmod(x, 0.3)
m[1].fill(x[0]); m
t.sum(), t.sum(0), np.sum(t, (0, 2)), np.sum(t, axis=-1, keepdims=True), np.sum(x > 0), k.sum()
np.sum(x[:0]), np.prod(x), m.prod(axis=1), np.mean(t, axis=1), k.mean(), t.mean(keepdims=True)
x.max(), np.max(m, 0), np.amax(t, (1, 2)), m.min(1), np.min(k), np.amin(t), (x > 0).max()
x.argmax(), np.argmax(m, axis=0), t.argmin(), np.argmin(np.abs(k)), np.argmax(m > 0, 1)
(x > 0).any(), np.any(m > 1, axis=1), np.all(k), (t < 9).all(axis=0), np.all(x[:0])
x.var(), np.var(m, axis=0, ddof=1), m.std(axis=1, keepdims=True), np.std(t)
m - m.mean(axis=0), np.exp(m) / np.exp(m).sum(axis=1, keepdims=True)
np.cumsum(x), m.cumsum(axis=0), np.cumsum(m), np.cumprod(x), k.cumprod()
sum(x), sum(m), sum((x, y), 1.0)
min(x), max(x[0], 0.0, y[1]), max((1, 2)), any(x > 0), all((1, x[0]))
m.T, t.transpose(1, 0, 2), np.transpose(t), (2 * t).mT, np.permute_dims(m, (1, 0))
np.swapaxes(t, 0, 2), t.swapaxes(0, 1), np.moveaxis(t, 0, -1), np.matrix_transpose(m)
np.expand_dims(x, 0), np.squeeze(m[:1], 0), t[:, :1].squeeze(1), np.flip(m), np.flip(t, 1)
np.broadcast_to(x, (2, 7)), np.diagonal(t, 0, 1, 2), m.diagonal(-1), np.diag(m), np.diag(x, 1)
m.reshape(-1, 3), np.reshape(m.T, (3, 10)), m.ravel(), np.ravel(2 * t)
x.reshape(7, 1), m[1:].ravel()
z = m.reshape(3, -1); w = m.flatten(); z[1, 1] = 9.0; t[1].ravel()[4] = 8.0; m, w
z = x[1:].reshape(2, 3); z[1, 1] = 9.0; x[1] = 3.0; m[2:4].reshape(-1)[6] = 7.0; z
np.roll(x, -9), np.roll(m, 3), np.roll(m, (1, k[0]), (0, 1)), np.diff(x, 2), np.diff(m, axis=0)
np.repeat(x, 2), m.repeat(k[0], axis=1), np.tile(x, (2, 3)), np.tile(m, 2)
np.concatenate((x, k, [1.5])), np.concatenate([m, m[:, :2]], axis=1), np.append(m, x)
np.stack([x, y], axis=1), np.hstack((x, 1.0)), np.vstack((m, x[:5])), np.column_stack((x, y))
x[k], m[k], m[:, k], m[k, k], m[k[:, None], k], t[..., k], t[0, :, k], t[[0, 1], None, [1, 2]]
x[x > 0], m[m > 0], m[x[:6] > 0], m[:, y[:5] > 0], np.take(m, k, axis=1), m.take(k), (x * y)[k]
np.nonzero(m > 0), (x > 0).nonzero(), np.flatnonzero(m > 0)
x[k] = y[:6]; m[k, 1] = 2.0; m[:, k] = m[:, ::-1][:, k]; x
x[k] += y[:6]; y[k] *= 2.0; m[k] -= 1.0; k[k] = k + 1; x
x[x > 0] = 0.0; m[m < 0] *= y[0]; y[np.roll(y, 1) > 0] = -1.0; m[x[:6] < 0] += 1; x
x[y > 0] = y[y > 0] ** 2; x
np.add.at(x, k, y[:6]); np.subtract.at(m, (k, k), 1.0); np.multiply.at(y, k, x[1:]); x
np.maximum.at(x, k, y[:6]); np.minimum.at(y, k, 0.0); x
x @ y, m @ x[:5], x[:6] @ m, m.T @ m, np.matmul(t, t[0].T), np.linalg.matmul(t.mT, t), k @ k
np.dot(x, y), m.dot(m.T), np.dot(t, m[:5]), np.dot(2, x), np.inner(m, m), np.vdot(m, m)
np.einsum("bij,bkj->bik", t, t), np.einsum("ii", m[:5]), np.einsum("i,ij,j", x[:6], m, y[:5])
np.outer(x, m), np.trace(m), t.trace(axis1=1, axis2=2), np.cross(m[:, :3], x[:3])
np.linalg.cross(x[:3], y[:3]), np.linalg.norm(m), np.linalg.norm(m, axis=1, keepdims=True)
np.linalg.norm(x, 1), np.linalg.norm(x, np.inf), np.linalg.norm(x, 3), np.linalg.norm(k)
np.linalg.det(m[:5]), np.linalg.det(t[:, :, :3]), np.linalg.inv(m[:5]), np.linalg.inv(t[:, :, :3])
np.linalg.solve(m[:5], x[:5]), np.linalg.solve(t[:, :, :3], m[:3])
np.linalg.cholesky(m.T @ m), np.linalg.cholesky(t @ t.mT)
np.vecdot(m, x[:5]), np.linalg.vecdot(x, y)
np.tensordot(t, m.T, 1), np.tensordot(t, t, ((0, 2), (0, 2))), np.result_type(k, 1.0) == x.dtype
np.pad(x, 2), np.pad(m, ((1, 0), (2, 9)), "reflect"), np.pad(x, (1, 3), constant_values=y[0])
np.pad(m, 1, mode="edge"), np.pad(k, 8, "wrap"), np.pad(x[:1], 2, "reflect"), np.squeeze(t[None])
a, b = np.split(m, 2); c, d, e = np.split(x, [2, -1]); a[0, 0] = 4.0; np.copyto(d, 1.0); a + b, e
np.fill_diagonal(m, x[:5]); np.ascontiguousarray(m.T), np.isposinf(x), np.isneginf(x - np.inf)
np.sort(x), np.argsort(k[1:]), (x * y).argsort(), np.sort((x[0], np.nan, 0.0)), np.sort(x[:0])
z = np.sort(x); np.searchsorted(z, y), z.searchsorted(x, "right"), np.interp(2 * m, z, y)
np.interp(x[0], [0, 1], [2, 5]), np.polyval(x, m), np.polyval([2, 0, 1], 3), np.ptp(m, 0)
np.convolve(x, y[:4]), np.convolve(x[:4], y, "same"), np.convolve(x, [1, -2, 1], mode="valid")
np.bincount(np.abs(k)), np.bincount(np.abs(k), x[:6], minlength=9), np.array_equal(x, y[:3])
np.average(x, weights=y), np.average(m, 0, x[:6]), np.average(m), math.dist(x, y), math.fsum(x)
tuple(sorted(x[:4])), sorted((x[0], 0.5, y[0]), key=abs, reverse=True)[1]
m.flat[7], max(x, key=abs)
min((x[0], 1), (x[0], 0), (9.0, 2)), max(m, key=np.sum), min(range(3), key=lambda i: y[i])
np.add.reduce(m), np.multiply.reduce(x), np.minimum.reduce(m, 1), np.maximum.reduce(t, None)
np.add.outer(x, m), np.subtract.outer(x, y), np.multiply.outer(k, 2.0), np.linalg.outer(x, y)
np.max(x[:0], initial=1.0), m.min(axis=0, initial=-1), x[0].is_integer(), np.array(x, copy=True)
np.sort(m, 0), np.median(m, axis=1), np.median(m), np.take_along_axis(m, k[:, None], 1)
z = np.where(m > 0, np.nan, m); np.nansum(z, 1), np.nanmean(z), np.select([x > 0, y > 0], [x, y])
np.gradient(x, 0.1), np.gradient(m, 2, 3), np.gradient(t, axis=2), np.trapezoid(m, x[:6], axis=0)
np.indices(m.shape), np.unravel_index(m.argmax(), m.shape), np.flipud(m), np.fliplr(m)
np.atleast_1d(x[0]), np.atleast_2d(x), np.linalg.matrix_power(m[:5], k[2] - 1)
np.einsum("...j,...j->...", t, m[:3]), np.einsum("...ij,kj", t, m)
np.linalg.eigvalsh(t[:, :, :3]), np.abs(np.linalg.eigh(t[0, :, :3], "U").eigenvectors)
np.sum(m, 0, where=m > 0), np.take(x, 3 * k, mode="wrap"), m.take(2 * k, 1, mode="clip")
np.copyto(x, y, where=y > 0); np.divide(1, x, out=y, where=x > 0); np.cross(m[:3], m[3:], axis=0)
np.diff(x, prepend=0.0), np.diff(m, 2, 0, append=m[:1]), np.linspace(0, x[0], 4, retstep=True)
np.interp(3 * x, np.sort(y), y, left=0.0, right=1.0), np.sort(m, None), k.argsort(kind="stable")
np.cumsum(x[:-1], out=x[1:]); np.dot(m, x[:5], out=y[:6]); m.sum(0, out=m[0]); m.copy(order="C")
x.sort(); np.repeat(m, np.abs(k), 0), np.repeat(x[:2], [2, 0]), np.pad(m, 7, "symmetric")
np.moveaxis(t, (0, 1), (2, 0)), np.zeros(k[4:]), np.linalg.norm(m, 1), np.linalg.norm(m, np.inf)
np.stack([row * 2 for row in m], -1), np.concatenate([a for a in t], 1), np.concatenate(t, None)
np.hstack(x), np.hstack(m), np.hstack(t), np.vstack(x), np.vstack(m), np.vstack(t)
np.column_stack(x), np.column_stack(m), np.column_stack(t), np.dstack([m, m]), np.dstack([x, y])
z = np.where(m > 0, np.nan, m); np.nanmax(z, 1), np.nanmin(z), np.nanstd(z), np.nanvar(z, 0)
np.quantile(x, 0.3), np.quantile(m, [0, 0.45, 1], axis=1), np.percentile(k, 100), np.nanmax(k)
np.cov(m), np.cov(x, y, ddof=0), np.cov(x), np.corrcoef(m, rowvar=False), np.corrcoef(x, y)
np.correlate(x, y[:4]), np.correlate(x[:4], y, "same"), np.correlate(x[:2], y, "full")
np.digitize(m, np.sort(x)), np.digitize(k, [3, 1, 0], True), np.isin(k, [0, 3]), np.argwhere(m > 0)
np.maximum.accumulate(x), np.minimum.accumulate(m, axis=1), np.logspace(0, x[0], 4)
m[np.diag_indices(5)] += 1; m[np.ix_(x[:6] > 0, k)], np.tri(3, 4, 1), np.tril_indices(3, -1)
m[np.triu_indices(5, 1)], np.block([[m, m[:, :1]], [x[:5], 2.0]]), np.block([x, 1.0])
np.kron(m, x[:2]), np.kron(t[0], m), np.vander(x, 3), np.vander(k, increasing=True)
np.delete(x, k[0]), np.delete(m, [0, -1], 1), np.delete(x, np.s_[::2]), tuple(x[:3].tolist())
np.r_[0.0, x, 1:4], np.r_[m, m], np.c_[x[:6], m], np.mgrid[: len(x), 1:4], np.ogrid[:2, :3][1]
len(x).bit_length(), (1 - len(y) - 2).bit_length(), (0).bit_length(), np.mgrid[0:1:0.25]
tuple(np.linalg.slogdet(m[:5])), tuple(np.linalg.slogdet(t[..., :3]))
np.linalg.slogdet(0 * m[1:]).logabsdet
tuple(np.linalg.qr(m)), tuple(np.linalg.qr(m.T)), tuple(np.linalg.qr(np.triu(m[:5])))
x * 2 + np.negative(x, x), x * 2 + y.clip(0, 1, x), m[:, :1].squeeze()
np.einsum("ii->i", m[:5])[:] += 1; z = np.einsum("ijk->kij", t); t[0] = 4.0; z
a, b, c = m[np.array(0)], x.flat[1:3], np.block(x); a[0] = b[0] = c[0] = 4.0; a
x[3] = y[0] = np.nan; max(x), min(x), max(y), np.r_[x.astype(np.float32), 1.5]
np.interp([0, 0.5, 1, 1.5, 2], [0, 1, 2], [np.inf, 1, np.nan])
np.interp([2], [0, 1], k[:2], right=0)
np.linalg.svdvals(t[:, :, :2]), np.abs(np.linalg.svd(t[0, :, :3]).Vh)
""".strip().splitlines()


def arguments():
    rng = np.random.default_rng(1)
    floats = [rng.normal(size=shape) for shape in (7, 7, (6, 5), (2, 3, 5))]
    return *floats, np.array([3, 0, -1, 3, 1, 4])


@pytest.mark.parametrize("text", PROGRAMS)
def test_results_and_writes_match_numpy(text):
    function = compiled(text, PARAMETERS)
    ours, theirs = arguments(), arguments()
    assert_same(interpreted(function)(*ours), function(*theirs))
    assert_same(ours, theirs)


def test_every_entry_of_the_registry_is_compared_with_numpy():
    swept = {*RULES, *OPERATORS}  # By test_numbers.py, as is `math`.
    named = [entry.name for function, entry in FUNCTIONS.items() if function not in swept]
    named = [name for name in named if not name.startswith(("math.", "np.polynomial.", "unspool."))]
    methods = ("accumulate", "outer", "reduce", "reduceat")  # Swept by test_sorting.py.
    named = [name for name in named if name.count(".") < 2 or not name.endswith(methods)]
    programs = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    named += [entry.name for entry in (*METHODS.values(), *ATTRIBUTES.values())]
    assert [name for name in named if not re.search(rf"{re.escape(name)}\b", programs)] == []


IN_A_KERNEL = """
out[i] = np.cross(p[i], p[i - 1]) / np.linalg.norm(p[i])
out[i] = np.linalg.solve(np.outer(p[i], p[i]) + np.eye(3), p[0])
out[i] = np.concatenate((w[i, :2], [np.dot(w[i], w[0])]))
z = np.exp(w[i] - w[i].max()); out[i] = (z / z.sum())[np.argmin(w[i])]
out[i] = np.sum(w[i, : i + 1] * w[0, : i + 1]) + np.mean(w[i][w[i] > -0.5])
out[k] += p[i]
out[k[:3], 1] -= p[i]
np.add.at(out, k, p[i])
z = w[i].copy(); z[1:] += z[:-1]; z[z < 0] = 0.0; out[i] = z[:6].reshape(2, 3).T @ w[0, :2]
out[i] = np.linalg.det(np.outer(w[i, :5], w[0, :5]) + np.eye(5)) * np.diag(np.diag(p[i]))
""".strip().splitlines()


@pytest.mark.parametrize("text", IN_A_KERNEL)
def test_array_code_in_a_parallel_loop_matches_numpy_and_has_its_gradient(text):
    body = text.replace("; ", ";")
    loop = f"out = np.zeros_like(p); for i in unspool.parallel(len(p)): {body}; np.sum(np.sin(out))"
    function = compiled(loop, "p, w, k")
    rng = np.random.default_rng(0)
    given = rng.normal(size=(5, 3)), rng.normal(size=(5, 6)), np.array([1, 4, 1, -1, 0])
    assert_same(interpreted(function)(*given), function(*given))
    dp, dw = unspool.grad(function, wrt=("p", "w"), device="interpreter")(*given)
    p, w, k = given
    up, uw = 1e-6 * rng.normal(size=p.shape), 1e-6 * rng.normal(size=w.shape)
    rise = (function(p + up, w + uw, k) - function(p - up, w - uw, k)) / 2
    assert np.sum(dp * up) + np.sum(dw * uw) == pytest.approx(rise, rel=1e-6)


SINGULAR = as_in_python(np.linalg.inv, [[0.0]])


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ("x + m", Refusal(ValueError, (7,), (6, 5))),
        ("x[:3] = y; x", Refusal(ValueError, (7,), (3,))),
        ("x += m; x", Refusal(ValueError, (6, 5), (7,))),
        ("m @ x", Refusal(ValueError, (6, 5), (7,))),
        ("np.dot(np.ones(3), np.ones(2))", Refusal(unspool.CompileError, (3,), (2,))),
        ("x.reshape(2, -1)", Refusal(ValueError, (7,), (2, -1))),
        ("np.zeros(k[2])", Refusal(ValueError, -1)),
        ("x[:0].max()", Refusal(ValueError)),
        ("x[k * 3]", Refusal(IndexError, 9, "`x`", 7)),
        ("x[m[0] > 0]", Refusal(IndexError)),
        ("x[y]", Refusal(unspool.CompileError, "`x`", hint="`.astype(int)`")),
        ("k[0] = 0.3 * x[0]; k", Refusal(unspool.CompileError, "int64", hint="`int(...)`")),
        ("k += 0.5; k", Refusal(unspool.CompileError, "int64", hint="`int(...)`")),
        ("1 if x > 0 else 0", Refusal(unspool.CompileError, "`x`", hint="`.any()`")),
        ("math.sin(x)", Refusal(unspool.CompileError, "`x`", hint="NumPy")),
        ("np.sum(m, axis=2)", Refusal(unspool.CompileError, "`m`", 2, 2)),
        ("np.zeros(3, np.float16)", Refusal(unspool.CompileError, "float16")),
        ("np.prod(x, where=x > 0)", Refusal(unspool.CompileError, "`np.prod`", "'where'")),
        ("np.linalg.inv(np.ones((2, 2)) * x[0])", SINGULAR),
        ("np.take_along_axis(x, k, 5)", Refusal(np.exceptions.AxisError, "`axis`")),
        ("np.bincount(x * x)", Refusal(TypeError, "np.bincount")),
        ("np.average(x, weights=0 * x)", as_in_python(np.average, [1.0], None, [0.0])),
        ("np.linalg.solve(0 * m[:5], x[:5])", SINGULAR),
    ],
)
def test_a_mistake_is_reported_with_its_line(text, refusal):
    with refusal as caught:
        interpreted(compiled(text, PARAMETERS))(*arguments())
    assert text.split("; ")[0] in str(caught.value)


def test_narrow_integers_are_widened_where_numpy_widens_them():
    function = compiled("np.vander(a, 3), math.dist(a, b)", "a, b")
    a, b = np.uint8([10, 20]), np.uint8([13, 24])
    assert_same(interpreted(function)(a, b), function(a, b))


@pytest.mark.parametrize("shape", [(2_000_000,), (40, 300_000)])
def test_a_long_float32_sum_keeps_its_digits(shape):
    x = np.full(shape, 0.1, np.float32)
    totals = unspool.jit(lambda x: x.sum(axis=-1))(x)
    np.testing.assert_allclose(totals, 0.1 * shape[-1], rtol=1e-5)
