"""The totals of `listed_sums`, and the code that moves an element to them and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Block, Value
from unspool.ir.types import F32, I32, I64, U32
from unspool.passes.editing import load_or_zero
from unspool.passes.loops.blocked_sums import compensated_add

# A link is one of these, or `_FIRST` plus the flat index of the next element.
_UNLISTED, _END, _FIRST = 0, 1, 2
_MOST = 2**31 - _FIRST  # Elements, and iterations that claim them.


class GpuOperations(NamedTuple):
    """Each emits one that only a GPU's back end has."""

    clean_up: Callable[[Values, Block], object]  # A kernel that runs even after an error.
    take: Callable[..., Value]  # Atomically load an element, and leave zero.
    claim: Callable[..., object]  # Atomically store the last operand, if the element is zero.


def new_list() -> Value:
    """An array that holds its first link."""
    head = build.alloc(I32, [1], name="head")
    build.store(head, [0], _END)
    return head


@dataclass(frozen=True)
class ListedTotals:
    """A total and a link for each element of `array`. Only a listed total has a value."""

    array: Value
    totals: Value
    links: Value
    exist: Value

    def is_listed(self, element: Sequence[Value]) -> Value:
        return ops.ne(build.load(self.links, element), _UNLISTED)

    def take(self, element: Sequence[Value]) -> Value:
        return build.load(self.array, element)

    def put_back(self, element: Sequence[Value], value: Value) -> None:
        """What is left of the value that was taken."""
        build.store(self.array, element, value)

    def move(self, element: Sequence[Value], head: Value) -> None:
        def enlist() -> None:
            flat = build.flat_index(element, build.shape(self.array))
            build.store(self.links, element, build.load(head, [0]))
            build.store(head, [0], build.cast(flat + _FIRST, I32))

        old = load_or_zero(is_listed := self.is_listed(element), self.totals, element)
        build.if_(~is_listed, enlist)
        total, lost = compensated_add(old, self.take(element))
        build.store(self.totals, element, total)
        self.put_back(element, lost)

    def add_back(self, element: Sequence[Value]) -> None:
        self.put_back(element, build.load(self.totals, element) + self.take(element))
        build.store(self.links, element, _UNLISTED)

    def element_at(self, flat: Value) -> Sequence[Value]:
        return build.unflatten(flat, lengths) if (lengths := build.shape(self.array)) else ()

    def add_list_back(self, head: Value) -> None:
        def follow(link: Value) -> list[Value]:
            element = self.element_at(build.cast(link, I64) - _FIRST)
            following = build.load(self.links, element)
            self.add_back(element)
            return [following]

        build.while_(lambda link: ops.ne(link, _END), [build.load(head, [0])], follow)

    def add_all_back(self, gpu: GpuOperations) -> None:
        """After a kernel in which a thread may have failed, and left its list."""

        def one(flat: Value) -> None:
            element = self.element_at(flat)
            build.if_(self.is_listed(element), partial(self.add_back, element))

        def launch() -> None:
            gpu.clean_up((build.product(build.shape(self.array)),), build.block([Value(I64)], one))

        build.if_(self.exist, launch)


@dataclass(frozen=True)
class _LocalTotals(ListedTotals):
    """The links are cleared at the first sample, which a short scatter never has."""

    cleared: Value  # A flag in an array.

    def move(self, element: Sequence[Value], head: Value) -> None:
        def clear() -> None:
            build.each(build.shape(self.links), lambda *e: build.store(self.links, e, 0), True)
            build.store(self.cleared, [0], 1)

        build.if_(ops.eq(build.load(self.cleared, [0]), 0), clear)
        super().move(element, head)


@dataclass(frozen=True)
class _ClaimedTotals(ListedTotals):
    """Other iterations may add to an element too. Only the first to sample it ever moves it."""

    owners: Value
    kernel: nodes.Repeat
    gpu: GpuOperations

    def take(self, element: Sequence[Value]) -> Value:
        return self.gpu.take(self.array, *element)

    def put_back(self, element: Sequence[Value], value: Value) -> None:
        build.add_to(self.array, element, value)

    def move(self, element: Sequence[Value], head: Value) -> None:
        own = build.cast(build.flat_index(self.kernel.counters, self.kernel.counts) + 1, U32)
        self.gpu.claim(self.owners, *element, own)
        is_own = ops.eq(build.load(self.owners, element), own)
        build.if_(is_own, partial(super().move, element, head))


def beside(local: nodes.Alloc) -> ListedTotals:
    """For an array that a thread has just made."""
    array, lengths = local.result, local.operands
    totals = build.alloc(F32, lengths, name=f"{array.name}_totals")
    links = build.alloc(I32, lengths, name=f"{array.name}_links")
    cleared = build.alloc(I32, [1], zeroed=True, name="cleared")
    return _LocalTotals(array, totals, links, build.product(lengths) <= _MOST, cleared)


def on_the_host(array: Value, wanted: Value) -> ListedTotals:
    """For an array whose elements threads are known to divide among them."""
    lengths = build.shape(array)
    exist = wanted & (build.product(lengths) <= _MOST)
    lengths = (*(ops.select(exist, n, 0) for n in lengths[:1]), *lengths[1:])
    totals = build.alloc(F32, lengths, name=f"{array.name}_totals")
    links = build.alloc(I32, lengths, zeroed=True, name=f"{array.name}_links")
    return ListedTotals(array, totals, links, exist)


def for_one_launch(
    array: Value, wanted: Value, kernel: nodes.Repeat, gpu: GpuOperations
) -> ListedTotals:
    """For an array whose elements the iterations of `kernel` may share."""
    plain = on_the_host(array, wanted & (build.product(kernel.counts) <= _MOST))
    owners = build.alloc(U32, build.shape(plain.links), zeroed=True, name=f"{array.name}_owners")
    return _ClaimedTotals(array, plain.totals, plain.links, plain.exist, owners, kernel, gpu)
