"""The GPU back ends: one lowering and one host driver, for CUDA and for shaders.

kernel, words, device    what the parts agree on: a kernel, how scalars are laid out, a GPU
lower                    from a function to kernels and a manifest
driver                   runs a manifest on a device
cuda, shader             each translates a kernel, and provides a device
"""
