"""Loop-invariant code motion."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from unspool.analysis.dependence import Dependences
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Apply, Block, Function, Op, Value, at, collect
from unspool.passes.editing import in_bounds, load_or_zero, rename


def hoist_invariants(function: Function) -> Function:
    """Move what every trip would compute alike to before the outermost loop where that is so.

    loop(n) k:                          check(n <= 0 or i < len(w))
        check(i < len(w))        ->     e = exp(w[i] if 0 <= i < len(w) else 0)
        use(exp(w[i]), k)               loop(n) k: use(e, k)

    A load brings its own test, since the loop may have no trips. It never leaves its kernel:
    on a GPU the host cannot read the array.
    """
    hoister = _Hoister(function)
    body = hoister.block(None, function.body)
    return rename(replace(function, body=body), hoister.renamed) if hoister.moved else function


@dataclass
class _OpenBlock:
    """A block that is being rebuilt."""

    owner: Op | None
    ops: list[Op] = field(default_factory=list)
    observable: bool = False  # Whether it has already done something that must precede an error.


class _Hoister:
    def __init__(self, function: Function) -> None:
        self.known = Dependences(function)
        self.frames: list[_OpenBlock] = []
        self.depths: dict[Value, int] = {}
        self.renamed: dict[Value, Value] = {}
        self.moved = False

    def block(self, owner: Op | None, block: Block) -> Block:
        self.depths.update(dict.fromkeys(block.params, len(self.frames)))
        self.frames.append(frame := _OpenBlock(owner))
        for op in block.ops:
            if op.blocks:
                op = replace(op, blocks=tuple(self.block(op, inner) for inner in op.blocks))
            self.place(op, len(self.frames) - 1)
        self.frames.pop()
        if self.frames:
            may_not_end = isinstance(owner, nodes.Loop) and owner.stop is not FALSE
            self.frames[-1].observable |= frame.observable or may_not_end
        return replace(block, ops=tuple(frame.ops))

    def place(self, op: Op, depth: int) -> None:
        """Put `op` at the end of the frame at `depth`, or further out."""
        if isinstance(op, Apply | nodes.Dim | nodes.Retype):
            target = self.outermost(op, depth)
            self.moved |= target < depth
            self.append([op], target)
        elif isinstance(op, nodes.Load) and (target := self.outermost(op, depth)) < depth:
            self.hoist_load(op, target)
        elif isinstance(op, nodes.Check | nodes.Index) and self.outermost(op, depth) < depth:
            self.hoist_check(op, depth)
        else:
            self.append([op], depth)

    def append(self, ops: list[Op], depth: int) -> None:
        frame = self.frames[depth]
        for op in ops:
            frame.ops.append(op)
            frame.observable |= op.effects().is_observable
            self.depths.update(dict.fromkeys(op.results, depth))

    def outermost(self, op: Op, depth: int) -> int:
        floor = max((self.depths.get(value, 0) for value in op.operands), default=0)
        target = depth
        for inner in range(depth, floor, -1):
            owner = self.frames[inner].owner
            if isinstance(owner, nodes.Repeat):
                if isinstance(op, nodes.Load) and not self.can_load_before(op, owner):
                    break
                target = inner - 1
            elif not isinstance(owner, nodes.If):
                break
        return target

    def can_load_before(self, load: nodes.Load, loop: nodes.Repeat) -> bool:
        known, array = self.known, load.array
        if isinstance(loop, nodes.Parallel) or known.footprint(loop).may_write(array):
            return False
        # A load that the program would not have made must not meet another iteration's write.
        kernels = [frame.owner for frame in self.frames if isinstance(frame.owner, nodes.Parallel)]
        return all(known.owns(k, array) or not known.footprint(k).may_write(array) for k in kernels)

    def stand_in(self, old: Value, new: Value) -> None:
        self.renamed[old] = new
        self.depths[old] = self.depths.get(new, 0)
        self.moved = True

    def hoist_load(self, op: nodes.Load, target: int) -> None:
        with at(op.location), collect() as emitted:
            value = load_or_zero(in_bounds(op.array, op.indices), op.array, op.indices)
        self.append(emitted, target)
        self.stand_in(op.result, value)

    def hoist_check(self, op: nodes.Check | nodes.Index, depth: int) -> None:
        frame = self.frames[depth]
        if isinstance(op, nodes.Index):
            with at(op.location), collect() as emitted:
                position = ops.wrap(*op.operands)
            for each in emitted:
                self.place(each, depth)
            self.stand_in(op.result, position)
        if frame.observable or not isinstance(frame.owner, nodes.Repeat):
            self.append([replace(op, results=build.fresh(op.results))], depth)
            return
        with at(op.location), collect() as emitted:
            _check_unless_empty(op, frame.owner)
        self.moved = True
        for each in emitted:
            self.place(each, depth - 1)


def _check_unless_empty(op: nodes.Check | nodes.Index, loop: nodes.Repeat) -> None:
    if isinstance(op, nodes.Index):
        position, length = details = op.operands
        holds = (-length <= position) & (position < length)
    else:
        holds, details = op.operands[0], op.operands[1:]
    for count in loop.counts:
        holds = holds | (count <= 0)
    build.check(holds, op.failure, *details)
