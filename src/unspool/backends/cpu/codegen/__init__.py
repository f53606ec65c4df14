"""Code generation: the LLVM that carries out a schedule. Start at `host`.

host, launch, kernel               the function, the start of a parallel loop, and its body
host_loops                         its serial loops, as functions of their own
coroutines                         a function that stops at a `Suspend` and resumes there
serial, vector, packing            operations in one lane, across lanes, and in uneven rows
packets                            tree walks, by the lanes that are at one node
group, arithmetic, permute         values across lanes, primitives on them, and moves among them
views, memory, accumulate          arrays, their elements, and additions to shared ones
accessors, runs, row_buffers       how lanes reach memory, and coalesced gathers and scatters
pieces                             indices that wrap or are clamped within a group
sparse_arrays                      taping and clearing arrays that are mostly zero
sampling                           looking for hot float32 elements
marker                             telling the profiler which line is running
routines                           calls of BLAS and LAPACK, and matrix products
services, outline                  calls to the runtime, and to elementary functions
"""
