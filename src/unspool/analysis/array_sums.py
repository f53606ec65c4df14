"""Recognition of float32 sums of arrays that are not written as additions.

An *update* stores what an element held, plus terms. A variable of a loop is a sum if each new array
that it gets is an update of the one before, and nothing else reads those arrays.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations

from unspool.analysis.dependence import Dependences, apart
from unspool.analysis.first_terms import are_first_terms
from unspool.analysis.overwrites import Overwrites
from unspool.analysis.updates import only_combines
from unspool.ir import nodes, ops
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.traverse import definitions, walk


def updates(block: Block, old: Value, new: Value, known: Dependences) -> list[nodes.Access]:
    """The loads and stores of each `new[k] = old[k] + terms` that stands directly in `block`."""
    found: list[nodes.Access] = []
    loads: list[nodes.Load] = []
    for op in block.ops:
        if isinstance(op, nodes.Load) and op.array is old:
            loads.append(op)
        for write in walk([op]) if loads else ():
            if not (isinstance(write, nodes.Write) and write.array is new):
                continue
            met = [load for load in loads if not apart(load.indices, write.indices, known.forms)]
            loads = [load for load in loads if load not in met]
            is_paired = len(met) == 1 and _equal(met[0].indices, write.indices, known)
            is_plain = write is op and isinstance(op, nodes.Store)
            if is_paired and is_plain and only_combines(block, met[0].result, ops.add, write):
                found += met[0], write
    return found


def _equal(first: Sequence[Value], second: Sequence[Value], known: Dependences) -> bool:
    return [known.forms[value] for value in first] == [known.forms[value] for value in second]


class Lifetimes:
    """Where each array of a function is made and used."""

    def __init__(self, function: Function) -> None:
        self.definitions = definitions(function.body.ops)
        self.users: dict[Value, list[Op | Block]] = defaultdict(list)  # A block uses its yields.
        self._places: dict[Op | Block, tuple[int, Op | None]] = {}  # With the loop round each.
        self._visit(function.body, None)

    def _visit(self, block: Block, loop: Op | None) -> None:
        for op in block.ops:
            self._note(op, op.operands, loop)
            for inner in op.blocks:
                self._visit(inner, loop if isinstance(op, nodes.If) else op)
        self._note(block, block.yields, loop)

    def _note(self, user: Op | Block, values: Sequence[Value], loop: Op | None) -> None:
        self._places[user] = len(self._places), loop
        for value in values:
            if value.is_array:
                self.users[value].append(user)

    def is_handed_over(self, array: Value, heir: Op | Block, end: Op | Block) -> bool:
        """Whether `heir` gets the only handle to a new array, which has no use after `end`."""
        alloc = self.definitions.get(array)
        if (
            not isinstance(alloc, nodes.Alloc)
            or self._places[alloc][1] is not self._places[heir][1]
        ):
            return False
        others = list(self.users[array])
        others.remove(heir)
        return all(
            isinstance(user, nodes.Access | nodes.ArrayOp | nodes.Dim)
            and self._places[user][0] < self._places[end][0]
            for user in others
        )


class ArraySum:
    """Follows an array variable through a trip. If it `is_valid`, one array can hold the sum.

    The sum starts from the loop's operand. If that is a placeholder, as after `total = None`, it
    has a *late start*: what the arm of a branch yields for the first term.
    """

    def __init__(
        self, loop: nodes.Loop, carry: nodes.Carry, known: Dependences, lifetimes: Lifetimes
    ) -> None:
        self._loop, self.carry, self._known, self._lifetimes = loop, carry, known, lifetimes
        self.versions = {carry.param}  # The handles that it has within the loop.
        self.allocs: list[nodes.Alloc] = []  # Of the arrays that updates fill.
        self.updates: list[nodes.Access] = []
        self.late_starts: dict[Block, int] = {}  # For an arm, the place among its yields.
        self.starts: list[Value] = []
        self.owned: set[Value] = set()  # The starts that have no other name.
        self.model: nodes.Alloc  # One that has the sum's type and lengths.
        self._branches: dict[Block, nodes.If] = {}  # For the arm of each late start.
        self._additions: list[Op] = []
        self._uses = Counter([carry.next])  # Those that the sum accounts for.
        self.is_valid = self._follow(loop.body, carry.param) is carry.next and self._holds()

    def _follow(self, block: Block, total: Value) -> Value | None:
        """The array that the variable has after `block`."""
        for op in block.ops:
            if (after := self._step(op, total)) is None:
                return None
            self.versions.add(total := after)
        return total

    def _step(self, op: Op, total: Value) -> Value | None:
        if isinstance(op, nodes.If):
            return self._branch(op, total)
        if isinstance(op, nodes.Loop):
            carry = next((carry for carry in op.carries if carry.init is total), None)
            if carry is None:
                return total if self._follow(op.body, total) is total else None
            self.versions.add(carry.param)
            self._uses.update((carry.init, carry.next))
            return carry.result if self._follow(op.body, carry.param) is carry.next else None
        if isinstance(op, nodes.Retype) and op.operands[0] is total:
            self._uses[total] += 1
            return op.result
        if isinstance(op, nodes.Parallel):
            for new in self._known.footprint(op).written:
                if new is not total and self._fills(op, total, new):
                    return new
        for inner in walk([op]) if isinstance(op, nodes.Parallel) else [op]:
            if isinstance(inner, nodes.AddTo | nodes.ArrayOp) and total in inner.effects().adds:
                self._additions.append(op)
                self._uses[total] += 1
        return total

    def _branch(self, op: nodes.If, total: Value) -> Value | None:
        arms = [(arm, self._follow(arm, total)) for arm in op.blocks]
        place = next((arm.yields.index(end) for arm, end in arms if end in arm.yields), None)
        if place is None:
            return total if all(end is total for _, end in arms) else None
        for arm, end in arms:
            if arm.yields[place] is end:
                self._uses[arm.yields[place]] += 1
            elif end is total:
                self.late_starts[arm], self._branches[arm] = place, op
            else:
                return None
        return op.results[place]

    def _fills(self, kernel: nodes.Parallel, old: Value, new: Value) -> bool:
        """Whether `kernel` makes a new array by updates of `old`, at most one for each element."""
        alloc = self._lifetimes.definitions.get(new)
        if not isinstance(alloc, nodes.Alloc) or alloc.zeroed or new in self.versions:
            return False
        if new.array.rank != old.array.rank:
            return False
        found = updates(kernel.body, old, new, self._known)
        pairs = combinations((store.indices for store in found[1::2]), 2)
        is_once = all(apart(first, second, self._known.forms) for first, second in pairs)
        if not (found and is_once and self._known.owns(kernel, new)):
            return False
        self.allocs.append(alloc)
        self.updates += found
        self._uses.update(access.array for access in found)
        return True

    def _holds(self) -> bool:
        lifetimes, footprint = self._lifetimes, self._known.footprint(self._loop)
        if any(self._uses[handle] != len(lifetimes.users[handle]) for handle in self.versions):
            return False
        starts: dict[Op | Block, Value] = {
            arm: arm.yields[k] for arm, k in self.late_starts.items()
        }
        made = [*self.allocs, *map(lifetimes.definitions.get, starts.values())]
        if not (made and isinstance(model := made[0], nodes.Alloc)):
            return False
        self.model = model

        def fits(alloc: Op) -> bool:
            is_alike = alloc.result.type == model.result.type
            return is_alike and _equal(alloc.operands, model.operands, self._known)

        starts[self._loop] = self.carry.init
        self.starts = list(starts.values())
        for heir, start in starts.items():
            end = heir if isinstance(heir, Op) else self._branches[heir].blocks[-1]
            if lifetimes.is_handed_over(start, heir, end) and fits(lifetimes.definitions[start]):
                self.owned.add(start)
            elif self._is_empty(start):
                continue
            elif self._additions or self._changes(start, heir):
                return False  # Another name for the start would see that.
        return (
            footprint.inside.isdisjoint(model.operands)
            and footprint.inside.issuperset(alloc.result for alloc in self.allocs)
            and all(map(fits, self.allocs))
            and (not self.late_starts or self._starts_once())
        )

    def _changes(self, start: Value, heir: Op | Block) -> bool:
        overwrites = Overwrites([self._loop], self._known.aliases)
        if isinstance(heir, Op):
            return overwrites.since(heir, start)
        return overwrites.after(self._branches[heir], start)

    def _is_empty(self, array: Value) -> bool:
        return 0 in self._known.aliases.underlying(array).array.shape

    def _starts_once(self) -> bool:
        blank = self._lifetimes.definitions.get(self._known.aliases.underlying(self.carry.init))
        if not (isinstance(blank, nodes.Alloc) and blank.placeholder):
            return False
        return are_first_terms(self.late_starts, self._loop, [*self.updates, *self._additions])
