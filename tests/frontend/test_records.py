"""Structured arrays and records, with NumPy as the oracle."""

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import Programs

import unspool
from unspool import CompileError, parallel

FIELDS = [("id", "i4"), ("m", "f8"), ("x", "f8", 3), ("spin", [("w", "f8"), ("on", "?")])]
ALIGNED = np.dtype(FIELDS, align=True)
HIT = np.dtype([("t", "f8"), ("where", "i8")])
program = Programs()


def particles(dtype=ALIGNED):
    made, random = np.zeros(5, dtype), np.random.default_rng(0)
    made["id"], made["m"], made["x"] = [3, 1, 4, 1, 0], random.random(5), random.random((5, 3))
    made["spin"]["w"], made["spin"]["on"] = random.random(5), [1, 0, 1, 1, 0]
    return made


TABLE = particles()


@program
def fields_of_rows_and_rows_of_fields(a):
    for i in parallel(len(a)):
        p = a[i]
        p["x"] += p["m"] * a["spin"]["w"][i]
        a[i]["spin"]["on"] = p["id"] > 1
    a["m"] *= TABLE[2]["m"]
    return sum(p["x"] @ p["x"] * p[1] for p in a if p["spin"]["on"])


@program
def whole_records_are_assigned(a):
    first = a[0].copy()
    a[0], a[-1] = a[1], (7, 2.0, [1, 2, 3], (0.5, True))
    a[1] = first
    a[["m", "id"]][2] = (9.0, 8)
    return a


@program
def slices_masks_and_scatters(a):
    heavy = a[a["m"] > 0.3]
    heavy["m"] += 1
    a[np.array([4, 2])] = a[1:3].copy()
    return heavy, a[::-1][..., 1:], a.shape, a.size


@program
def new_ones(a):
    hits, sums = np.zeros(len(a), HIT), np.zeros(5, dtype=[("m", float), ("n", np.int32, (2,))])
    for i in parallel(a.shape[0]):
        _, m, x, _ = a[i]
        hits[i] = (m * x[0], i)
        sums[a[i]["id"]]["m"] += m
    return hits, sums, np.ones_like(a), np.array([(1.5, 2)], dtype=HIT)


@program
def a_record_passes_a_join(a):
    best = a[0]
    for p in a:
        if p["m"] < best["m"]:
            best = p
    best["id"] = -1
    return best


def assert_equal(got, wanted):
    if isinstance(wanted, tuple):
        for pair in zip(got, wanted, strict=True):
            assert_equal(*pair)
    elif getattr(getattr(wanted, "dtype", None), "names", None):
        assert (type(got), got.dtype) == (type(wanted), wanted.dtype)
        for name in wanted.dtype.names:
            assert_equal(got[name], wanted[name])
    else:
        np.testing.assert_allclose(got, wanted, rtol=1e-12)


@pytest.mark.parametrize("dtype", [ALIGNED, np.dtype(FIELDS)], ids=["aligned", "packed"])
@pytest.mark.parametrize("function", program.all)
def test_records_mean_what_they_do_in_numpy(function, dtype):
    ours, theirs = particles(dtype), particles(dtype)
    assert_equal(unspool.jit(function, device="interpreter")(ours), function(theirs))
    assert_equal(ours, theirs)


def energy(a):
    total = 0.0
    for i in parallel(len(a)):
        a[i].spin.w += 1.0
        total += a[i].m * np.sum(a.x[i] ** 2)
    return total


def test_a_gradient_has_the_same_fields():
    a = particles().view(np.recarray)
    gradient = unspool.grad(energy)(a)
    assert type(gradient) is np.recarray and gradient.dtype == a.dtype
    np.testing.assert_allclose(gradient.x, 2 * a.m[:, None] * a.x)
    np.testing.assert_array_equal(gradient.id, 0)
    np.testing.assert_allclose(a.spin.w, TABLE["spin"]["w"] + 1)
    _, slope = unspool.jvp(energy, device="interpreter")(a, tangents=a.copy())
    assert slope == pytest.approx(3 * energy(a))
    hessian = unspool.hessian(lambda p: p["t"] ** 3, device="interpreter")
    assert hessian(np.array((2.0, 1), HIT)[()])["t"]["t"] == 12.0
    unspool.check_grad(unspool.jit(energy, device="interpreter"))(a)


def test_aligned_fields_are_not_copied():
    a, compiled = particles(), unspool.jit(lambda a: a["m"].sum(), device="interpreter")
    specialization, given = compiled._dispatcher.find((a,), {})
    assert all(np.shares_memory(a, x) for x in specialization.marshaller.admit(given)[0])


def test_a_field_of_text_matters_only_if_it_is_used():
    a = np.array([("ant", 2.0), ("bee", 3.0)], [("name", "U3"), ("m", "f8")])
    assert unspool.grad(lambda a: a[1]["m"] ** 2, device="interpreter")(a)["m"].tolist() == [0, 6]
    with Refusal(CompileError, "`a.name`", a["name"].dtype.name):
        unspool.jit(lambda a: a[0]["name"])(a)
