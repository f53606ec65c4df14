"""What the back end needs to know about a processor."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from unspool.errors import SettingError

_ADDRESSES_PER_THREAD = (8 + 64) << 20  # Its stack, and the arena that glibc reserves for it.


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    register_bits: int
    has_mask_registers: bool  # With them come fast masked stores.
    has_masked_memory: bool  # Masked loads and stores of 32- and 64-bit elements.

    def gathers_fast(self, bits: int, lanes: int) -> bool:
        """Whether its gather instruction beats a load for each lane.

        AMD's are microcoded. So are many of Intel's, which take as long for 8 lanes as for 16.
        """
        per_instruction = min(lanes, self.register_bits // bits)
        return per_instruction >= 16 and self.has_mask_registers and "znver" not in self.cpu


def describe(triple: str, cpu: str, features: str) -> Target:
    """`features` is LLVM's list, such as "+avx2,-avx512f"."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= present:
        return Target(triple, cpu, features, 512, True, True)
    if "avx2" in present:
        return Target(triple, cpu, features, 256, False, True)
    return Target(triple, cpu, features, 128, False, False)


@cache
def host_target() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems name only the processor.
        features = ""
    return describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def thread_count() -> int:
    setting = os.environ.get("UNSPOOL_NUM_THREADS", "").strip()
    if setting and (not setting.isdecimal() or int(setting) < 1):
        raise SettingError(f"UNSPOOL_NUM_THREADS must be a positive integer, not {setting!r}")
    return min(int(setting) if setting else _usable_processors(), _threads_that_fit())


def _threads_that_fit() -> int:
    """Under `ulimit -v` threads may take a quarter of the address space."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return sys.maxsize if limit < 0 else 1 + limit // 4 // _ADDRESSES_PER_THREAD


def _usable_processors() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # A container's quota, if there is one.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, -(-quota // period))
    return count
