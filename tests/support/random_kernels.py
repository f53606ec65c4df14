"""Random kernels in IR. All their sums are of whole numbers, so any order gives the same result."""

import random

import numpy as np

from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, const
from unspool.ir.types import BOOL, F32, F64, I8, I16, I32, I64, U8, U32, U64, Array

FAILURE = nodes.Failure(IndexError, "{} of {}")
EDGES = [0, 1, -1, 2, 3, -5, 7, 300, 2**28, -(2**28), 2**31 - 1, -(2**31), 2**40, 2**63 - 9]
INTEGER_PRIMITIVES = [
    *[ops.add, ops.sub] * 4,
    *(ops.mul, ops.floordiv, ops.mod, ops.minimum, ops.maximum),
    *(ops.and_, ops.or_, ops.xor, ops.shl, ops.shr),
]
LENGTH, ROWS = 331, 5
INPUTS = [
    Array(I32, (None,)),
    Array(F32, (None, None)),
    Array(I16, (None, 3)),
    Array(F64, (None, None), strided=True),
    Array(BOOL, (None,)),
]


def arguments(seed):
    rng = np.random.default_rng(seed)
    return [
        rng.integers(-LENGTH, LENGTH, LENGTH).astype(np.int32),
        rng.integers(-40, 40, (ROWS, LENGTH)).astype(np.float32) / 4,
        rng.integers(-9, 9, (LENGTH, 3)).astype(np.int16),
        rng.integers(-9, 9, (LENGTH, ROWS)).astype(np.float64).T[:, ::-1],
        rng.random(LENGTH) < 0.5,
        int(rng.choice([1, 17, 100, LENGTH - 3])),
        int(rng.choice(EDGES)),
    ]


