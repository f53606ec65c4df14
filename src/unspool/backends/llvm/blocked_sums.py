"""Float32 sums of an inner loop, kept in two parts so that a long one does not lose its digits."""

from __future__ import annotations

from collections.abc import Sequence

from unspool.backends.llvm import flow
from unspool.backends.llvm.values import Reg, literal, select

_BLOCK = 256  # Like terms this many stay right to 4e-6.


class BlockedSums:
    """The loop adds to its `parts` as before. Each full block of trips moves them on to totals."""

    def __init__(self, parts: Sequence[flow.Variable]) -> None:
        self.pairs = [(part, flow.variable(part.get())) for part in parts]
        for part in parts:
            part.set(literal(part.scalar, -0.0, part.lanes))

    def after_trip(self, done: Reg) -> None:
        if not self.pairs:
            return
        with flow.when((done & _BLOCK - 1).eq(0), rare=True):
            for part, total in self.pairs:
                old = total.get()
                new = old + part.get()
                total.set(new)
                # What the addition rounded off starts the next block. An infinity has none.
                lost = part.get() - (new - old)
                part.set(select((new - new).eq(0.0), lost, 0.0))

    def finish(self) -> None:
        for part, total in self.pairs:
            part.set(total.get() + part.get())
