"""The native runtime that all compiled functions of a process share. It too is written as LLVM.

system, platforms                     what routines are built from, and each system's services
calls, contexts, python               a call, the state of its threads, and calls to and from Python
threads, jobs                         the thread pool, and how a parallel loop is cut up for it
privatization, hot_elements, spills   additions to shared arrays, and their accuracy in float32
buffers, arrays                       the memory pool, and reference-counted arrays
tapes, histories                      the tape, and what a suspended call leaves
sparse_history                        arrays on the tape that are mostly zero
libraries                             calling BLAS and LAPACK
product_jobs, gemm, small_products    matrix products: across threads, one block, and without BLAS
"""