class _Body:
    def __init__(self, rng, inputs, sums, known):
        self.rng, self.inputs, self.sums, self.known = rng, inputs, sums, known
        self.locals = []

    def integer(self):
        if self.rng.random() < 0.2:
            return const(I64, self.rng.choice(EDGES))
        return self.known[-1 - int(self.rng.expovariate(0.25)) % len(self.known)]

    def condition(self):
        a, b = self.integer(), self.integer()
        if self.rng.random() < 0.4:
            return ops.ne(a & self.rng.choice([1, 5, 64]), 0)
        return self.rng.choice([ops.lt, ops.le, ops.eq, ops.ne])(a, b)

    def index(self, length):
        near = self.rng.choice(self.known[:4]) + self.rng.randint(-2, 2)
        i = self.rng.choice([near, near, -near, self.integer()])
        match self.rng.randrange(4):
            case 0:
                return ops.mod(i, length)
            case 1:
                return ops.minimum(ops.maximum(i, 0), length - 1)
        return build.index(ops.minimum(ops.maximum(i, -length), length - 1), length, FAILURE)

    def element(self, array):
        return [self.index(length) for length in build.shape(array)]

    def nested(self, extra, count, depth):
        inner = type(self)(self.rng, self.inputs, self.sums, [*self.known, *extra])
        inner.locals = list(self.locals)
        inner.run(count, depth + 1)
        return inner

    def run(self, count, depth=0):
        simple = [*[self.arithmetic] * 4, self.convert, self.load, self.load, self.add, self.local]
        for _ in range(count):
            step = self.rng.choice(simple + [self.branch, self.loop, self.taped] * (depth < 2))
            self.known += step(depth) or ()

    def arithmetic(self, _):
        if self.rng.random() < 0.15:
            return [ops.select(self.condition(), self.integer(), self.integer())]
        return [self.rng.choice(INTEGER_PRIMITIVES)(self.integer(), self.integer())]

    def convert(self, _):
        type = self.rng.choice([BOOL, I8, U8, I16, I32, U32, U64, F32, F64])
        value = build.cast(self.integer(), type)
        if type.is_float:
            value = value * self.rng.choice([0.5, -1.25, 1e9, float("nan")])
        elif type is not BOOL:
            value = self.rng.choice(INTEGER_PRIMITIVES)(value, build.cast(self.integer(), type))
        return [build.cast(value, I64)]

    def load(self, _):
        array = self.rng.choice(self.inputs + self.locals)
        return [build.cast(build.load(array, self.element(array)), I64)]

    def add(self, _):
        array = self.rng.choice(self.sums)
        term = build.cast(self.integer() & 3, array.array.element)
        build.add_to(array, self.element(array), term)

    def local(self, _):
        if not self.locals:
            self.locals.append(build.alloc(I64, [self.rng.choice([3, 2000])], zeroed=True))
        array = self.locals[0]
        self.rng.choice([build.store, build.add_to])(array, self.element(array), self.integer())

    def branch(self, depth):
        def arm():
            return [self.nested([], self.rng.randrange(4), depth).integer()]

        return build.if_(self.condition(), arm, arm)

    def limit(self):
        return self.rng.choice([self.integer() & 3, self.integer() % 5 - 1, self.known[0] & 9])

    def loop(self, depth):
        descending = self.rng.random() < 0.3

        def trip(k, a, total):
            inner = self.nested([a, k], 3, depth)
            stop = FALSE if descending or self.rng.random() < 0.5 else inner.condition()
            return stop, self.rng.choice([a + 1, inner.integer()]), total + inner.integer()

        return build.loop(self.limit(), [self.integer(), self.integer()], trip, descending)

    def taped(self, depth):
        """A loop that pushes in both arms of a branch, and its mirror."""
        choice, slots = nodes.Slot(), [nodes.Slot(), nodes.Slot()]

        def forward(k):
            inner = self.nested([k], 2, depth + 1)
            taken = inner.condition()
            arms = [lambda slot=slot: build.push(slot, [inner.integer()]) for slot in slots]
            build.if_(taken, *arms)
            build.push(choice, [taken])
            return [inner.condition() if self.rng.random() < 0.5 else FALSE]

        def backward(k, total):
            (taken,) = build.pop(choice, [FALSE])
            arms = [lambda slot=slot: build.pop(slot, [k]) for slot in slots]
            return [total * 3 + build.if_(taken, *arms)[0]]

        (trips,) = build.loop(self.limit(), [], forward)
        return build.for_(trips, [self.integer()], backward, descending=True)

    def trip_of_a_row(self, known, depth):
        inner = _WithoutLocals(self.rng, self.inputs, self.sums, [*self.known, *known])
        inner.run(4, depth + 1)
        return inner

    def row(self, depth):
        """A loop of uneven trips that only add terms, and perhaps its mirror."""
        position = ops.mod(self.known[1] + self.known[2] + self.integer(), LENGTH)
        here = build.cast(build.load(self.inputs[0], [position]), I64)
        limit = here % self.rng.choice([3, 7, 23, 70]) - self.rng.randrange(2)
        slot = nodes.Slot() if self.rng.random() < 0.5 else None
        combine = self.rng.choice([ops.add, ops.sub, ops.minimum, ops.maximum])
        type = self.rng.choice([I64, I16, U8])

        def forward(k, total, other):
            inner = self.trip_of_a_row([here + k, k], depth)
            if slot:
                build.push(slot, [inner.integer(), inner.condition()])
            return total + inner.integer(), combine(other, build.cast(inner.integer(), type))

        def backward(k, total):
            number, taken = build.pop(slot, [k, FALSE])
            inner = self.trip_of_a_row([k, number], depth)
            return build.if_(taken, lambda: [total + number * k], lambda: [total - inner.integer()])

        def both():
            total, other = build.for_(limit, [self.integer(), const(type, 5)], forward)
            totals = build.for_(limit, [total], backward, descending=True) if slot else [total]
            return [*totals, build.cast(other, I64)]

        if self.rng.random() < 0.6:
            return both()
        return build.if_(self.condition(), both, lambda: [here, limit])

    def tree_walk(self, depth):
        """A loop that pops nodes from a stack, and pushes one or two in some lanes."""
        stack = build.alloc(I64, [99])
        build.store(stack, [build.i64(0)], build.i64(1))

        def trip(k, height, a, total):
            node = build.load(stack, [height - 1])
            inner = _WithoutTapes(self.rng, self.inputs, self.sums, [*self.known, k, a, node])
            inner.locals = list(self.locals)
            inner.run(5, depth + 1)

            def push():
                first = 2 * node + self.rng.choice([0, 0, inner.integer() & 1])
                build.store(stack, [height - 1], first)
                build.store(stack, [height], first ^ 1)
                return [height + self.rng.choice([1, 1, inner.integer() & 1])]

            descends = (node < 24) & (inner.condition() | (node < 4))
            (height,) = build.if_(descends, push, lambda: [height - 1])
            stop = (height < 1) | (inner.condition() & ops.eq(node, 21))
            return stop, height, self.rng.choice([a + 1, inner.integer()]), total + inner.integer()

        limit = self.rng.choice([build.i64(nodes.ENDLESS), build.i64(30), self.integer() & 63])
        return build.loop(limit, [build.i64(1), self.integer(), self.integer()], trip)


class _WithoutTapes(_Body):
    """A loop that uses the tape does not run as packets."""

    taped = _Body.loop


class _WithoutLocals(_Body):
    """A loop that uses a local array is not packed."""

    local = _Body.load


def function(seed, with_rows=False, with_a_walk=False):
    rng = random.Random(seed)

    def program(*params):
        *inputs, count, edge = params
        extents = rng.choice([[count], [count], [build.i64(3), count], [count, build.i64(2)]])
        sums = [
            build.alloc(F32, [LENGTH], zeroed=True),
            build.alloc(I64, [ROWS, build.dim(inputs[0], 0)], zeroed=True),
            build.alloc(F64, [2], zeroed=True),
        ]
        out = build.alloc(rng.choice([I64, I16, F32, BOOL]), extents, zeroed=True)

        def iteration(*indices):
            body = _Body(rng, inputs, sums, [count, *indices, indices[-1], edge, indices[-1]])
            body.run(6 if with_rows or with_a_walk else 12)
            if with_a_walk:
                body.known += body.tree_walk(0)
            for _ in range(2 * with_rows):
                body.known += body.row(0)
            result = build.cast(body.known[-1], out.array.element)
            build.if_(body.condition(), lambda: build.store(out, indices, result))
            return sum(body.known[5:]), body.integer()

        reductions = [(ops.add, build.i64(1)), (rng.choice([ops.minimum, ops.maximum]), edge)]
        return (*build.parallel(extents, iteration, reductions), out, *sums)

    return build.function("random", [*INPUTS, I64, I64], program)
