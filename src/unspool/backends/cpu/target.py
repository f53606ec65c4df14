"""What the code generator needs to know about a processor."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    register_bits: int
    registers: int
    has_mask_registers: bool  # With them come fast masked stores.
    has_masked_memory: bool  # Masked loads and stores of 32- and 64-bit elements.

    @property
    def has_fast_gathers(self) -> bool:
        """AMD's are microcoded, and lose to a load for each lane."""
        return self.has_mask_registers and not self.cpu.startswith("znver")

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")


def describe(triple: str, cpu: str, features: str) -> Target:
    """`features` is LLVM's list, such as "+avx2,-avx512f"."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= present:
        return Target(triple, cpu, features, 512, 32, True, True)
    if "avx2" in present:
        return Target(triple, cpu, features, 256, 16, False, True)
    return Target(triple, cpu, features, 128, 16 if triple.startswith("x86") else 32, False, False)


@cache
def native() -> Target:
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems name only the processor.
        features = ""
    return describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
