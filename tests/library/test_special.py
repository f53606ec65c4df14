"""`scipy.special` and `scipy.stats`, against SciPy: values, edges and slopes."""

import inspect

import numpy as np
import pytest
from scipy import special, stats
from support.accuracy import mp
from support.diagnostics import Refusal
from support.oneliners import assert_same, compiled, interpreted

import unspool
from unspool.stdlib.scipy_special import FORMULAS, OF_ANY_ORDER
from unspool.stdlib.scipy_stats import DISTRIBUTIONS

X = np.array([-31.5, -2.5, -0.3, 0.0, 1e-9, 0.2, 0.5, 0.9, 1.0, 1.7, 3.0, 12.5, 40.0, np.nan])
OF_TWO = ("beta", "betaln", "rel_entr", "xlog1py", "xlogy")


def with_scipy(text, parameters):
    function = compiled(text, parameters)
    function.__globals__.update(special=special, stats=stats)
    return function


def assert_close(got, wanted, note=""):
    np.testing.assert_allclose(got, wanted, 1e-11, 1e-300, err_msg=note, strict=True)


@pytest.mark.parametrize("name", [*FORMULAS, *OF_ANY_ORDER])
def test_a_special_function_matches_scipy(name):
    first = "np.arange(4)[:, None], " * (name in OF_ANY_ORDER) + "x[4:, None] * 1.1, " * (
        name in OF_TWO
    )
    function = with_scipy(f"special.{name}({first}x)", "x")
    x = X[X != 0] if name in (*OF_ANY_ORDER, "beta", "betaln") else X
    with np.errstate(all="ignore"):
        assert_close(interpreted(function)(x), function(x))


def test_literal_orders_and_functions_of_whole_arrays():
    text = "special.jn(1, x), special.kv(2.0, x), special.multigammaln(x + 1, 3), np.i0(x)"
    function = with_scipy(text, "x")
    assert_same(interpreted(function)(X[5:-1]), function(X[5:-1]))
    interpreted(with_scipy("special.kv(1, x)", "x"))(X)
    with Refusal(unspool.CompileError, at="special.kv(1.5, x)"):
        interpreted(with_scipy("special.kv(1.5, x)", "x"))(X)


@pytest.mark.parametrize(
    ("text", "definition", "points"),
    [
        ("special.log_ndtr(x)", lambda x: mp.log(mp.ncdf(x)), (-1e6, -40, 0, 6)),
        ("special.betaln(x, 0.5)", lambda x: mp.log(mp.beta(x, 0.5)), (0.5, 9.9, 10.1, 1e9)),
        ("special.beta(x, 0.3)", lambda x: mp.beta(x, 0.3), (-9.9, -10.1, -800.5)),
        ("special.ndtri(x)", lambda x: mp.sqrt(2) * mp.erfinv(2 * x - 1), (1e-9, 0.4)),
        ("special.exprel(x)", lambda x: mp.hyp1f1(1, 2, x), (0, 0.49, -0.51)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_formula_and_two_slopes_keep_their_digits(text, definition, points):
    function = with_scipy(text, "x")
    for order, derive in enumerate((unspool.jit, unspool.grad, unspool.hessian)):
        derivative = derive(function, device="interpreter")
        for x in points:
            assert derivative(float(x)) == pytest.approx(
                float(mp.diff(definition, x, order)), 1e-9, 0
            )


SHAPES = {"truncnorm": (0.1, 2.0), "binom": (12, 0.3), "betabinom": (12, 0.7, 2.0)}
SHAPES |= {"nbinom": (2.5, 0.3), "bernoulli": (0.3,), "geom": (0.3,)}


QUICK = ("norm", "gamma", "t", "weibull_min", "poisson")


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.exhaustive) for n in DISTRIBUTIONS],
)
def test_a_distribution_matches_scipy_and_has_its_gradient(name):
    row = DISTRIBUTIONS[name]
    count = len(inspect.signature(row.logpdf).parameters) - 1
    shapes = np.array(SHAPES.get(name, (1.5, 2.5)[:count]))
    given = (
        "".join(f"p[{k + 2}], " for k in range(count))
        + "loc=p[0]"
        + ", scale=p[1]" * (not row.discrete)
    )
    methods = [
        m for m in ("logpdf", "pdf", "cdf", "logcdf", "sf", "logsf", "ppf") if row.formula(m)
    ]
    methods = ["logpmf", "pmf"] if row.discrete else methods
    function = with_scipy(", ".join(f"stats.{name}.{m}(x, {given})" for m in methods), "x, p")
    for p in (np.r_[0, 2, shapes], np.r_[1, 0.7, shapes], np.r_[0, 1, -shapes]):
        with np.errstate(all="ignore"):
            triples = zip(interpreted(function)(X, p), function(X, p), methods, strict=True)
        for got, wanted, method in triples:
            got = np.where((got < -750) & (wanted == -np.inf), wanted, got)  # SciPy underflows.
            np.testing.assert_allclose(got, wanted, 1e-11, 1e-15, err_msg=method)

    density = with_scipy(f"stats.{name}({given}).{methods[0]}(x)", "p, x")
    p, x = np.r_[0, 1.6 if name != "pareto" else 0.5, shapes], 1.0
    step = 1e-6 * np.r_[not row.discrete, 1, np.ones(count)] * (p != 12)
    slope = (density(p + step, x) - density(p - step, x)) / 2
    assert unspool.grad(density, device="interpreter")(p, x) @ step == pytest.approx(slope, 1e-6)


