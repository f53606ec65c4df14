"""Loop fission with array expansion, which makes the products of all iterations one product.

    parallel(n) i:                      for each strip of the iterations:
        h = f(x[i])                         parallel i: h[i] = f(x[i])
        y = w @ h               ->          y = h @ w.T
        out[i] = g(y)                       parallel i: out[i] = g(y[i])

In a kernel a product is a plain nest of loops. Taken out, it is tiled or goes to BLAS, and so do
its derivatives. The strips bound the memory that the expanded arrays take. An FFT, which is a
product with a fixed matrix, is taken out likewise, and then keeps no history.

A loop around a product is interchanged with the parallel loop. For a branch around one, the
iterations that take each arm are listed, and become a parallel loop of their own.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from unspool.analysis.aliases import Aliases
from unspool.analysis.reductions import is_sum
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import (
    ArrayOperation,
    Compaction,
    Contraction,
    Fourier,
    Window,
    windows_of,
)
from unspool.ir.build import Values
from unspool.ir.core import FALSE, Block, Function, Op, Primitive, Value, at
from unspool.ir.notes import Note, Optimization
from unspool.ir.traverse import Rewriter, captures, walk
from unspool.ir.types import BOOL
from unspool.passes.array_lowering.fission_plan import (
    VIEWS,
    FissionPlan,
    is_arithmetic,
    is_product,
    plan_for,
)
from unspool.passes.editing import edit, empty_sum, noted, outermost_kernels
from unspool.passes.scalars.simplify import simplify

_ELEMENTS_PER_STRIP = 2**20
_FEWEST_PER_STRIP = 64  # Iterations. Fewer would not repay reading a shared matrix.
_ZERO, _ONE = build.i64(0), build.i64(1)


def batch_products(function: Function) -> Function:
    if not any(map(is_product, walk(outermost_kernels(function.body.ops)))):
        return function
    function = simplify(function)  # It finds the lengths of local arrays.
    aliases, notes = Aliases(function), list[Note]()
    kernels = outermost_kernels(function.body.ops)
    plans: dict[Op, FissionPlan | None] = {op: plan_for(op, aliases) for op in kernels}

    def change(op: Op) -> Sequence[Value] | None:
        if (plan := plans.get(op)) is None:
            return None
        batched = (cut for cut in plan.ops if cut in plan.cuts and not cut.blocks)
        notes.extend(Optimization.BATCHED.at(cut.location) for cut in batched)
        return _in_strips(plan)

    changed = noted(edit(function, change), notes)
    has_arms = any(plan.diverges(op) for plan in plans.values() if plan for op in plan.lifted)
    return batch_products(changed) if has_arms else changed


def _in_strips(plan: FissionPlan) -> Sequence[Value]:
    extent = build.product([ops.maximum(length, 0) for length in plan.loop.extents])
    height = ops.maximum(_ELEMENTS_PER_STRIP // ops.maximum(_row_size(plan), 1), _FEWEST_PER_STRIP)
    if plan.is_transposed:  # Rows that are an odd number of groups apart share no cache sets.
        height = height & -_FEWEST_PER_STRIP | _FEWEST_PER_STRIP

    def strip(number: Value, *totals: Value) -> Sequence[Value]:
        first = number * height
        count = ops.maximum(ops.minimum(height, extent - first), 0)
        return _Strip(plan, first, count).emit(totals)

    return build.for_((extent + height - 1) // height, plan.loop.inits, strip)


def _row_size(plan: FissionPlan) -> Value:
    """The elements that an iteration needs, leaving out arrays whose size a loop changes."""
    ahead, known = Rewriter(), set[Value]()

    def are_known(values: Iterable[Value]) -> bool:
        return all(value in known or value not in plan.inside for value in values)

    shapes: list[Sequence[Value]] = []
    for op in plan.ops:
        if is_arithmetic(op) and are_known(op.operands):
            known.update(op.results)
            _hoist(ahead, op)
        elif isinstance(op, nodes.ArrayOp) and op in plan.cuts:
            shapes += [window.shape for window in windows_of(op)[0] if plan.needs_copy(window)]
        elif isinstance(op, nodes.Alloc) and op.result in plan.expanded:
            shapes.append(op.operands)
    sizes = (build.product(_clamped(ahead, shape)) for shape in shapes if are_known(shape))
    return sum(sizes, _ZERO)


def _hoist(host: Rewriter, op: Op) -> None:
    if isinstance(op, nodes.Index):  # The check stays in the kernel.
        host.mapping[op.result] = ops.wrap(*host.map(op.operands))
    else:
        host.run([op])


def _clamped(host: Rewriter, lengths: Iterable[Value]) -> list[Value]:
    """A length is used here before it is checked."""
    return [ops.maximum(host[length], 0) for length in lengths]


class _Strip:
    """Emits `count` iterations from the `first` on.

    `host` has the uniform values, and `rows` the arrays that hold the expanded ones.
    """

    def __init__(self, plan: FissionPlan, first: Value, count: Value) -> None:
        self.plan, self.first, self.count = plan, first, count
        self.host, self.rows = Rewriter(), dict[Value, Value]()

    def emit(self, totals: Sequence[Value]) -> Sequence[Value]:
        loop = self.plan.loop
        reductions = list(zip(loop.reductions, totals, strict=True))
        yields = loop.body.yields
        return self.kernel(self.all_but_last(loop.body), lambda it: it.values(yields), reductions)

    def all_but_last(self, block: Block) -> Sequence[Op]:
        """Emit the block up to its last piece, which is returned."""
        for piece, cut in self.plan.pieces(block):
            kept = [op for op in piece if not self.moves_to_host(op)]
            with at((cut or self.plan.loop).location):
                if isinstance(cut, nodes.ArrayOp):
                    self.product(kept, cut)
                elif isinstance(cut, nodes.Loop):
                    self.serial_loop(kept, cut)
                elif isinstance(cut, nodes.If):
                    (self.divergent_if if self.plan.diverges(cut) else self.uniform_if)(kept, cut)
        return kept

    def moves_to_host(self, op: Op) -> bool:
        """Emit what the host does for `op`. Gives whether that is all."""
        expanded = [value for value in op.results if value in self.plan.expanded]
        if isinstance(op, nodes.Dim) and op.operands[0] in self.rows:
            self.host.mapping[op.result] = self.length(op)
        elif is_arithmetic(op) and self.plan.are_uniform(op.results):
            _hoist(self.host, op)
            return op.pure
        elif expanded and isinstance(op, nodes.Alloc):
            lengths, type = self.lengths(op.operands), op.result.array
            self.rows[op.result] = build.alloc(
                type.element, lengths, zeroed=op.zeroed, gradient=type.gradient, name=op.result.name
            )
        elif expanded and isinstance(op, nodes.Reshape):
            lengths = self.lengths(op.operands[1:])
            self.rows[op.result] = build.reshape(self.rows[op.operands[0]], lengths)
        elif expanded and isinstance(op, VIEWS):
            self.rows[op.result] = self.rows[op.operands[0]]
        else:
            self.rows.update({value: self.column(value) for value in expanded})
            return False
        return True

    def lengths(self, own: Iterable[Value]) -> Values:
        return self.plan.with_row(self.count, _clamped(self.host, own))

    def length(self, op: nodes.Dim) -> Value:
        return build.dim(self.rows[op.operands[0]], op.axis + (not self.plan.is_transposed))

    def new_stack(self, like: Window) -> Window:
        """Room for such a window in each iteration."""
        array = build.alloc(like.element, self.lengths(like.shape))
        return self.along_rows(Window.of(array, _clamped(self.host, like.shape)), array)

    def widened(self, window: Window, array: Value, row: Value) -> Window:
        """A window of one iteration's array, in that row of its expansion."""
        steps = tuple(self.plan.with_row(_ZERO, step) for step in window.steps)
        return Window(array, window.shape, self.plan.with_row(row, window.origin), steps)

    def along_rows(self, window: Window, array: Value) -> Window:
        """Likewise in all the rows, along a new first axis."""
        one, step = self.widened(window, array, _ZERO), [_ZERO] * len(window.origin)
        steps = (self.plan.with_row(_ONE, step), *one.steps)
        return Window(array, (self.count, *one.shape), one.origin, steps)

    def column(self, like: Value) -> Value:
        return build.alloc(like.scalar, [self.count], name=like.name)

    def kernel(
        self,
        piece: Sequence[Op],
        then: Callable[[_RowRewriter], Sequence[Value] | None],
        reductions: Sequence[tuple[Primitive, Value]] = (),
    ) -> Values:
        def body(row: Value) -> Sequence[Value] | None:
            iteration = _RowRewriter(self, row)
            iteration.piece(piece)
            return then(iteration)

        return build.parallel([self.count], body, reductions)

    def product(self, piece: Sequence[Op], op: nodes.ArrayOp) -> None:
        inputs, (output,) = windows_of(op)
        copies = {w: self.new_stack(w) for w in inputs if self.plan.needs_copy(w)}

        def gather(iteration: _RowRewriter) -> None:
            for window, copy in copies.items():
                iteration.values([window.array, *window.numbers])
                iteration.fill(copy.array, iteration.window(window))

        self.kernel(piece, gather)
        windows = [copies.get(w) or self.stacked(w) for w in (*inputs, output)]
        _on_stacks(op.operation, windows).emit(windows[:-1], windows[-1:])

    def stacked(self, window: Window) -> Window:
        """The windows of all the iterations, along a new first axis if they differ."""
        moves = list(map(self.plan.is_counter, window.origin))
        pairs = zip(moves, self.host.map(window.origin), strict=True)
        origin = tuple(self.first if is_moving else index for is_moving, index in pairs)
        shape, steps = self.host.map(window.shape), tuple(map(self.host.map, window.steps))
        array, step = self.host[window.array], tuple(build.i64(int(m)) for m in moves)
        if window.array in self.rows:
            return self.along_rows(Window(array, shape, origin, steps), self.rows[window.array])
        if not any(moves):
            return Window(array, shape, origin, steps)
        return Window(array, (self.count, *shape), origin, (step, *steps))

    def send(
        self,
        piece: Sequence[Op],
        pairs: Iterable[tuple[Value, Value]],
        sums: Sequence[tuple[Value, Value]] = (),
    ) -> list[Value]:
        """Emit a piece that ends by giving values to variables. Gives what the host passes on.

        Each of `sums` is a term, and a column that it is added to.
        """
        sent: list[Value] = []
        numbers: list[tuple[Value, Value]] = []
        shared: list[tuple[Value, Window]] = []
        for value, variable in pairs:
            if self.plan.are_uniform([variable]):
                sent.append(self.host[value])
            elif not value.is_array:
                sent.append(self.column(variable))
                numbers.append((value, sent[-1]))
            else:
                if (stack := self.rows.get(value)) is None:
                    whole = Window.of(self.host[value], build.shape(self.host[value]))
                    stack = build.alloc(whole.element, self.plan.with_row(self.count, whole.shape))
                    shared.append((stack, whole))
                shape = self.plan.with_row(None, variable.array.shape)
                sent.append(
                    build.retype(stack, replace(variable.array, shape=shape, strided=False))
                )

        def deliver(iteration: _RowRewriter) -> None:
            for write, entries in ((build.store, numbers), (build.add_to, sums)):
                for value, column in entries:
                    write(column, [iteration.row], *iteration.values([value]))
            for stack, whole in shared:
                iteration.fill(stack, whole)

        self.kernel(piece, deliver)
        return sent

    def receive(self, variables: Iterable[Value], given: Iterable[Value]) -> None:
        for variable, value in zip(variables, given, strict=True):
            home = self.host.mapping if self.plan.are_uniform([variable]) else self.rows
            home[variable] = value

    def serial_loop(self, piece: Sequence[Op], op: nodes.Loop) -> None:
        """A sum of floats stays in one column, where a long one is added in blocks."""
        carries = op.carries
        floats = (c for c in carries if not c.param.is_array and c.param.scalar.is_float)
        sums = [c for c in floats if c.param in self.plan.varying and is_sum(op, c)]
        others = [carry for carry in carries if carry not in sums]
        inits = self.send(piece, [(carry.init, carry.param) for carry in sums + others])
        terms = [(carry.next, column) for carry, column in zip(sums, inits, strict=False)]
        self.host.mapping.update({carry.param: empty_sum(carry.param) for carry in sums})

        def trip(*given: Value) -> Sequence[Value]:
            self.receive([op.counter, *(carry.param for carry in others)], given)
            pairs = [(carry.next, carry.param) for carry in others]
            return [FALSE, *self.send(self.all_but_last(op.body), pairs, terms)]

        trips, *finals = build.loop(self.host[op.limit], inits[len(sums) :], trip, op.descending)
        results = [carry.result for carry in sums + others]
        self.receive([op.trips, *results], [trips, *inits[: len(sums)], *finals])

    def uniform_if(self, piece: Sequence[Op], op: nodes.If) -> None:
        def arm(block: Block) -> Sequence[Value]:
            return self.send(self.all_but_last(block), zip(block.yields, op.results, strict=True))

        self.send(piece, ())
        then, otherwise = (partial(arm, block) for block in op.blocks)
        self.receive(op.results, build.if_(self.host[op.condition], then, otherwise))

    def divergent_if(self, piece: Sequence[Op], op: nodes.If) -> None:
        masks = [Window.new(BOOL, [self.count]) for _ in op.blocks]
        self.receive(op.results, map(self.column, op.results))

        def decide(iteration: _RowRewriter) -> None:
            (taken,) = iteration.values([op.condition])
            for mask, flag in zip(masks, (taken, ~taken), strict=True):
                mask.store([iteration.row], flag)

        def run(arm: Block, chosen: Window, place: Value) -> None:
            iteration = _RowRewriter(self, chosen.load([_ZERO, place]))
            iteration.values(captures(arm.ops))
            iteration.run(arm.ops)
            for result, value in zip(op.results, iteration.values(arm.yields), strict=True):
                build.store(self.rows[result], [iteration.row], value)

        self.kernel(piece, decide)
        for arm, mask in zip(op.blocks, masks, strict=True):
            if arm.ops or arm.yields:
                (chosen,) = Compaction()(mask)
                build.parallel(chosen.shape[1:], partial(run, arm, chosen))


