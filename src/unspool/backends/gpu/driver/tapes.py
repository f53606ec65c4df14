"""What a call learns when a kernel's tape fills.

The host sizes a tape from trip counts, and guesses those that only the kernel can know. Until a
call has shown that a guess is enough, its launch is a *trial*: the host waits for it, and if the
tape has filled, restores what it wrote and launches it again with more room. If a tape fills at any
other time, the host has run ahead, and the whole call starts again.
"""

from __future__ import annotations

from unspool.backends.gpu.device import Limits
from unspool.backends.gpu.driver.records import TapeSizes, mirror
from unspool.backends.gpu.kernel import SCRATCH_WORDS
from unspool.backends.gpu.words import WORD_BYTES
from unspool.errors import HistoryOverflow

_SizeFields = mirror(TapeSizes)
_FIRST_RESERVE = 256
_GROWTH = 4


class TapeTooShort(Exception):
    """A tape or a stack was too short, and has been given more room."""


def most_words(limits: Limits) -> int:
    return min(limits.buffer_bytes // WORD_BYTES, SCRATCH_WORDS)


class Tapes:
    """One for the serial kernels together, and then one for each kernel."""

    def __init__(self, kernels: int, checkpointed: bool) -> None:
        self.checkpointed = checkpointed
        first = _SizeFields(needed=1, reserve=_FIRST_RESERVE)
        self.sizes = (_SizeFields * (1 + kernels))(*[first] * (1 + kernels))

    def filled(self, number: int, room: int, budget: int, limits: Limits) -> Exception:
        """What to raise now that a thread with this room and budget has run out."""
        tape, most = self.sizes[number], most_words(limits)
        budget //= WORD_BYTES
        if not self.checkpointed and room >= budget:
            return HistoryOverflow()
        if self.checkpointed and room >= budget + tape.reserve:
            if tape.reserve >= most:
                return MemoryError(
                    f"the least history of one iteration is over this device's limit of "
                    f"{most * WORD_BYTES:,} bytes for one buffer\n"
                    'hint: shorten the loop, or use device="cpu"'
                )
            tape.reserve = min(tape.reserve * _GROWTH, most)
        tape.needed = max(tape.needed, room * _GROWTH)
        return TapeTooShort()
