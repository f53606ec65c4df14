"""A function that waits to be compiled, and the variants in which it can be.

Its `key` says all that its code depends on, so the cache is asked before the optimiser is imported.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from unspool.backends import sites
from unspool.backends.protocol import Backend
from unspool.ir import nodes
from unspool.ir.core import Function, Op
from unspool.ir.printer import show
from unspool.ir.traverse import walk_module


@dataclass(frozen=True)
class Variant:
    """One of the ways to compile a stage. All give the same answer, or say that they cannot."""

    checkpointed: bool = False  # Never raises `HistoryOverflow`.
    optimistic: bool = False  # Has fewer bounds checks, but may raise `WrongAssumption` on entry.
    finite_slopes: bool = False  # Multiplies faster, but may raise `InfiniteSlope` at the end.
    few_arrays: bool = True  # Narrows the batches of a Jacobian to the bindings of a shader.
    for_gpu: bool = False  # Takes the methods that suit very many threads.
    barriers: bool = True  # Those of them that make a group's threads wait for each other too.
    list_rows: int = nodes.LIST_ROWS  # A list in a kernel raises `ListOverflow` beyond these.


@dataclass(frozen=True, eq=False)
class Stage:
    function: Function
    quiet: bool = False  # Whether it repeats a run whose prints the user has seen.
    past_kinks: ClassVar[bool] = True  # Whether second derivatives are as `ad.kinks` describes.

    @cached_property
    def operations(self) -> list[Op]:
        return list(walk_module(self.function.body.ops))

    @cached_property
    def key(self) -> str:
        """Also covers what the printed IR leaves out, but error messages show."""
        digest = hashlib.sha256(show(self.function).encode(errors="backslashreplace"))
        places: dict[object, int] = {}
        order = []
        for op in self.operations:
            order.append(places.setdefault(op.location, len(places)))
            if isinstance(op, nodes.Check | nodes.Index):
                order.append(places.setdefault(op.failure, len(places)))
        digest.update(ascii((list(places), order, self.quiet)).encode())
        return digest.hexdigest()

    @cached_property
    def prints(self) -> bool:
        return not self.quiet and any(isinstance(op, nodes.Print) for op in self.operations)

    @property
    def identity(self) -> tuple[object, ...]:
        """The key, and the objects of this process that its code refers to."""
        return self.key, *sites.referents(self.function).values()

    @cached_property
    def calls_back(self) -> bool:
        return any(isinstance(op, nodes.Callback) and not op.call.pure for op in self.operations)

    @cached_property
    def has_elastic_arrays(self) -> bool:
        return any(isinstance(op, nodes.Alloc) and op.elastic for op in self.operations)

    @property
    def reverses(self) -> bool:
        """Whether it can have a reverse sweep, and so keep history."""
        return any(map(nodes.may_reverse, self.operations))

    @property
    def memory(self) -> int | None:
        """The least of the budgets of the derivatives that it calls."""
        budgets = (op.memory for op in self.operations if isinstance(op, nodes.Derive))
        return min((budget for budget in budgets if budget is not None), default=None)

    def build(self, variant: Variant) -> Function:
        """Its IR, optimised and without `Call` or `Derive`."""
        from unspool import ad, passes

        roomy = passes.make_room_for_lists(self.function, variant.list_rows)
        function = ad.carry_out(
            replace(passes.issue_tickets(roomy), for_gpu=variant.for_gpu),
            variant.checkpointed,
            variant.optimistic,
            variant.few_arrays,
            self.past_kinks,
        )
        return passes.strip_prints(function) if self.quiet else function

    def finished(self, variant: Variant, backend: Backend | None = None) -> Function:
        """Its IR as a back end takes it."""
        from unspool import passes

        libraries = backend is not None and backend.has_libraries
        function = replace(self.build(variant), for_gpu=variant.for_gpu)
        function = passes.finish(function, variant.finite_slopes, libraries, variant.barriers)
        return replace(function, optimistic=variant.optimistic)
