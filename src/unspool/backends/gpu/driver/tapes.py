"""How many threads a kernel with a tape runs, and how much room each gets.

Trip counts are not known before a kernel runs, so a tape starts small. When it fills, the whole
call starts again with more room, since atomics of the kernel have already landed; the room that
proved enough is remembered for later calls.
"""

from __future__ import annotations

from dataclasses import dataclass

from unspool.backends.gpu.device import Limits
from unspool.backends.gpu.kernel import GROUP_SIZE
from unspool.backends.gpu.words import WORD_BYTES
from unspool.errors import HistoryOverflow

_FIRST_WORDS = 2**18  # What all threads together start with, if the budget allows it.
_LEAST_WORDS = 256
_GROWTH = 4
_OCCUPANCY = 8  # Checkpointing is cheaper than leaving all but one thread in this many idle.


class TapeTooShort(Exception):
    """A tape or a stack was too short, and has been given more room."""


@dataclass(frozen=True)
class Layout:
    threads: int
    tape: int = 0  # Its number.
    room: int = 0  # Words for each thread.
    budget: int = 0  # Bytes for each thread.


class Tape:
    """What has been learned about the tape of one kernel."""

    def __init__(self, number: int, checkpointed: bool, limits: Limits) -> None:
        self.number, self.checkpointed, self.limits = number, checkpointed, limits
        self.needed = _LEAST_WORDS
        self.reserve = _LEAST_WORDS  # For the least history, which may come on top of a budget.

    def layout(self, threads: int, allowance: int) -> Layout:
        """Share `allowance` bytes among at most `threads` threads."""
        most = self.limits.buffer_bytes // WORD_BYTES
        words = min(max(allowance, 0) // WORD_BYTES, most)
        if self.checkpointed:
            if self.reserve > most:
                raise MemoryError(
                    f"the least history of one iteration is over this device's limit of "
                    f"{self.limits.buffer_bytes:,} bytes for one buffer\n"
                    'hint: shorten the loop, or use device="cpu"'
                )
            threads = min(
                threads, max(words // (2 * self.reserve), GROUP_SIZE), most // self.reserve
            )
            budget = max(words // threads - self.reserve, 0)
            ceiling = budget + self.reserve
        else:
            fewest = min(threads, max(self.limits.threads // _OCCUPANCY, 1))
            threads = min(threads, max(words // self.needed, fewest))
            ceiling, budget = words // threads, words // fewest
        room = min(max(self.needed, _FIRST_WORDS // threads), ceiling)
        return Layout(threads, self.number, room, budget * WORD_BYTES)

    def filled(self, room: int, budget: int) -> Exception:
        """What to raise now that a thread with this room and budget has run out."""
        budget //= WORD_BYTES
        if not self.checkpointed and room >= budget:
            return HistoryOverflow()
        if self.checkpointed and room >= budget + self.reserve:
            most = self.limits.buffer_bytes // WORD_BYTES
            self.reserve = min(self.reserve * _GROWTH, max(most, self.reserve + 1))
        self.needed = max(self.needed, room * _GROWTH)
        return TapeTooShort()
