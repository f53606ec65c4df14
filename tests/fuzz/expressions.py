"""Random expressions, from templates in which `{kind}` stands for another expression.

Operands stay inside their function's domain. Whatever jumps does so at an odd offset, so that
rounding never decides between two values that are equal in exact arithmetic.
"""

import functools
import re

# fmt: off
SMOOTH = [
    "math.sin({f})", "math.cos({f})", "math.tan({u})", "math.tanh({f})", "math.atan({f})",
    "math.asin(0.8 * {u})", "math.acos(0.8 * {u})", "math.atanh(0.8 * {u})", "math.asinh({f})",
    "math.acosh(1 + {P})", "math.sinh({u})", "math.cosh({u})", "math.exp({u})", "math.exp2({u})",
    "math.expm1({u})", "math.log({P})", "math.log2({P})", "math.log10({P})", "math.log1p({P})",
    "math.sqrt({P})", "1 / math.sqrt({P})", "math.cbrt(-{P})", "math.erf({f})", "math.erfc({f})",
    "math.gamma(2 + {u})", "math.lgamma({P})", "math.hypot({f}, {P})", "math.atan2({f}, {P})",
    "{P} ** {u}", "{u} ** 2", "{u} ** 3", "{P} ** -0.5", "(1.5 + 0.3 * {u}) ** {k}", "2.0 ** {u}",
    "math.ldexp({u}, int({k}) // 2)", "np.tanh({f})", "np.exp({u})", "np.logaddexp({f}, {f})",
    "np.reciprocal({P})", "np.square({u})", "twice(math.sin, {f})", "kepler({f})",
]
PIECEWISE = [
    "abs({j})", "max({f}, {j})", "min({f}, {j})", "np.maximum({f}, {j})", "np.fmin({f}, {j})",
    "np.clip({j}, -0.5, 0.5)", "math.copysign({P}, {j})", "np.sign({j}) * {f}",
    "math.floor({j}) * {u}", "np.ceil({j}) * {u}", "np.trunc({j}) * {u}", "np.rint({j}) * {u}",
    "{j} % {P}", "({j} // {P}) * {u}", "math.fmod({j}, {P})", "math.remainder({j}, {P})",
    "math.frexp(0.0137 + {P})[0]", "math.modf({j})[0]", "{f} * {c}",
    "stop_gradient(np.floor({j})) * {u}",
    "math.sqrt({same} - 0.0137) + 1 if {same} > 0.1137 else {f}",
]
# Smooth as a whole, but written with kinks or short cuts that an exact zero or tie lands on.
THROUGH_KINKS = [
    "max({same}, 0) + math.log1p(math.exp(-abs({same})))",
    "max({same}, 0.0) * {same_u} + min({same}, 0.0) * {same_u}",
    "np.maximum({same}, {same_u}) + np.minimum({same}, {same_u})",
    "math.exp(-np.linalg.norm({v}) ** 2)", "math.cos(np.linalg.norm({v} - {v}))",
    "math.cos(math.hypot({f}, {f}))", "np.prod(np.sin({v}))", "math.cos(abs({f}))",
    "np.logaddexp({same}, {f}) - 0.5 * {same}", "np.sinc({f})",
]
TEMPLATES = {
    "f": [
        *["{f} + {f}", "{f} * {u}", "{f} - {f}", "0.5 * {f}", "{f} * {f}", "{u}"] * 2,
        *["{smooth}"] * 8, *["{piecewise}"] * 3, *["{f} if {c} else {f}", "{of_vector}"] * 2,
        "-{f}", "{f} / {P}", "0.25 * {k} * {f}", "math.cos({i} % 9)", "{function}({f})",
        "np.sum(np.tanh({table}[:r] @ {table}[:r].T))",
        "{through_kinks}", "{through_kinks}", "0.3 if math.isnan({same}) else {same}",
        "{of_array}", "{of_array}", "{of_window}", "{law}.response({f})",
        "Law({f}, {array}, Spring({u}, {k})).response({f})",
        "{f} * random.uniform(7, {i})", "{f} + 0.2 * random.normal({k}, {i})",
    ],
    "smooth": SMOOTH,
    "piecewise": PIECEWISE,
    "through_kinks": THROUGH_KINKS,
    "u": ["math.sin({f})", "math.tanh({f})", "squash({f})"],  # From -1 to 1.
    "P": ["1.5 + {u}", "0.5 + {f} ** 2"],  # At least a half.
    "j": ["{f} + 0.0137", "{f} - 0.2291"],  # Not at a jump.
    "k": [
        "-{k}", "{i} % 3", "{i} % 5 - 2", "abs({k})", "min({k}, {k})", "max({k}, {k})", "{k} // 2",
        "{k} if {c} else {k}", "int(3 * {u} + 0.0137)", "round(2 * {u} + 0.0137)", "{i} & 3",
        "int({c}) + int({c})", "random.integers(3, {i}, -2, 3)", "{i} % -3",
    ],
    "i": [
        "{k}", "{p}", "{p} + {k}", "{i} - {i}", "{k} * {i}", "{i} // 3", "{i} // (5 + {k})",
        "{i} ^ {i}", "{i} | {k}", "~{i}", "{i} << 1", "{i} >> abs({k})", "{k} ** 2",
        "int(np.int8({k}) * np.int8(50))", "int(np.uint8({i} & 255) - np.uint8(7))",
        "int(np.uint32({i} & 255) * np.uint32(40000000)) // 65536",
        "int(np.int16({k}) * np.int16(20000)) // 256",
    ],
    "p": ["{i} % n", "n - 1 - {p}", "int(idx[{p}])", "int(order[{p}])", "min({p} + 1, n - 1)",
          "max({p} - 2, 0)", "({p} + {k}) % n"],
    "index": ["{p}", "{p}", "{p}", "{p} - 1", "{k}", "idx[{p}]", "{p} - n", "{p} - abs({k})"],
    "column": ["0", "1", "-1", "{i} % 3"],
    "c": [
        "{f} > {j}", "{k} < {k}", "{i} % 2 == 0", "{j} <= 0", "{k} != {k}", "{c} and {c}",
        "{c} or {c}", "not {c}", "-0.4 < {j} < {f} + 0.3", "{p} >= 2", "{c} ^ {c}",
        "math.isfinite({f}) and {c}", "math.isnan({f}) or {c}",
        "{same_k} > 0 and 6 // {same_k} > 2",
    ],
    "v": ["{view}", "{new_vector}"],
    "view": ["{vector}", "{row}", "{v}[::-1]", "{row} if {c} else {v}"],
    "new_vector": [
        "np.array([{f}, {f}, {f}])", "{v} * {u}", "{v} + {v}", "{v} - {f}", "np.sin({v})",
        "{v} * np.tanh({v})", "{v} / {P}", "{v}.copy()", "0.5 * np.cross({v}, {v})", "{M} @ {v}",
        "np.where({v} > 0.0137, {v}, {f})", "np.linalg.solve({definite}, {v})",
        "unit(2.5 + np.sin({v}))",
    ],
    "M": [
        "0.5 * np.outer({v}, {v})", "np.diag({v})", "np.stack(({v}, {v}, {v}))", "{M}.T",
        "0.5 * {M} + np.eye(3)", "0.5 * {M} @ {M}", "np.linalg.inv({definite})",
    ],
    "definite": ["0.2 * np.outer(np.sin({v}), np.cos({v})) + np.eye(3)"],
    "distinct": ["np.array([[2 + 0.3 * {u}, 0.3 * {u}], [0.3 * {u}, 0.7]])"],
    "of_vector": [
        *["{v}[{column}]", "0.5 * np.dot({v}, {v})"] * 3, "{v}.sum()", "np.trace({M})",
        "np.linalg.norm(2.5 + np.sin({v}))", "np.max({v} + np.array([0.0137, 0.0291, 0.0]))",
        "{M}[{column}, {column}]", "np.linalg.det({definite})",
        "np.linalg.eigh({distinct})[0][1]", "np.linalg.svd({distinct})[1][0]",
    ],
    "A": [  # An array of length n, on the host.
        "{A} * {u}", "{A} + {A}", "np.sin({A})", "{A} * np.tanh({A})", "{A} - {f}", "{A}[::-1]",
        "{A}[idx]", "np.where({A} > 0.0137, {A}, {f})", "np.clip({A}, -0.4137, 0.6137)",
        "{rows}[:, {column}]", "{rows} @ {v}", "({rows} * {v}).sum(axis=1)", "np.full(n, {f})",
        "{rows}.max(axis=1)", "np.maximum({A}, {A} + 0.0137)", "relaxed({A})",
        "np.nan_to_num({A})", "{table} @ np.sin({table}[{p}]) / 7",
        "np.tanh({table} @ ({table}.T @ {table}) / n)[:, 1]",
        "np.sin({same_table} @ ({same_table}.T @ {same_table}) / n)[:, 0]"
        " * np.cos({same_table}.T @ {same_table} / n)[1, 1]",
    ],
    "of_array": [
        "np.mean({A})", "np.sum({A} ** 2) / n", "{A} @ {A} / n", "np.max({A})", "{A}.min()",
        "np.sum(({A}[1:] - {A}[:-1]) ** 2) / n", "{rows}.mean(axis=0)[{column}]",
        "({rows} * 0.5).reshape(3 * n)[{index}]", "{same_A}[{same_A} > 0.9137].sum() / n",
    ],
    "of_window": ["{array}[{same_p} : {same_p} + 3].sum()", "{array}[::2][{i} % 3]",
                  "{array}[1:][::-1][{i} % 4]", "{array}[-3:][{column}]",
                  "np.sum({array}[{same_p} : {same_p} + abs({k})] ** 2)"],
}
# fmt: on
HOLE = re.compile(r"\{(\w+)\}")
# These take many times longer to compile than all the rest, so only some programs may use them.
COSTLY = re.compile(r"random\.|linalg\.(eigh|svd|inv|solve)|\{M\} @ \{M\}")
# Kinds that only pick among others, and so take no part of an expression's depth.
FREE = {"smooth", "piecewise", "u", "j", "index", "column", "v", "view", "of_vector", "of_array"}
FREE |= {"through_kinks"}


