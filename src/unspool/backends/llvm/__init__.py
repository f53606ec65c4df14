"""Writing LLVM as text, for the CPU at any lane count and for CUDA at one lane.

code, flow              modules, functions, value numbering, and structured control flow
values, instructions    typed operands, and the instructions on them
primitives, lowering    the IR's primitives, checks and loops
toolchain, loader       optimising the text, and linking its object code into the process
emission                making object code on several threads
"""