def _on_stacks(product: ArrayOperation, windows: Sequence[Window]) -> ArrayOperation:
    """For these windows, some of which have gained a first axis."""
    if isinstance(product, Fourier):
        return replace(product, axes=tuple(axis + 1 for axis in product.axes))
    assert isinstance(product, Contraction)
    letter = next(c for c in string.ascii_letters if c not in product.subscripts)
    pairs = zip(windows, product.terms, strict=True)
    left, right, out = (letter * (len(w.shape) > len(term)) + term for w, term in pairs)
    return replace(product, subscripts=f"{left},{right}->{out}")


class _RowRewriter(Rewriter):
    """Copies code into a kernel, where each expanded array is one row of its expansion."""

    def __init__(self, strip: _Strip, row: Value) -> None:
        super().__init__(strip.host.mapping)
        self.strip, self.plan, self.rows, self.row = strip, strip.plan, strip.rows, row
        place, (outermost, *inner) = strip.first + row, self.plan.counters
        for counter, extent in zip(inner[::-1], self.plan.loop.extents[::-1], strict=False):
            place, self.mapping[counter] = place // extent, place % extent
        self.mapping[outermost] = place

    def values(self, wanted: Sequence[Value]) -> Values:
        """Those of earlier pieces are loaded, or worked out again."""
        for value in wanted:
            if value in self.mapping:
                continue
            if value in self.plan.repeatable:
                self.values(self.plan.inside[value].operands)
                self.run([self.plan.inside[value]])
            elif value in self.rows and not value.is_array:
                self.mapping[value] = build.load(self.rows[value], [self.row])
        return self.map(wanted)

    def piece(self, code: Sequence[Op]) -> None:
        self.values(captures(code))
        self.run(code)
        for value in (result for op in code for result in op.results if result in self.rows):
            build.store(self.rows[value], [self.row], self[value])

    def fill(self, stack: Value, source: Window) -> None:
        def element(*at: Value) -> None:
            build.store(stack, self.plan.with_row(self.row, at), source.load(at))

        build.parallel(source.shape, element)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.Dim) and op.operands[0] in self.rows:
            return [self.strip.length(op)]
        if isinstance(op, nodes.Access) and op.array in self.rows:
            indices = self.plan.with_row(self.row, op.indices)
            operands = (self.rows[op.array], *indices, *op.operands[len(indices) :])
            return self.copy(replace(op, operands=operands))
        if isinstance(op, nodes.ArrayOp):
            op.operation.emit(*(list(map(self.window, windows)) for windows in windows_of(op)))
            return ()
        return self.copy(op)

    def window(self, window: Window) -> Window:
        shape, origin, *steps = map(self.map, (window.shape, window.origin, *window.steps))
        own = Window(self[window.array], shape, origin, tuple(steps))
        if window.array not in self.rows:
            return own
        return self.strip.widened(own, self.rows[window.array], self.row)
