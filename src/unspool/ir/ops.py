"""The scalar primitives. Each means what its NumPy function computes."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from unspool.ir import special
from unspool.ir.core import Primitive

_ANY, _NUMBER, _INTEGER, _BITS, _FLOAT = "biuf", "iuf", "iu", "biu", "f"


def _fused(a: Any, b: Any, c: Any) -> Any:
    if a.itemsize == 4 or not (math.isfinite(a) and math.isfinite(b)):
        return float(a) * float(b) + float(c)
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _convert(x: Any, dtype: np.dtype[Any]) -> Any:
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return dtype.type(0 if x != x else min(max(float(x), limits.min), limits.max))
    return x.astype(dtype)


def _elementary(name: str, function: Callable[..., Any], cost: int, arity: int = 1) -> Primitive:
    return Primitive(name, "T" * (arity + 1), _FLOAT, function, cost)


# Integers wrap around on overflow. Their division rounds down, and gives 0 for a divisor of 0.
add = Primitive("add", "TTT", _NUMBER, np.add)
sub = Primitive("sub", "TTT", _NUMBER, np.subtract)
mul = Primitive("mul", "TTT", _NUMBER, np.multiply)
neg = Primitive("neg", "TT", _NUMBER, np.negative)
div = Primitive("div", "TTT", _FLOAT, np.divide, 6)
floordiv = Primitive("floordiv", "TTT", _INTEGER, np.floor_divide, 12)
mod = Primitive("mod", "TTT", _INTEGER, np.mod, 12)
absolute = Primitive("abs", "TT", _NUMBER, np.absolute)
fma = Primitive("fma", "TTTT", _FLOAT, _fused)
# A gradient times a slope, where a zero gradient wins over an infinite or NaN slope.
mulz = Primitive("mulz", "TTT", _FLOAT, lambda g, slope: g * slope if g != 0 else 0.0, 2)
# A tangent times a slope, where either zero wins: forward mode meets the infinite factor first.
mulzz = Primitive("mulzz", "TTT", _FLOAT, lambda t, slope: t * slope if t and slope else 0.0, 3)
ZERO_WINS = (mulz, mulzz)
# A NaN in either operand gives NaN.
minimum = Primitive("minimum", "TTT", _NUMBER, np.minimum)
maximum = Primitive("maximum", "TTT", _NUMBER, np.maximum)

eq = Primitive("eq", "TTb", _ANY, np.equal)
ne = Primitive("ne", "TTb", _ANY, np.not_equal)
lt = Primitive("lt", "TTb", _NUMBER, np.less)
le = Primitive("le", "TTb", _NUMBER, np.less_equal)
isnan = Primitive("isnan", "Tb", _FLOAT, np.isnan)
select = Primitive("select", "bTTT", _ANY, lambda choice, yes, no: yes if choice else no)

and_ = Primitive("and", "TTT", _BITS, np.bitwise_and)
or_ = Primitive("or", "TTT", _BITS, np.bitwise_or)
xor = Primitive("xor", "TTT", _BITS, np.bitwise_xor)
not_ = Primitive("not", "TT", _BITS, np.invert)
# The count is taken modulo the width. A signed right shift keeps the sign.
shl = Primitive("shl", "TTT", _INTEGER, lambda x, count: x << (count & (8 * x.itemsize - 1)))
shr = Primitive("shr", "TTT", _INTEGER, lambda x, count: x >> (count & (8 * x.itemsize - 1)))

# Floats become integers by truncation, saturating, with NaN as 0. Any non-zero becomes True.
cast = Primitive("cast", "T*", _ANY, _convert)
bitcast = Primitive("bitcast", "T*", _NUMBER, lambda x, dtype: x.view(dtype), 0)
# A Python index into an axis of length n, already known to lie in [-n, n).
wrap = Primitive("wrap", "TTT", "i", lambda i, n: i + n if i < 0 else i)
stop_gradient = Primitive("stop_gradient", "TT", _FLOAT, lambda x: x, 0)
# In forward mode, the tangent of the operand as a plain value. Elsewhere it is zero.
tangent = Primitive("tangent", "TT", _FLOAT, lambda x: 0, 0)
# probe(weight, role, size) is zero, and marks a place for one of `staging.marks.RESOLVERS`.
probe = Primitive("probe", "TiTT", _FLOAT, lambda weight, role, size: 0, 0)
# split_tie(chosen, x, y, is_max) is `chosen`, their max or min. In a tie each has the slope 0.5.
split_tie = Primitive("split_tie", "TTTbT", _FLOAT, lambda chosen, x, y, is_max: chosen, 0)
# root(total, rate) is sqrt(total). A positive rate says that it is 0, and grows that fast.
root = Primitive("root", "TTT", _FLOAT, lambda total, rate: np.sqrt(total), 8)
# replayed(found, again) is `found`, with the derivative of a second run that may round otherwise.
replayed = Primitive("replayed", "TTT", _FLOAT, lambda found, again: found, 0)
# No back end sees these.
ONLY_FOR_DERIVATIVES = frozenset({tangent, probe, mulzz, split_tie, root, replayed})

sqrt = Primitive("sqrt", "TT", _FLOAT, np.sqrt, 8)
floor = Primitive("floor", "TT", _FLOAT, np.floor)
ceil = Primitive("ceil", "TT", _FLOAT, np.ceil)
trunc = Primitive("trunc", "TT", _FLOAT, np.trunc)
rint = Primitive("rint", "TT", _FLOAT, np.rint)
ROUNDINGS = frozenset({floor, ceil, trunc, rint})
copysign = Primitive("copysign", "TTT", _FLOAT, np.copysign)

# A back end need not implement the rest: `unspool.maths` expands them into the primitives above.
rsqrt = _elementary("rsqrt", lambda x: 1 / np.sqrt(x), 10)
cbrt = _elementary("cbrt", np.cbrt, 30)
exp = _elementary("exp", np.exp, 14)
exp2 = _elementary("exp2", np.exp2, 14)
expm1 = _elementary("expm1", np.expm1, 18)
log = _elementary("log", np.log, 22)
log2 = _elementary("log2", np.log2, 22)
log10 = _elementary("log10", np.log10, 22)
log1p = _elementary("log1p", np.log1p, 28)
sin = _elementary("sin", np.sin, 24)
cos = _elementary("cos", np.cos, 24)
tan = _elementary("tan", np.tan, 30)
asin = _elementary("asin", np.arcsin, 28)
acos = _elementary("acos", np.arccos, 28)
atan = _elementary("atan", np.arctan, 28)
sinh = _elementary("sinh", np.sinh, 30)
cosh = _elementary("cosh", np.cosh, 24)
tanh = _elementary("tanh", np.tanh, 26)
asinh = _elementary("asinh", np.arcsinh, 45)
acosh = _elementary("acosh", np.arccosh, 45)
atanh = _elementary("atanh", np.arctanh, 38)
erf = _elementary("erf", math.erf, 40)
erfc = _elementary("erfc", math.erfc, 50)
gamma = _elementary("gamma", special.gamma, 100)
lgamma = _elementary("lgamma", special.lgamma, 100)
digamma = _elementary("digamma", special.digamma, 80)
trigamma = _elementary("trigamma", special.trigamma, 80)
erfinv = _elementary("erfinv", special.erfinv, 80)
erfcinv = _elementary("erfcinv", special.erfcinv, 80)
pow_ = _elementary("pow", np.power, 70, arity=2)
atan2 = _elementary("atan2", np.arctan2, 36, arity=2)
hypot = _elementary("hypot", np.hypot, 20, arity=2)
fmod = _elementary("fmod", np.fmod, 30, arity=2)
remainder = _elementary("remainder", special.remainder, 36, arity=2)
ldexp = Primitive("ldexp", "TiT", _FLOAT, lambda x, e: np.ldexp(x, min(max(e, -5000), 5000)), 8)
# The exponent that `frexp` gives.
exponent = Primitive("exponent", "Ti", _FLOAT, lambda x: math.frexp(x)[1], 8)

# Families with an integer order. Their slopes are other members, so they have any order too.
besselj = Primitive("besselj", "iTT", _FLOAT, special.besselj, 70)
bessely = Primitive("bessely", "iTT", _FLOAT, special.bessely, 90)
besseli = Primitive("besseli", "iTT", _FLOAT, special.besseli, 60)
# exp(-|x|) I(x) and exp(x) K(x)
besselie = Primitive("besselie", "iTT", _FLOAT, special.besselie, 60)
besselke = Primitive("besselke", "iTT", _FLOAT, special.besselke, 70)
# exp(x^2) times the nth repeated integral of erfc, for n >= 0
erfcx = Primitive("erfcx", "iTT", _FLOAT, special.erfcx, 50)
# Hurwitz's sum of (x + k)^-n, for n >= 2
zeta = Primitive("zeta", "iTT", _FLOAT, special.zeta, 800)
FAMILIES = (besselj, bessely, besseli, besselie, besselke, erfcx, zeta)
