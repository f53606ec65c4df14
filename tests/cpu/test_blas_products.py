"""Products by BLAS, at sizes and layouts on both sides of each switch of method."""

import numpy as np
import pytest
from support.processors import PROCESSORS

from unspool import passes
from unspool.backends.cpu import Cpu
from unspool.backends.cpu.executable import CpuExecutable
from unspool.ir import build, ops
from unspool.ir.array_ops import Contraction, Window
from unspool.ir.types import Array, scalar_of

RNG = np.random.default_rng(0)
SIZES = [
    *[(0, 5, 5), (5, 0, 5), (4, 8, 4), (5, 6, 5), (1, 200, 1), (40, 1, 30)],
    *[(1, 1, 1), (32, 32, 32), (17, 31, 9), (1, 16, 17), (9, 7, 1), (33, 8, 8)],
    *[(1, 700, 300), (300, 700, 1), (70, 90, 150), (150, 9, 70), (3, 5000, 20), (40, 2100, 40)],
    *[(33, 40, 1700), (32, 1100, 32)],
]


def compiled(product, dtype, threads, processor=None):
    """The product on arrays of any strides, into its third argument."""

    def body(*arrays):
        x, y, out = (Window.of(array, build.shape(array)) for array in arrays)
        product.emit([x, y], [out])

    types = [Array(scalar_of(dtype), (None,) * len(term), strided=True) for term in product.terms]
    backend = Cpu(PROCESSORS[processor]) if processor else Cpu()
    artifact = backend.compile(passes.finish(build.function("f", types, body), libraries=True))
    executables = [CpuExecutable(artifact, {}, count) for count in threads]
    return [lambda *arrays, run=run: run(arrays, 0) for run in executables]


def layouts(shape, dtype):
    """Small whole numbers, whose sums are exact."""

    def whole(*lengths):
        return RNG.integers(-3, 4, lengths).astype(dtype)

    m, n = shape
    return [whole(m, n), whole(n, m).T, whole(m, n + 3)[:, 3:], whole(m, 2 * n)[::-1, ::2]]


@pytest.mark.parametrize(("dtype", "adds"), [(np.float32, False), (np.float64, True)])
def test_every_size_and_layout(dtype, adds):
    product = Contraction("ik,kj->ij", ops.mulzz if adds else ops.mul, adds)
    for run in compiled(product, dtype, threads=(1, 3, 4)):
        for m, k, n in SIZES:
            lefts, rights, outs = (layouts(shape, dtype) for shape in ((m, k), (k, n), (m, n)))
            for a, b, out in zip(
                lefts * 2, rights + rights[::-1], outs + outs[:1] * 4, strict=True
            ):
                wanted = a @ b + adds * out
                if not adds:
                    out[...] = np.nan
                run(a, b, out)
                np.testing.assert_array_equal(out, wanted, err_msg=f"{m, k, n}")


@pytest.mark.parametrize("processor", PROCESSORS)
def test_small_products_at_each_width(processor):
    (run,) = compiled(Contraction("ik,kj->ij", ops.mulzz, True), np.float32, [1], processor)
    for m, k, n in [(9, 17, 5), (1, 32, 31), (20, 1, 3), (3, 9, 1)]:
        for a, b in zip(
            layouts((m, k), np.float32)[::-1], layouts((k, n), np.float32), strict=True
        ):
            a[:, 0] = b[0] = 0
            wanted, out = a @ b + 1, np.ones((m, n), np.float32)
            run(a, b, out)
            np.testing.assert_array_equal(out, wanted)
            b[0] = np.inf  # The zeros of `a` win.
            run(a, b, out)
            np.testing.assert_array_equal(out, 2 * wanted - 1)


def test_symmetric_products_and_long_float32_sums():
    for run in compiled(Contraction("ik,kj->ij"), np.float32, threads=(1, 3)):
        a, out = layouts((403, 260), np.float32)[2], np.empty((403, 403), np.float32)
        run(a, a.T, out)
        np.testing.assert_array_equal(out, a @ a.T)
        for m, n in ((1, 5), (5, 1), (3, 3)):
            terms = np.full((2_000_000, max(m, n)), 0.1, np.float32)
            run(terms[:, :m].T, terms[:, :n], out[:m, :n])
            np.testing.assert_allclose(out[:m, :n], 2e6 * float(terms[0, 0]) ** 2, rtol=1e-5)


@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ik,kj->ji"])
def test_a_zero_gradient_wins_over_any_factor(subscripts):
    product = Contraction(subscripts, ops.mulz, adds=True)
    (run,) = compiled(product, np.float64, threads=[2])
    for m, k, n in [(3, 4, 3), (1, 60, 50), (50, 60, 1), (80, 70, 90)]:
        g, y = layouts((m, k), float)[0], layouts((k, n), float)[1]
        g[:, 1], y[1], y[2, 0], g[-1, -1], y[-1, -1] = 0, np.nan, np.inf, np.inf, 0
        with np.errstate(invalid="ignore"):
            (wanted,) = product.numpy(g, y)
        run(g, y, out := np.zeros(wanted.shape))
        np.testing.assert_array_equal(out, wanted)


def test_batches_and_letters_that_do_not_merge():
    product = Contraction("bhikl,bklj->bhij", adds=True)
    for run in compiled(product, np.float64, threads=(1, 2)):
        for b, h, i, k, ell, j in [
            (3, 2, 2, 2, 3, 4),
            (3, 9, 20, 7, 30, 40),
            (8, 30, 2, 25, 3, 20),
        ]:
            for spare in (0, 1):
                x = RNG.random((b, h, i + spare, k, ell + spare))[:, :, :i, :, :ell]
                y, out = RNG.random((b, k, ell, j)), np.zeros((b, h, i, j))
                run(x, y, out)
                np.testing.assert_allclose(out, np.einsum(product.subscripts, x, y), rtol=1e-12)
        # The gradient of a broadcast operand has many places for each element.
        shared = np.zeros((h, i, j))
        run(x, y, np.lib.stride_tricks.as_strided(shared, out.shape, (0, *shared.strides)))
        np.testing.assert_allclose(shared, out.sum(0), rtol=1e-12)
