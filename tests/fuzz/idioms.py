"""Statements of several lines that chance would hardly put together, and that a pass looks for."""

import re

from fuzz.expressions import Expressions
from fuzz.scope import Buffer

CONTEXT = "n, r, idx, order, count"  # What every helper is passed.
# `$` is a new array, `@` a new name, and `#` the index of a parallel loop round each.
# fmt: off
UPDATES = [
    ("@ = 0", "if {c}:\n    $[@] = {f}\n    @ += 1"),
    ("@ = np.zeros(3, np.int64)", "@_slot = @[{same_i} % 3]\n@[{same_i} % 3] += 1\n"
     "$[#] = {f} * math.cos(@_slot % 7)"),
    ("", "$[{same_index}] = max($[{same_index}], {j})"),
    ("", "$[{same_index}] = min($[{same_index}], {j})"),
    ("", "$[{same_index}] = $[{same_index}] + {f}"),
    ("", "$[# ^ 1 if # ^ 1 < n else #] = {f}"),
    ("", "if {same_j} < $[{same_index}]:\n    $[{same_index}] = {same_j}"),
]
# Each conflicts for any `n` from 6, by the arithmetic of its indices alone.
RACES = [
    ("n - 2", "$[# + 2] = $[#] * {u}"), ("n", "$[# // 2] = {f}"), ("n", "$[r] = {f}"),
    ("n", "$[#] = $[n - 1 - #] + {f}"), ("r, n", "$[#] += $[# - r] * {u}"),
    ("n", "$[# % 5] *= {u}"), ("n", "$[min(#, n - 2)] = {f}"), ("n - 1", "$[# : # + 2] = {f}"),
    ("n", "$[#] = {f}\ntotal += $[-1]"), ("n", "for @ in range(r):\n    $[(# + @) % n] = {f}"),
]
# Each yields at most four times. `$` is the generator itself.
GENERATORS = [
    "for j in range(k, min(k + 4, 3)):\n    a = math.sin(a) + {f}\n    yield a",
    "yield {f}\nif {c}:\n    return\nyield {f} * a",
    "while k < 3 and {c}:\n    k += 2\n    yield {f}\n    a *= {u}",
    "yield from h[i : i + 2]\nfor e in h[:2]:\n    if {c}:\n        yield e * {f}",
    f"if 0 < k < 4:\n    yield from $({{u}}, h, k - 1, {{p}}, {CONTEXT})\nyield {{f}}",
]
# Each is for one pass, and belongs on the host.
RARITIES = [
    "total += {f} * callback(math.cos, float(count[r]), like=0.0)",
    "total += math.sqrt(1.5 + {u}) ** 2",
    "$ = np.tanh(table[:99])\ntotal += np.mean(np.dot($, $.T) * np.sin(np.dot($, $.T)))",
    "for # in parallel(min(n, 99)):\n"
    "    total += np.mean(np.sin(np.fft.fft(np.tanh(table[: r + 30, # % 7])).real))",
    "$ = np.cos(np.outer(np.arange(40), np.arange(40) + {u}))\nfor # in parallel(min(n, 99)):\n"
    "    total += np.mean(np.tanh(np.dot($, np.cos(np.arange(40) * table[#, 0])) / 40))",
    "for # in parallel(r):\n    $ = []\n    for @ in range(1100 + #):\n"
    "        $.append(table[#, @ % 7])\n    total += $[-1] * $[r]",
    "for # in parallel(min(n, 99)):\n    total += np.sort(np.cos(np.arange(99) + x[#]))[r]",
    "total += np.cumsum(np.arange(40) * {u})[r + 9] / 66",
    "for # in parallel(n):\n    $ = [1]\n    while $:\n        @ = $.pop()\n"
    "        if table[@, 0] - 0.9137 > x[#] * table[@, 1]:\n            continue\n"
    "        if 2 * @ + 1 >= min(n, 40):\n"
    "            total += math.sin(x[#] * table[@, 2] + table[@, 3])\n"
    "        else:\n            $.append(2 * @)\n            $.append(2 * @ + 1)",
    "for @ in range(r + 3):\n    $ = np.zeros((150, 120))\n    for # in parallel(n):\n"
    "        $[@ + count[#] + 30, idx[#] % 9] += x[#] * {u} / n\n"
    "    for # in parallel(n):\n        total += squash($[@ + 31, # % 9] * y[#])",
    "$ = dict()\nfor # in range(n):\n"
    "    $[int(count[#])] = $.get(int(count[#]), {f}) * 0.5 + x[#]\n"
    "for @ in $:\n    total += squash($[@]) * @",
]
# Each is summed in a way of its own, but only in float32.
LONG_SUMS = [
    "for # in parallel(r):\n    $, $_state = np.zeros(100 * r), 1.0\n    for @ in range(n):\n"
    "        $[idx[@] % 3] += squash(x[@]) ** 2 / n\n"
    "        $_state = math.sin(0.5 * $_state + y[@])\n"
    "    total += np.sum(np.abs($[:3] - 0.3137)) + $_state",
    "$ = np.zeros(min(n, 99))\nfor @ in range(100 * r):\n"
    "    $ = $ + np.cos(x[:99] * math.sin(@)) / 100\ntotal += np.sum(np.sin($)) / 99",
    "for @ in range(100 * r):\n    for # in parallel(min(n, 9)):\n"
    "        total += squash(table.reshape(-1)[8 * # % table.size] * math.cos(@)) / 900",
    "$, $_other = x, y\nfor @ in range(100 * r):\n"
    "    total += np.sum(np.cos($[:99] * math.sin(@))) * squash(z[idx[@ % n]]) / 9900\n"
    "    if @ % 3:\n        $, $_other = $_other, $",
    "$ = sum(np.array([math.sin(x[@ % n]), y[@ % n]]) / 99 for @ in range(100 * r))\n"
    "total += np.sum(np.sin($))",
    "$ = 0.0\nfor @ in range(100 * r):\n"
    "    $ = $ + np.cos(x[:99] * math.sin(@)) / 100\ntotal += np.sum(np.sin($)) / 99",
    "$_size = min(n, 99)\nfor # in parallel(r):\n    $ = np.zeros($_size)\n"
    "    for @ in range(100 * r):\n        $ = $ + math.cos(x[#] * @ / 99) / 100\n"
    "    total += np.sum(np.sin($)) / 99",
]
# fmt: on


