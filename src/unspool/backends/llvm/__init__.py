"""Writing LLVM as text, for the CPU at any lane count and for CUDA at one lane."""
