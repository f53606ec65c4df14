"""Fits the buffers of one launch to the bindings that a device has."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from unspool.backends.gpu.shader.link import Binding
from unspool.backends.gpu.shader.translate import BufferUse


def arrange(
    buffers: Sequence[BufferUse], memories: Sequence[int], sizes: Sequence[int], limit: int
) -> tuple[Binding, ...]:
    """`memories[k]` is equal for buffers that are the same memory, which holds `sizes[k]` bytes.

    A driver may assume that bindings do not overlap unless all are read-only, so a written memory
    gets one. Past the limit, the smallest memories are packed, since packing copies them.
    """
    widths = [np.dtype(buffer["type"]).itemsize for buffer in buffers]
    written = {memory for memory, b in zip(memories, buffers, strict=True) if b["written"]}
    groups: dict[object, list[int]] = defaultdict(list)
    for k, memory in enumerate(memories):
        groups[(memory, widths[k]) if memory in written else k].append(k)

    apart = list(groups.values())
    packs: dict[int, list[int]] = defaultdict(list)
    while apart and len(apart) + len(packs) > limit:
        smallest = min(apart, key=lambda group: sizes[group[0]])
        apart.remove(smallest)
        packs[widths[smallest[0]]] += smallest

    def binding(group: list[int], packed: bool) -> Binding:
        return Binding(tuple(sorted(group)), any(memories[k] in written for k in group), packed)

    return (*(binding(g, False) for g in apart), *(binding(g, True) for g in packs.values()))
