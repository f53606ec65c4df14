"""The source of random programs over the whole language. A few have a race; the rest are valid."""

import ast
import itertools
import random
from dataclasses import replace

from fuzz import world
from fuzz.idioms import CONTEXT, LONG_SUMS, Idioms, indented
from fuzz.scope import Buffer, Scope

IMPORTS = """\
import math
import numpy as np
from fuzz.world import BODY, Law, Spring, kepler, relaxed, squash, twice, unit
from unspool import callback, grad, jacobian, jvp, parallel, random, stop_gradient, vjp, vmap
"""
MOST_TRIPS, DEEPEST = 40, 4
SIZES = (20, 60)  # The least and the most statements.
WIDTHS = ["int", "np.int8", "np.int16", "np.int32", "np.int64"]
RANGES = [
    "range({k})",
    "range(-r, r + 1)",
    "range(count[{p}])",
    "range({k}, {k})",
    "range({k}, 4, 2)",
    "range({k}, -3, -1)",
    "range(r, {k} - 1, -r)",
    "range(-3, {k} + 1, abs({k}) + 1)",
    "range(np.int16(-r), np.int16({k}))",
    "range(np.uint8(abs({k})), np.int64(4))",
    "reversed(range({k}, 3))",
    "range(3)",
]
# Analytic in `q`, which is a number or an array, so that the complex step differentiates them.
# fmt: off
ANALYTIC = [
    "w = np.sin(w * b) + 0.5 * q", "w = w * np.tanh(q + b)", "w = np.exp(-w * w) - b * w",
    "if k % 2:\n    w = w * q", "if b > 0.0137:\n    w = np.cos(w) * b",
    "for _ in range(abs(k)):\n    w = np.sin(w) * 1.2 + b * q",
    "for j in range(k, 3):\n    if j == 1:\n        break\n    w = np.tanh(w * q + 0.3)",
]
ANALYTIC_IN_ARRAYS = [
    "w = w[::-1] * np.cos(q)", "w = w * np.tanh(w[k % 3])", "w = w / (1.5 + np.mean(w * w))",
    "w = w.copy()\nfor j in range(1, 3):\n    w[j] = w[j] * np.sin(w[j - 1])",
]
# fmt: on


def buffers(*names):
    return tuple(Buffer(name, frozenset([name]), rows=name == "m") for name in names)


