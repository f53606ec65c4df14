"""Random IR, dense in what the passes look for: nearby indices, swaps, small arrays and checks."""

import os
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.optimizer import compare_variants, variants_of

from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, const
from unspool.ir.types import F64, I64, Array

VECTOR, MATRIX = Array(F64, (None,)), Array(F64, (None, None))
PROGRAMS = int(os.environ.get("RANDOM_IR_PROGRAMS", 60))


@dataclass(frozen=True)
class Scope:
    """In a kernel an array is read, or added to, or has one element or row that is our own."""

    floats: tuple
    ints: tuple
    arrays: tuple
    counters: tuple = ()
    roles: dict | None = None
    depth: int = 0


class Generator(random.Random):
    def program(self, a, b, c, m, table, n, p):
        self.table, self.checks = table, 0
        # Half of the programs are like stencil code, so that their checks go and their loops fuse.
        self.grid = build.dim(a, 0) - 2 if self.random() < 0.5 else None
        floats = (const(F64, 0.5), const(F64, 1.25), const(F64, 0))
        scope = self.block(Scope(floats, (n, p), (a, b, c, m)), 5)
        ends = [build.load(array, [self.checked(0, array, 0)]) for array in scope.arrays[:2]]
        return [sum(scope.floats[1:], scope.floats[0]) + ends[0] * ends[1], *scope.ints]

    def block(self, scope, most=3):
        for _ in range(self.randint(1, most)):
            simple = [self.assign, self.assign, self.write, self.write, self.count, self.local]
            nested = [self.branch, self.loop, self.loop] + [self.kernel] * 3 * (scope.roles is None)
            if self.grid is not None and scope.roles is None:
                simple, nested = [self.kernel], [self.kernel, self.loop]
            scope = self.choice(simple + nested * (scope.depth < 3))(scope)
        return scope

    def checked(self, position, array, axis):
        self.checks += 1
        failure = nodes.Failure(IndexError, f"check {self.checks}: {{}} of {{}}")
        return build.index(build.i64(position), build.dim(array, axis), failure)

    def length(self, scope):
        return build.dim(self.choice(scope.arrays[:4]), 0)

    def integer(self, scope):
        if self.grid is not None and scope.counters:
            return self.choice(scope.counters[-2:] + scope.counters[-1:] * 3) + self.randint(0, 2)
        if not scope.counters or self.random() < 0.25:
            return self.choice([*scope.ints, *map(build.i64, (0, 0, 1, 2, -1))])
        i = self.choice(scope.counters + scope.counters[-1:])
        rare = [
            lambda: self.length(scope) - 1 - i,
            lambda: (i + self.randint(-1, 1)) % self.length(scope),
            lambda: ops.minimum(i + 3, self.length(scope) - 1),
            lambda: ops.maximum(i - scope.ints[1], 0),
            lambda: i // 2 + self.choice(scope.counters) // 2,
            lambda: build.load(self.table, [self.checked(i, self.table, 0)]),
        ]
        return self.choice(rare)() if self.random() < 0.25 else i + self.choice([0, 0, 1, 2, -1])

    def element(self, scope, *allowed):
        """An array that may be used in one of these ways, and checked indices into it."""
        roles = scope.roles or {}
        usable = [a for a in scope.arrays if roles.get(a, [None])[0] in (None, "own", *allowed)]
        array = self.choice(usable + [a for a in usable if a.array.rank == 2])
        wanted = [self.integer(scope) for _ in array.array.shape]
        if array in roles and roles[array][0] == "own":
            wanted[0] = roles[array][1]
        return array, [self.checked(i, array, axis) for axis, i in enumerate(wanted)]

    def number(self, scope):
        x, y = self.choice(scope.floats), build.load(*self.element(scope, "read"))
        return self.choice(
            [lambda: y, lambda: ops.sin(x * y), lambda: x * 0.5 + y, lambda: y * 0.5]
        )()

    def condition(self, scope):
        if self.random() < 0.3:
            return self.number(scope) < 0.83
        relation = self.choice([ops.lt, ops.le, ops.eq, ops.ne])
        return relation(self.integer(scope), self.choice([self.integer, self.length])(scope))

    def assign(self, scope):
        floats, which = list(scope.floats), self.randrange(3)
        if self.random() < 0.6:
            floats[which] += ops.sin(build.load(*self.element(scope, "read")))
        else:
            floats[which] = self.number(scope)
        return replace(scope, floats=tuple(floats))

    def count(self, scope):
        return replace(scope, ints=(scope.ints[0], scope.ints[1] + self.choice([1, -1, 0])))

    def write(self, scope):
        value = self.number(scope)
        for _ in range(self.randint(1, 3)):
            if self.random() < 0.5:
                build.store(*self.element(scope), value)
            else:
                build.add_to(*self.element(scope, "add"), self.choice([value, -value]))
        return scope

    def local(self, scope):
        shared = scope.roles is not None or self.random() < 0.3
        made = build.alloc(F64, [4 if shared else self.length(scope)], zeroed=True)
        return replace(scope, arrays=(*scope.arrays, made))

    def variables(self, scope):
        return (*scope.floats, *scope.ints, *scope.arrays[: 3 * (scope.roles is None)])

    def restored(self, scope, values):
        arrays = (*values[5:], *scope.arrays[len(values) - 5 :])
        return replace(scope, floats=tuple(values[:3]), ints=tuple(values[3:5]), arrays=arrays)

    def nested(self, scope):
        inner = self.block(replace(scope, depth=scope.depth + 1))
        if scope.roles is None and self.random() < 0.3:
            inner = replace(inner, arrays=(*self.sample(inner.arrays[:3], 3), *inner.arrays[3:]))
        return inner

    def branch(self, scope):
        arms = (lambda: self.variables(self.nested(scope)), lambda: self.variables(scope))
        return self.restored(scope, build.if_(self.condition(scope), *self.sample(arms, 2)))

    def limit(self, scope):
        if self.grid is not None:
            return self.grid
        usual = self.length(scope) - self.choice([0, 2, 2, 2])
        return self.choice([usual, usual, usual, scope.ints[0], build.i64(2), *scope.counters[:1]])

    def loop(self, scope):
        def trip(k, *carried):
            inner = self.nested(
                replace(self.restored(scope, carried), counters=(*scope.counters, k))
            )
            return self.condition(inner) if self.random() < 0.15 else FALSE, *self.variables(inner)

        return self.restored(scope, build.loop(self.limit(scope), self.variables(scope), trip)[1:])

    def kernel(self, scope):
        def iteration(i):
            kinds = ["read", "own", *self.choices(["read", "own", "add"], k=len(scope.arrays))]
            arrays = self.sample(scope.arrays, len(scope.arrays))
            roles = {
                a: (kind, i + self.randint(0, 1)) for a, kind in zip(arrays, kinds, strict=False)
            }
            floats = (const(F64, 0), *scope.floats[1:])
            inner = replace(scope, floats=floats, counters=(i,), roles=roles, depth=scope.depth + 1)
            return self.choice([self.nested, self.nested, self.loop])(inner).floats[:1]

        count, start = self.limit(scope), scope.floats[0]
        if self.random() < 0.25:
            (total,) = build.for_(count, [start], lambda i, total: [total + iteration(i)[0]])
        else:
            (total,) = build.parallel([count], iteration, [(ops.add, start)])
        return replace(scope, floats=(total, *scope.floats[1:]))


def arguments(rng, lengths, n, p):
    *vectors, rows = lengths
    arrays = [rng.uniform(0.5, 1.5, shape) for shape in (*vectors, (rows, rows))]
    return [*arrays, rng.integers(-2, 4, 6), n, p]


@pytest.mark.parametrize("batch", range(0, PROGRAMS, 20))
def test_optimising_changes_no_value_gradient_or_error(batch):
    for seed in range(batch, batch + 20):
        types = [VECTOR, VECTOR, VECTOR, MATRIX, Array(I64, (None,)), I64, I64]
        variants = variants_of(build.function("f", types, Generator(seed).program), range(4))
        rng = np.random.default_rng(seed)
        for lengths, n, p in [([5] * 4, 2, 1), ([4] * 4, 0, 0), (rng.integers(1, 7, 4), 3, -1)]:
            try:
                compare_variants(variants, arguments(rng, lengths, n, p))
            except Exception as error:
                error.add_note(f"seed {seed}, lengths {lengths}")
                raise