PRIOR, CLOUD = (
    stats.gamma(2.0, scale=3.0),
    stats.multivariate_normal([1.0, 0.0], [[2, 0.3], [0.3, 1]]),
)


def test_frozen_and_multivariate_distributions():
    def function(x, cov):
        normal = stats.multivariate_normal
        return (
            PRIOR.logpdf(x),
            CLOUD.logpdf(x),
            CLOUD.pdf(x[0]),
            normal.logpdf(x, x[1], cov),
            normal(x[0], np.diag(cov)).pdf(x),
            normal.pdf(x, cov=cov),
            normal.logpdf(x[:, 0], 1.0, 2.0),
            normal.logpdf(x[0], x[1], 2.0),
            stats.dirichlet.pdf(x[:4] / 5, x[:, 0]),
        )

    x, cov = np.random.default_rng(0).random((5, 2)), np.array([[1.0, -0.4], [-0.4, 0.5]])
    assert_same(interpreted(function)(x, cov), function(x, cov))


@pytest.mark.parametrize(
    "text",
    ["stats.gamma.cdf(x, 2)", "stats.gamma.pdf(x)", "stats.norm.rvs(x)", "stats.levy.pdf(x)"],
)
def test_what_is_missing_is_reported_with_its_line(text):
    with pytest.raises(unspool.CompileError) as caught:
        interpreted(with_scipy(text, "x"))(X)
    assert text in str(caught.value)


@pytest.mark.parametrize("name", ["beta", "betaln"])
def test_beta_is_scipys_at_its_poles_and_where_they_cancel(name):
    function = with_scipy(f"special.{name}(a, b)", "a, b")
    a, b = np.array([[-2, -2, -3, -0.5, -1.5, 1, -2], [1, 2, 2, -0.5, 0.5, -5, 0.5]])
    assert_close(interpreted(function)(a, b), function(a, b))
    a, b = np.meshgrid([-800.5, -40.0, -2.5, 0.0, 0.3, 40.0, np.nan], [-800.5, -40.0, 0.0, np.nan])
    assert_close(interpreted(function)(a, b), function(a, b))


def test_beta_keeps_its_digits_far_to_either_side():
    function = interpreted(with_scipy("special.beta(a, b), special.betaln(a, b)", "a, b"))
    far = [-1e6 - 0.25, -800.5, -31.7, 805.2, 1e9]
    a, b = np.meshgrid([*far, -2.4, 1e-9, 0.9], [-10.1, -2.4, 1e-9, 0.35, 0.9, 7.6, 40.0])
    exact = [mp.beta(*pair) for pair in zip(a.flat, b.flat, strict=True)]
    values, logarithms = function(a.ravel(), b.ravel())
    np.testing.assert_allclose(values, [float(x) for x in exact], 1e-13, 1e-300)
    np.testing.assert_allclose(logarithms, [float(mp.log(abs(x))) for x in exact], 1e-14, 1e-14)
