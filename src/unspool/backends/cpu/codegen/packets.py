"""Packet traversal: each trip of a tree walk is made by the lanes that are at one node.

Once the packets stay small, the lanes that are left finish one by one in scalar code.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from unspool.backends.cpu.codegen.group import Group, at, fold
from unspool.backends.cpu.codegen.vector import VectorEmitter
from unspool.backends.cpu.schedule.walks import TreeWalk
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import intrinsic, load, maximum, minimum, stack, store
from unspool.backends.llvm.values import Reg, i64, literal, offset
from unspool.ir import nodes
from unspool.ir.traverse import captures
from unspool.ir.types import I64

_BREAK_EVEN = 2  # A packet's trip takes as long as so many scalar ones.
_MOST_CREDIT = 16  # In scalar trips: what small packets may lose, after large ones have gained it.


class PacketEmitter(VectorEmitter):
    def loop(self, op: nodes.Loop) -> None:
        if op not in self.vectors.walks:
            super().loop(op)
            return
        # Lanes take turns, so each has its own counter.
        state = [flow.variable(literal(I64, 0, self.group.lanes))]
        state += [flow.variable(self.carried(carry.init, None)) for carry in op.carries]
        left = self._in_packets(op, state)
        so_far = [held.get() for held in state]
        finish = partial(self._one_by_one, op, left, so_far)
        self.bind(op.results, flow.if_(left.any(), finish, lambda: so_far))
        self.serial.sampler.after_loop(op)

    def _in_packets(self, op: nodes.Loop, state: list[flow.Variable]) -> Group:
        """Make trips for as long as that pays, and give the lanes that have more to make."""
        tree, limits = self.vectors.walks[op], self.register(op.limit)
        everyone = Group(self.group.target, self.group.lanes)
        entering = self.group.where(limits > 0)
        running = flow.variable(entering.mask)
        steps, depth, credit = (flow.variable(i64(start)) for start in (0, 0, _MOST_CREDIT))
        with flow.when(entering.any()), flow.loop() as leave_if:
            self.services.during_trip(i64(nodes.ENDLESS), steps.get())
            steps.set(steps.get() + 1)
            ready, before = everyone.where(running.get()), [held.get() for held in state]
            params = dict(zip(op.body.params, before, strict=True))
            depths = params[tree.depth]
            params[tree.depth] = deepest = _deepest(ready, depths, depth.get())
            depth.set(deepest)
            self.bind(list(params), list(params.values()))
            packet = self._trip(op, tree, ready.where(depths.eq(deepest)))
            with self.under(packet):
                after = [before[0] + 1, *(self.carried(c.next, None) for c in op.carries)]
                ends = self.register(op.stop)
            for held, new, old in zip(state, after, before, strict=True):
                held.set(packet.blend(new, old))
            if limits.number != nodes.ENDLESS:
                ends |= after[0].eq(limits)
            going = ready.where(~(packet.mask & ends))
            running.set(going.mask)
            gain = intrinsic("ctpop", packet.bits()) - _BREAK_EVEN
            credit.set(minimum(credit.get() + gain, _MOST_CREDIT))
            leave_if(~going.any() | (credit.get() < 0))
        self.services.after_loop(steps.get())
        return everyone.where(running.get())

    def _trip(self, op: nodes.Loop, tree: TreeWalk, level: Group) -> Group:
        """Make one for the lanes of `level` that have its first lane's node, and give those."""
        cut = op.body.ops.index(tree.top)
        with self.under(level):
            self.block(replace(op.body, ops=op.body.ops[:cut]))
            place = self.place(tree.top)
            tops, node = place.load(), load(place.element, place.exact(level.first()))
        self.bind(tree.top.results, [node])
        with self.under(packet := level.where(tops.eq(node))):
            self.block(replace(op.body, ops=op.body.ops[cut + 1 :]))
        return packet

    def _one_by_one(self, op: nodes.Loop, left: Group, state: list[Reg]) -> list[Reg]:
        serial, views = self.serial, dict(self.serial.views)
        pairs = [(stack(vector.lanes * vector.scalar.bytes), vector) for vector in state]
        for slot, vector in pairs:
            store(slot, vector)
        with left.each() as which:
            for value in captures([op]):
                if not value.is_array:
                    serial.regs[value] = at(self[value], which)
                elif (view := views[value]).interleaved:
                    serial.views[value] = replace(view, data=offset(view.data, view.element, which))
            cells = [(v.scalar, offset(slot, v.scalar, which)) for slot, v in pairs]
            finals = serial.trips_from(op, [load(*cell) for cell in cells])
            for (_, address), final in zip(cells, finals, strict=True):
                store(address, final)
            self.services.after_loop(finals[0])
        serial.views = views
        return [load(v.scalar, slot, v.lanes) for slot, v in pairs]


def _deepest(ready: Group, depths: Reg, last: Reg) -> Reg:
    """A branch guesses a step from the last, so that a trip need not wait for the one before."""

    def unless_it_is(guess: Reg, other: flow.Arm) -> list[Reg]:
        is_right = ready.any(depths.eq(guess)) & ~ready.any(depths > guess)
        return flow.if_(is_right, lambda: [guess], other)

    def greatest() -> list[Reg]:
        return [fold(maximum, ready.blend(depths, -(2**63)))]

    return unless_it_is(last - 1, lambda: unless_it_is(last + 1, greatest))[0]
