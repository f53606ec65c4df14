"""Reading IR, and rebuilding it with changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from unspool.foreign import PythonCall
from unspool.ir import build, nodes
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, all_const, at, emit


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """Every operation in program order, each before those inside it."""
    pending = [iter(ops)]  # Nested generators would hand each operation up through every level.
    while pending:
        for op in pending[-1]:
            yield op
            if op.blocks:
                pending += [iter(block.ops) for block in reversed(op.blocks)]
                break
        else:
            pending.pop()


def callees(ops: Iterable[Op]) -> list[nodes.Callee]:
    """The callees that `ops` reach, directly or not, in the order of a breadth-first search."""
    found: dict[nodes.Callee, None] = {}
    bodies = [ops]
    for body in bodies:
        for op in walk(body):
            if isinstance(op, nodes.Call) and op.callee not in found:
                found[op.callee] = None
                bodies.append(op.callee.body.ops)
    return list(found)


def walk_module(ops: Sequence[Op]) -> Iterator[Op]:
    """Every operation of `ops`, and then of each callee that they reach, once."""
    yield from walk(ops)
    for callee in callees(ops):
        yield from walk(callee.body.ops)


def python_calls(function: Function) -> list[PythonCall]:
    """What its callbacks call."""
    everything = walk_module(function.body.ops)
    return list(dict.fromkeys(op.call for op in everything if isinstance(op, nodes.Callback)))


def outermost_loops(ops: Iterable[Op]) -> Iterator[nodes.Loop]:
    """The serial loops, at any depth, that no other serial loop of `ops` encloses."""
    for op in ops:
        if isinstance(op, nodes.Loop):
            yield op
        else:
            for block in op.blocks:
                yield from outermost_loops(block.ops)


def definitions(ops: Iterable[Op]) -> dict[Value, Op]:
    """The operation behind each result and each block parameter."""
    found: dict[Value, Op] = {}
    for op in walk(ops):
        for result in op.results:
            found[result] = op
        for block in op.blocks:
            found.update(dict.fromkeys(block.params, op))
    return found


def uses(op: Op) -> Iterator[Value]:
    """The operands and yields of `op` and of everything inside it."""
    for inner in walk([op]) if op.blocks else (op,):
        yield from inner.operands
        for block in inner.blocks:
            yield from block.yields


def captures(ops: Sequence[Op]) -> list[Value]:
    """What `ops` use and do not define, literals aside, in order of first use."""
    inside = definitions(ops)
    used = dict.fromkeys(value for op in ops for value in uses(op))
    return [value for value in used if value not in inside and not isinstance(value, Const)]


def block_captures(block: Block) -> list[Value]:
    """What `block` takes from around it."""
    return captures([Op(blocks=(block,))])


def edited(ops: Iterable[Op], change: Callable[[Op], Iterable[Op] | None]) -> tuple[Op, ...]:
    """Replace each operation by what `change` gives for it, or for None look inside it.

    Unlike a `Rewriter` this keeps the values, so what is known about them still holds.
    """
    result: list[Op] = []
    for op in ops:
        if (replacement := change(op)) is not None:
            result += replacement
        elif op.blocks:
            blocks = tuple(replace(block, ops=edited(block.ops, change)) for block in op.blocks)
            result.append(replace(op, blocks=blocks))
        else:
            result.append(op)
    return tuple(result)


def edited_module(function: Function, change: Callable[[Block], Block]) -> Function:
    """Replace the body of `function`, and that of each callee, by what `change` gives for it."""
    copies = {callee: nodes.Callee(callee.name) for callee in callees(function.body.ops)}

    def redirect(op: Op) -> list[Op] | None:
        return [replace(op, callee=copies[op.callee])] if isinstance(op, nodes.Call) else None

    def changed(body: Block) -> Block:
        body = change(body)
        return replace(body, ops=edited(body.ops, redirect))

    for callee, copy in copies.items():
        copy.body = changed(callee.body)
    return replace(function, body=changed(function.body))


class Rewriter:
    """Copies IR under fresh values. A pass overrides `rewrite` for the operations it changes.

    `self[value]` is the copy of an old value; values from outside the copied code stay as they are.
    """

    def __init__(self, mapping: Mapping[Value, Value] | None = None) -> None:
        self.mapping = dict(mapping or {})

    def __getitem__(self, value: Value) -> Value:
        return self.mapping.get(value, value)

    def map(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple([self.mapping.get(value, value) for value in values])

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self.mapping.update(zip(old, new, strict=True))

    def rewrite(self, op: Op) -> Sequence[Value]:
        """Emit what stands for `op`, and return what stands for its results."""
        return self.copy(op)

    def copy(self, op: Op) -> Sequence[Value]:
        operands = self.map(op.operands)
        if isinstance(op, Apply) and all_const(operands):
            return [op.primitive(*operands, to=op.result.scalar)]
        blocks = tuple(map(self.block, op.blocks)) if op.blocks else ()
        return emit(op.fresh(operands, blocks)).results

    def run(self, ops: Iterable[Op]) -> None:
        with at(None) as place:
            for op in place.each(ops):
                old, new = op.results, self.rewrite(op)
                if len(old) == 1 == len(new):
                    self.mapping[old[0]] = new[0]
                else:
                    self.bind(old, new)

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> tuple[Value, ...]:
        """Emit the operations of `block` here, and return its yields."""
        self.bind(block.params, arguments)
        self.run(block.ops)
        return self.map(block.yields)

    def block(self, block: Block) -> Block:
        return build.block(build.fresh(block.params), lambda *params: self.inline(block, params))

    def function(self, function: Function) -> Function:
        return replace(function, body=self.block(function.body))
