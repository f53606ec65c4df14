"""What all GPU back ends share: the lowering to kernels, the host driver and device arrays."""