class Expressions:
    def __init__(self, rng):
        self.rng = rng
        self.pick = rng.choice
        self.lavish = self.chance(5)
        # Most faults are in how statements combine, and short expressions compile sooner.
        self.terse = not self.lavish and self.chance(75)

    def chance(self, percent):
        return self.rng.randrange(100) < percent

    def leaves(self, kind, scope):
        """The expressions of a kind that need no further depth, or None if it has no leaves."""
        readable = [buffer for buffer in scope.buffers if buffer.reads_anywhere]
        own = scope.where("own", "peek")
        match kind:
            case "f":
                fields = ["s", "law.gain", "law.softness", "law.weights[{index}]"]
                return [
                    *scope["float"][:3] * 2,
                    *(
                        b.name + ("[{index}, {column}]" if b.rows else "[{index}]")
                        for b in readable
                    ),
                    *(f"{buffer.name}[{buffer.place}]" for buffer in own * 2),
                    *scope["float"],
                    *(name + "[{i} % 4]" for name in scope["scratch"] * 2),
                    *(f"{name}[{{i}} % len({name})]" for name in scope["list"]),
                    *(name + "[{column}]" for name in scope["vector"] * 2),
                    self.pick(fields) if scope.whole_program else "0.4",
                    "0.7",
                ]
            case "k":
                runtime = ["r", "int(count[{p}])"] + ["law.spring.links"] * scope.whole_program
                return ["1", *scope["small"] * 3, *runtime, "r", "int(count[{p}])", "0", "-2"]
            case "i":
                return ["{k}", *scope["int"] * 2, *scope["position"] * 2]
            case "p":
                return [*scope["position"][:1] * 4, *scope["position"]] or ["0", "r", "n - 1"]
            case "c":
                return ["{j} > 0", "{i} % 2 == 0", "{k} > 1"]
            case "v" | "view":
                return [*scope["vector"], *self.leaves("row", scope), "np.array([{f}, 0.4, -0.6])"]
            case "new_vector":
                return ["{v} * 0.9"]
            case "M":
                return ["np.diag({v})"]
            case "row":
                rows = [f"{b.name}[{b.place}]" for b in scope.where("own", "peek", rows=True)]
                return rows + [b.name + "[{index}]" for b in readable if b.rows]
            case "array" | "A":
                return [buffer.name for buffer in readable if not buffer.rows]
            case "rows":
                return [buffer.name for buffer in readable if buffer.rows]
            case "law" | "table":
                return [kind] * scope.whole_program
            case "vector" | "scratch" | "function":
                return list(scope[kind])

    def possible(self, kind, scope):
        kind = kind.removeprefix("same_")
        if kind in ("A", "of_array"):
            return scope.host
        if kind == "of_window":
            return self.possible("array", scope)
        return kind in TEMPLATES or kind == "same" or bool(self.leaves(kind, scope))

    def usable(self, templates, scope):
        known = functools.cache(lambda kind: self.possible(kind, scope))
        templates = [t for t in templates if self.lavish or not COSTLY.search(t)]
        return [t for t in templates if all(map(known, HOLE.findall(t)))]

    def expression(self, kind, scope, depth):
        grow = self.chance(35 if self.terse else 60)
        if self.terse and kind == "u":
            return self.fill("squash({f})", scope, depth)
        stop = kind not in TEMPLATES or depth <= 0 or not (grow or kind in FREE)
        options = self.leaves(kind, scope) if stop else None
        if options:
            template, depth = self.pick(options), min(depth - 1, 1)
        else:
            template = self.pick(self.usable(TEMPLATES[kind], scope))
            depth -= kind not in FREE
        return self.fill(template, scope, depth)

    def fill(self, template, scope, depth=2):
        """Fill each hole. All the holes `same` or `same_KIND` of a template get one expression."""

        def write(kind):
            return f"({self.expression(kind, scope, depth)})"

        shared = functools.cache(lambda hole: write(hole.partition("_")[2] or "f"))
        return HOLE.sub(lambda m: (shared if m[1].startswith("same") else write)(m[1]), template)