class Writer(Idioms):
    """Each kind of statement is a method that gives its lines, and adds its names to the scope."""

    def __init__(self, rng, budget):
        super().__init__(rng)
        self.numbers = itertools.count()
        self.helpers = []
        self.callable = []  # The helpers that only read, which can be called again anywhere.
        self.written = set()
        self.varied = [name for name in world.FLOAT_PARAMETERS if not self.chance(20)]
        self.budget = budget  # Of statements.

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def one_of(self, templates, scope, depth=2):
        return self.fill(self.pick(self.usable(templates, scope)), scope, depth).split("\n")

    def block(self, scope, first=()):
        outer = dict(scope.names)
        lines = list(first)
        while True:
            lines += self.pick(self.choices(scope))(scope)
            self.budget -= 1
            if self.budget <= 0 or (scope.depth and self.chance(45)):
                break
        return indented(lines + self.observe(scope, outer))

    def observe(self, scope, outer):
        """Let the variables that end here reach the result."""
        reads = {"float": "{}", "int": "0.01 * {}", "vector": "{0}[0] * {0}[-1] + {0}[1]"}
        reads["list"] = "np.sum(np.sin(np.array({0}))) / len({0})"
        reads["scratch"] = "{0}[0] * {0}[3] + {0}[1] - {0}[2]"
        return [
            f"total += {read.format(name)}"
            for kind, read in reads.items()
            for name in scope[kind]
            if name not in outer.get(kind, ())
        ]

    def choices(self, scope):
        nest = scope.depth < DEEPEST and self.budget > 0
        repeat = nest and scope.trips * 4 <= MOST_TRIPS
        assignable = [
            kind for kind in ("float", "int", "vector", "scratch", "list") if scope["=" + kind]
        ]
        writable = any(buffer.access in ("free", "own", "add") for buffer in scope.buffers)
        rebindable = scope.host and scope.whole_program and scope.unaliased
        weights = {
            self.reduce: 4,
            self.define: 4,
            self.assign: 7 * bool(assignable),
            self.write: 6 * writable,
            self.branch: 3 * nest,
            self.counted_loop: 4 * repeat,
            self.while_loop: 2 * repeat,
            self.element_loop: repeat and self.possible("array", scope),
            self.parallel_loop: 16 * (nest and scope.host),
            self.short_parallel_loop: repeat and scope.loop == "parallel",
            self.long_serial_loop: 2 * (nest and scope.host),
            self.time_steps: 5 * (repeat and rebindable),
            self.leave: 3 * bool(scope.loop) + (scope.result is not None),
            self.whole_array: 4 * scope.host,
            self.rebind: 2 * rebindable,
            self.alias: 2 * scope.host,
            self.call: 3 * (nest and scope.whole_program and self.possible("array", scope)),
            self.call_again: 3 * bool(self.callable and self.possible("array", scope)),
            self.recursive_call: 2
            * (repeat and scope.whole_program and self.possible("array", scope)),
            self.derivative: 3,
            self.mapped: 2 * (repeat and scope.whole_program and self.possible("array", scope)),
            self.closure: 1,
            self.assertion: 1,
            self.sparse_row: 3 * (repeat and scope.whole_program and self.possible("array", scope)),
            self.series_or_search: repeat and scope.whole_program and self.possible("array", scope),
            self.dense_rows: 2 * (repeat and scope.whole_program and scope.loop == "parallel"),
            self.growing_array: repeat and (scope.loop == "parallel" or self.chance(30)),
            self.generator_loop: 3
            * (repeat and scope.whole_program and self.possible("array", scope)),
            self.records: 2 * scope.host,
            self.stencil: 2 * scope.host,
            self.sparse_product: 2 * (repeat and scope.host and scope.whole_program),
            self.rarity: 2 * (scope.host and scope.whole_program and not scope.depth),
            self.updates: 5 * scope.host,
            self.many_calls: scope.whole_program and scope.host and self.budget > 8,
            self.view: not scope.host and bool(scope["vector"] or self.possible("row", scope)),
        }
        return [statement for statement, weight in weights.items() for _ in range(weight)]

    def reduce(self, scope):
        name, kind = self.pick(scope.reductions)
        if kind == "+":
            return self.one_of([name + " += {f}", name + " -= {f}"], scope, 3)
        return [self.fill(f"{name} = {kind}({name}, {{j}})", scope)]

    def define(self, scope):
        kind, stem, templates = self.pick(
            [
                *[("float", "a", ["{f}"])] * 4,
                ("int", "c", ["{i}"]),
                ("vector", "v", ["{new_vector}", "np.zeros(3)"]),
                ("scratch", "t", ["np.zeros(4)", "np.ones(r + 2)", "np.full(r + 2, {f})"]),
                (
                    "list",
                    "l",
                    ["[{f}]", "[{f}] * r", "[{u} * j for j in range(r + 2) if j != {k}]"],
                ),
            ]
        )
        (value,) = self.one_of(templates, scope)
        return [f"{scope.add(self.name(stem), kind, '=' + kind)} = {value}"]

    def view(self, scope):
        """Another name for a vector or a row, through which later writes show."""
        (value,) = self.one_of(["{vector}", "{row}", "{view}[::-1]", "{view}"], scope, 1)
        return [f"{scope.add(self.name('v'), 'vector')} = {value}"]

    def assign(self, scope):
        # fmt: off
        forms = {
            "float": ["$ = {f}", "$ = math.sin($) + 0.5 * {f}", "$ *= {u}", "$ += {f}", "$ /= {P}",
                      "$ = math.tanh($ * {f} + 0.3)", "$, @ = @, $ * {u}", "$ = max($, {j})"],
            "int": ["$ += {k}", "$ = ($ * 3 + {i}) % 17"],
            "vector": ["$[{column}] = {f}", "$ += {v}", "$ *= {u}", "$[:] = $[::-1]",
                       "$[1:] += $[:-1] * {u}", "$[{column}] *= {u}", "$ = {new_vector}"],
            "scratch": ["$[{i} % 4] = {f}", "$[{i} % 4] += {f}", "$[{i} % 4] *= {u}",
                        "$[0], $[{i} % 4] = $[3], {f}", "$[1:] = $[:-1]"],
            "list": ["$.append({f})", "$.append($[-1] * {u})", "$[{i} % len($)] = {f}",
                     "if len($) > 1:\n    total += $.pop()", "$.extend([{f}, {f}])",
                     "for _ in range(abs({k})):\n    $.append({f})"],
        }
        # fmt: on
        kind, name = self.pick([(kind, name) for kind in forms for name in scope["=" + kind]])
        form = self.pick(forms[kind]).replace("$", name)
        return self.one_of([form.replace("@", self.pick(scope["=" + kind]))], scope)

    def write(self, scope):
        buffer = self.pick([b for b in scope.buffers if b.access in ("free", "own", "add")])
        self.written |= buffer.memory
        updates = ["+= {f}", "-= {f}"]
        if buffer.access != "add":
            updates = ["= {f}", "= {f}", "*= {u}", *updates]
        target = f"{buffer.name}[{buffer.place or '{index}'}]"
        forms = [f"{target}{'[{column}]' * buffer.rows} {update}" for update in updates]
        if buffer.rows:
            forms += [f"{target} {update.replace('{f}', '{v}')}" for update in updates]
        return self.one_of(forms, scope)

    def branch(self, scope):
        lines = [self.fill("if {c}:", scope), *self.block(scope.inner())]
        if self.chance(15):
            lines += [self.fill("elif {c}:", scope), *self.block(scope.inner())]
        return lines + (["else:", *self.block(scope.inner())] if self.chance(40) else [])

    def leave(self, scope):
        exits = {"": [], "parallel": ["continue"], "serial": ["break", "break", "continue"]}
        returns = [] if scope.result is None else ["return total + {f}" + scope.result]
        exit = self.pick(exits[scope.loop] + returns)
        return self.fill("if {c}:\n    " + exit, scope, 1).split("\n")

    def serial(self, scope):
        """Lines that set up state for a serial loop to carry, and the scope of its body."""
        before = self.define(scope) if self.chance(50) else []
        return before, scope.inner(loop="serial", trips=scope.trips * 4)

    def counted_loop(self, scope):
        before, inner = self.serial(scope)
        (trips,) = self.one_of(RANGES, scope, 1)
        return [
            *before,
            f"for {inner.add(self.name('k'), 'small')} in {trips}:",
            *self.block(inner),
        ]

    def while_loop(self, scope):
        before, inner = self.serial(scope)
        name = self.name("w")
        if self.chance(40):
            start, test, step = "1.5 + {u}", f"{name} > 0.7137", f"{name} *= 0.7"
            inner.add(name, "float")
        else:
            start, step = self.pick(WIDTHS) + "({k})", f"{name} += {self.pick([1, 2])}"
            test = self.pick([f"{name} < 3", f"{name} < r", f"{name} < 3 and {{c}}"])
            inner.add(f"int({name})", "small")
        header = self.pick([f"while {test}:", f"while True:\n    if not ({test}):\n        break"])
        lines = self.fill(f"{name} = {start}\n{header}", scope, 1).split("\n")
        return [*before, *lines, *self.block(inner, [step])]

    def element_loop(self, scope):
        before, inner = self.serial(scope)
        e, k = self.name("e"), self.name("k")
        window = "{array}[{same_p} : {same_p} + 3]"
        headers = [f"{e} in {window}", f"{e} in reversed({{array}}[:r])"]
        pairs = [f"{k}, {e} in enumerate({window})", f"{k}, {e} in zip(range(r), {{array}})"]
        header = self.pick(headers + pairs)
        inner.add(e, "float")
        if header in pairs:
            inner.add(k, "small")
        return [*before, self.fill(f"for {header}:", scope, 1), *self.block(inner)]

    def long_serial_loop(self, scope):
        before, inner = self.serial(scope)
        inner.host, inner.trips = False, scope.trips
        trips = self.pick(["range(n)", "range(n - 1, 0, -1)", "range(r, n, r)"])
        name = inner.add(self.name("i"), "position")
        return [*before, f"for {name} in {trips}:", *self.block(inner)]

    def kernel(self, scope, shared):
        """The scope inside a parallel loop: outer variables are read, or reduced and not read."""
        inner = scope.inner(loop="parallel", host=False, result=None, buffers=shared)
        inner.names = {kind: names for kind, names in scope.names.items() if kind[0] != "="}
        if scope["=float"] and self.chance(50):
            name = self.pick(scope["=float"])
            inner.reductions += ((name, self.pick(["+", "max", "min"])),) * 2
            inner.names["float"] = tuple(other for other in scope["float"] if other != name)
            inner.names["function"] = ()
        return inner

    def share(self, scope, places, cell, writes):
        """Decide what the iterations may do to each array, and hide what overlaps a written one."""
        shared = list(scope.buffers)
        for _ in range(writes):
            free = [buffer for buffer in shared if buffer.access == "free"]
            if free:
                chosen = self.pick(free)
                place = self.pick([*places, *places, ""])
                if cell and chosen.rows:
                    chosen, place = replace(chosen, rows=False), cell
                shared = [buffer for buffer in shared if not buffer.memory & chosen.memory]
                shared.append(replace(chosen, access="own" if place else "add", place=place))
        return tuple(replace(b, access="read") if b.access == "free" else b for b in shared)

    def parallel_loop(self, scope):
        i, k = self.name("i"), self.name("k")
        form = self.pick(["n", "n", "n", "r, n - r", "1, n", "1, n, r", "(n, 3)", "(r, n)"])
        grid = form.startswith("(")
        places = [] if grid else [i, i, i, f"order[{i}]", f"n - 1 - {i}", f"{i} - 1"]
        cell, writes = f"{i}, {k}" * (form == "(n, 3)"), self.pick([0, 1, 1, 1, 2])
        inner = self.kernel(scope, self.share(scope, places, cell, writes))
        inner.add(i, "position")
        first = []
        if grid:
            inner.trips *= 3
            inner.add(k, "small")
        elif form == "r, n - r":  # A stencil, whose neighbours need no wrapping.
            for offset in ("- 1", "+ 1", "+ r"):
                inner.add(f"{i} {offset}", "position")
        if any(buffer.access != "read" for buffer in inner.buffers) and self.chance(70):
            first = self.write(inner)
        target = {"(n, 3)": f"{i}, {k}", "(r, n)": f"{k}, {i}"}.get(form, i)
        return [f"for {target} in parallel({form}):", *self.block(inner, first)]

    def short_parallel_loop(self, scope):
        shared = tuple(replace(b, access="peek") if b.access == "own" else b for b in scope.buffers)
        inner = self.kernel(scope, shared)
        inner.trips *= 4
        header = self.fill("parallel({k}):", scope, 1)
        return [f"for {inner.add(self.name('k'), 'small')} in {header}", *self.block(inner)]

    def time_steps(self, scope):
        inner = scope.inner(loop="serial", trips=scope.trips * 4)
        name = inner.add(self.name("step"), "small")
        lines = self.parallel_loop(inner) + self.rebind(inner)
        return [f"for {name} in range(r + 2):", *self.block(inner, lines)]

    def rebind(self, scope):
        self.written |= {"x", "y", "z"}
        swaps = ["x, y = y, x", "x, y, z = y, z, x", "if {c}:\n    y, z = z, y"]
        fresh = ["x = {A} * 0.9", "y = x.copy()", "x, y = y, np.zeros_like(x)", "z = np.ones(n)"]
        return self.one_of(swaps * 2 + fresh, scope)

    def whole_array(self, scope):
        buffer = self.pick(scope.buffers)
        self.written |= buffer.memory
        forms = ["$[:] = {A}", "$ += {A}", "$ *= {u}", "$[1:] = {A}[:-1]", "$[::r] = {f}"]
        forms += ["$[1:-1] += 0.3 * ({A}[2:] - {A}[:-2])", "$[order] = {A} * 0.9"]
        if buffer.rows:
            forms = ["$ *= {u}", "$ += {v}", "$[:, {column}] = {A}", "$[1:] = np.sin($[:-1])"]
        return [self.fill(self.pick(forms).replace("$", buffer.name), scope)]

    def alias(self, scope):
        a, b = (self.pick(scope.where("free")) for _ in range(2))
        name = self.name("b")
        forms = {
            f"{a.name}[::-1]": a.memory,
            f"{a.name} if {{c}} else {b.name}": a.memory | b.memory,
            "{A} * 0.9": frozenset([name]),
            "np.zeros(n)": frozenset([name]),
        }
        if scope.whole_program:
            forms["m[:, {column}]"] = frozenset(["m"])
        form = self.pick(list(forms))
        line = f"{name} = {self.fill(form, scope, 1)}"
        scope.buffers = (Buffer(name, forms[form]), *scope.buffers)
        return [line]

    def closure(self, scope):
        inner = scope.inner(host=False)
        # It sees no arrays, which a parallel loop round a later call might be writing.
        inner.buffers, inner.names = (), {"float": ("q", "q", *scope["float"])}
        body = self.fill("math.sin(q) * {f}", inner)
        name = self.name("g")
        lines = [f"{name} = lambda q: {body}", self.fill(f"total += {name}({{f}})", scope)]
        scope.add(name, "function")
        return lines

    def helper_scope(self, scope, writes, repeats=1):
        array = Buffer("h", frozenset("h"), access="free" if writes else "read")
        inner = Scope((array,), "", host=writes, trips=scope.trips * repeats, whole_program=False)
        inner.depth = scope.depth + 1
        inner.add("a", "float", "=float")
        inner.add("k", "small")
        inner.add("i", "position")
        return inner

    def helper(self, scope, writes):
        """It has early returns. If it `writes` its array, that may be in parallel."""
        name, body = (
            self.name("helper"),
            self.block(self.helper_scope(scope, writes), ["total = 0.0"]),
        )
        self.helpers += [f"def {name}(a, h, k, i, {CONTEXT}):", *body, "    return total * 0.5 + a"]
        return name

    def source(self, scope):
        """An array for a helper, and whether the helper may write it."""
        source, writes = self.pick(self.leaves("array", scope)), scope.host and self.chance(50)
        if writes:
            self.written |= next(b.memory for b in scope.buffers if b.name == source)
        return source, writes

    def result_of(self, template, scope):
        line = self.fill(template, scope, 1)
        return [f"{scope.add(self.name('a'), 'float', '=float')} = {line}"]

    def call(self, scope):
        source, writes = self.source(scope)
        name = self.helper(scope, writes)
        self.callable += [name] * (not writes)
        call = f"{name}({{f}}, {source}, {{k}}, {{p}}, {CONTEXT})"
        return [
            line for _ in range(self.pick([1, 1, 2, 3])) for line in self.result_of(call, scope)
        ]

    def call_again(self, scope):
        view = self.pick(["", "[::-1]"])
        name = self.pick(self.callable)
        return self.result_of(f"{name}({{f}}, {{array}}{view}, {{k}}, {{p}}, {CONTEXT})", scope)

    def recursive_call(self, scope):
        """One helper or two in turn, to a depth of up to three that is known only at run time."""
        source, writes = self.source(scope)
        names = [self.name("recursive") for _ in range(self.pick([1, 1, 2]))]
        for name, other in zip(names, reversed(names), strict=True):
            inner = self.helper_scope(scope, writes, repeats=4)
            before = self.block(inner, ["total = 0.0"])
            view = self.pick(["", "", "[::-1]"])
            again = f"{other}({{u}}, h{view}, {{k}}, {{p}}, depth - 1, {CONTEXT})"
            forms = [
                "if depth > 0:\n    total += $ * {u}",
                "if depth > 0 and {c}:\n    return $",
                "if depth <= 0:\n    return total\na = math.sin($) * {f} + a * $",
                "for _ in range(min(depth, 2)):\n    a = math.tanh(a + $)",
            ]
            middle = self.fill(self.pick(forms).replace("$", again), inner, 1).split("\n")
            self.helpers += [
                f"def {name}(a, h, k, i, depth, {CONTEXT}):",
                *before,
                *indented(middle),
            ]
            self.helpers.append(self.fill("    return total * 0.5 + a * {u}", inner, 1))
        depth = "min(int(count[{p}]), 3)"
        return self.result_of(
            f"{names[0]}({{f}}, {source}, {{k}}, {{p}}, {depth}, {CONTEXT})", scope
        )

    def derivative(self, scope):
        """Of a function of a number, a vector or an array, perhaps through a closure."""
        kind = self.pick(["u", "u", "v", "v"] + ["A"] * (scope.host and self.possible("A", scope)))
        steps = ANALYTIC + ANALYTIC_IN_ARRAYS * (kind != "u")
        lines = [line for _ in range(self.pick([1, 2, 3])) for line in self.pick(steps).split("\n")]
        name = self.name("analytic")
        self.helpers += [f"def {name}(q, b, k):", *indented(["w = q * 0.9", *lines, "return w"])]
        at, first = f"{{{kind}}}", "" if kind == "u" else "[{column}]"
        forms = [
            f"grad(lambda p: np.sum({name}(p, {{u}}, {{k}}) * p))({at}){first}",
            f"jvp({name})({at}, {{u}}, {{k}}, tangents={at})[1]{first}",
            f"vjp({name})({at}, {{u}}, {{k}})[1]({at}){first}",
        ]
        forms += [f"jacobian({name})({at}, {{u}}, {{k}}){first * 2}"] * (kind != "A")
        return self.result_of(f"math.atan({self.pick(forms)})", scope)

    def mapped(self, scope):
        name = self.helper(scope.inner(trips=scope.trips * 3), writes=False)
        rows = self.pick(["{v}"] + ["{A}"] * scope.host)
        call = f"vmap({name})({rows}, {{array}}, {{k}}, {{p}}, {CONTEXT})"
        return self.result_of(self.pick([f"np.mean({call})", call + "[{column}]"]), scope)

    def program(self, races, long_sum):
        """Its result is a loss that reads the written arrays, or a tuple that holds one."""
        result = self.pick(["", "", "", ", x", ", y, m"])
        scope = Scope(buffers("x", "y", "z", "m"), None if races else result)
        body = self.block(scope, ["total = 0.0"])
        if long_sum:
            body += indented(self.rarity(scope, [long_sum]))
        if races:
            body += indented(self.race(scope))
        reads = [f"{name}[i, i % 3]" if name == "m" else f"{name}[i]" for name in "xyzm"]
        terms = [f"math.sin({read} + i % 7)" for read in reads if read[0] in self.written]
        if terms and not result:
            body += indented(["for i in parallel(n):", "    total += " + " + ".join(terms)])
        body = ["    n = len(x)", *body, f"    return total{result}"]
        tree = ast.parse("\n".join(["def program():", *body]))
        named = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        parameters = [name for name in world.arguments(1) if name in named]
        wrt = tuple(name for name in parameters if name in self.varied) or ("x",)
        lines = [IMPORTS, f"WRT, RACES = {wrt}, {races}", *self.helpers]
        lines += [f"def program({', '.join(parameters)}):", *body]
        return ast.unparse(ast.parse("\n".join(lines))) + "\n"


def statements(source):
    functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    return sum(isinstance(node, ast.stmt) for f in functions for node in ast.walk(f)) - len(
        functions
    )


def program(seed, sizes=SIZES, long_sum=False):
    rng, (least, most) = random.Random(seed), sizes
    races = rng.random() < 0.04
    long_sum = long_sum and LONG_SUMS[seed % len(LONG_SUMS)]  # In turn, as float32 is rare.
    most = rng.choice([least + (most - least) // 4] * 3 + [most])
    most = max(most, SIZES[0]) if long_sum else most  # A short one would have no room for it.
    while True:
        source = Writer(rng, rng.randint(1, most // 2)).program(races, long_sum)
        if least <= statements(source) <= most:
            return source