def indented(lines):
    return ["    " + line for line in lines]


class Idioms(Expressions):
    def named(self, template, scope, **names):
        for sign, name in zip("$@#", names.values(), strict=False):
            template = template.replace(sign, name)
        return self.fill(template, scope, 1).split("\n") if template else []

    def reading_kernel(self, scope, hidden=frozenset()):
        visible = [buffer for buffer in scope.buffers if not buffer.memory & hidden]
        inner = self.kernel(scope, self.share(scope.inner(buffers=visible), (), "", writes=0))
        return inner, inner.add(self.name("i"), "position")

    def updates(self, scope):
        """Counters, compaction and scattered extremes, which keep the order of iteration."""
        inner, i = self.reading_kernel(scope)
        names = {"array": self.name("b"), "other": self.name("taken"), "index": i}
        before, body = self.pick(UPDATES)
        lines = self.named("$ = np.zeros(n)", scope, **names)
        if self.chance(15):
            ufunc = self.pick(["minimum", "maximum", "add"])
            lines += self.named(f"np.{ufunc}.at($, idx, {{A}} + 0.0137)", scope, **names)
        else:
            lines += [*self.named(before, scope, **names), f"for {i} in parallel(n):"]
            lines += indented(self.named(body, inner, **names))
        scope.buffers = (Buffer(names["array"], frozenset([names["array"]])), *scope.buffers)
        return [*lines, f"total += np.sum(np.sin({names['array']}) * np.cos(order))"]

    def race(self, scope):
        buffer = self.pick(scope.where("free"))
        self.written |= buffer.memory
        inner, i = self.reading_kernel(scope, buffer.memory)
        trips, body = self.pick(RACES)
        lines = self.named(body, inner, array=buffer.name, other=self.name("k"), index=i)
        loop = [f"for {i} in parallel({trips}):", *indented(lines)]
        return [re.sub(rf"\b{i}\b", "racer", line) for line in loop]

    def stencil(self, scope):
        new, i = self.name("b"), self.name("i")
        lines = f"""{new} = np.zeros(n)
for {i} in parallel(1, n - 1):
    {new}[{i}] = {{same_array}}[{i} - 1] * {{same_array}}[{i} + 1] - math.sin({{same_array}}[{i}])
total += np.sum({new} * np.cos(order))"""
        lines = self.fill(lines, scope, 1).split("\n")
        scope.buffers = (Buffer(new, frozenset([new])), *scope.buffers)
        return lines

    def sparse_product(self, scope):
        """A kernel of nothing but short rows."""
        inner, i = self.reading_kernel(scope)
        inner.names["position"] = (i,)
        return [f"for {i} in parallel(n):", *indented(self.sparse_row(inner))]

    def assertion(self, scope):
        forms = ["assert 0 <= idx[{p}] < n", "if idx[{p}] >= n:\n    raise IndexError('far')"]
        forms += ["if count[{p}] > 4:\n    print('never', {f})"]
        return self.one_of(forms, scope, 1)

    def sparse_row(self, scope):
        before, inner = self.serial(scope)
        row = scope["position"][-1] if scope["position"] else "r"
        e = inner.add(self.name("e"), "position")
        first = [self.fill(f"total += math.sin({{array}}[{e}] * {{u}})", inner, 1)]
        body = self.block(inner, first) if self.chance(30) else indented(first)
        return [*before, f"for {e} in range(offsets[{row}], offsets[{row} + 1]):", *body]

    def series_or_search(self, scope):
        template = self.pick(
            [
                "$ = math.sin({f})\nfor @ in range(r):\n    total += $ ** @ * {array}[@]",
                "$ = {f}\nfor @ in range(r):\n    # = math.sin({array}[@] * {u} + @)\n"
                "    if # < $:\n        $ = #\ntotal += $",
            ]
        )
        return self.named(template, scope, a=self.name("a"), k=self.name("k"), t=self.name("t"))

    def dense_rows(self, scope):
        """A layer of a small network, which reads one row many times."""
        k, j, a = self.name("k"), self.name("j"), self.name("a")
        lines = f"""for {k} in range(r):
    {a} = {{f}}
    for {j} in range(table.shape[1]):
        {a} += table[{scope["position"][-1]}, {j}] * table[{k}, {j}]
    total += math.tanh({a})"""
        return self.fill(lines, scope, 1).split("\n")

    def growing_array(self, scope):
        """Of a size that has no bound, or only a doubtful one."""
        forms = [
            "$ = np.ones(r)\nwhile len($) < 2 + abs({k}):\n    $ = np.append($, {u} * $[-1])",
            "@ = 1\nwhile @ < 3 and {c}:\n    @ += 1\n$ = np.outer(idx[:@], idx[:@]) % 3 * {u}\n"
            "$[0, -1] = {f}",
        ]
        form = self.pick(forms) + "\ntotal += np.sum(np.sin($))"
        return self.named(form, scope, array=self.name("grown"), other=self.name("end"))

    def generator_loop(self, scope):
        name, inside = self.name("stream"), self.helper_scope(scope, writes=False, repeats=4)
        body = self.named(self.pick(GENERATORS), inside, generator=name)
        self.helpers += [f"def {name}(a, h, k, i, {CONTEXT}):", *indented(body)]
        before, inner = self.serial(scope)
        e = inner.add(self.name("e"), "float")
        header = self.fill(
            f"for {e} in {name}({{f}}, {{array}}, {{k}}, {{p}}, {CONTEXT}):", scope, 1
        )
        return [*before, header, *self.block(inner, [f"total += math.sin({e})"])]

    def records(self, scope):
        """Its fields then serve as arrays."""
        inner, i = self.reading_kernel(scope)
        names = {"array": self.name("bodies"), "other": self.name("body"), "index": i}
        lines = self.named("$ = np.zeros(n, BODY)\n$['mass'] = {A}", scope, **names)
        body = "@ = $[#]\n@['tag'] = {k}\n@['velocity'] = {v} * @['mass']\n$[#]['mass'] += {f}"
        lines += [f"for {i} in parallel(n):", *indented(self.named(body, inner, **names))]
        for field in ("mass", "velocity"):
            view = f"{names['array']}['{field}']"
            scope.buffers = (Buffer(view, frozenset([view]), field == "velocity"), *scope.buffers)
            lines.append(f"total += np.mean(np.sin({view}))")
        return lines

    def rarity(self, scope, templates=RARITIES):
        names = {"array": self.name("rare"), "other": self.name("k"), "index": self.name("i")}
        return self.named(self.pick(templates), scope, **names)

    def many_calls(self, scope):
        name, a = self.helper(scope.inner(trips=scope.trips * 3), writes=False), self.name("a")
        (array,) = self.one_of(["{array}"], scope)
        kinds = self.pick([1, 1, 4])  # A literal that changes the trace makes another callee.
        calls = (f"{name}(math.sin({a}), {array}, {k % kinds}, r, {CONTEXT})" for k in range(13))
        lines = [self.fill(f"{a} = {{f}}", scope), *(f"{a} = {call}" for call in calls)]
        scope.add(a, "float", "=float")
        return lines
