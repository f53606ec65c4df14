"""Turning array operations into loops.

fission             takes products out of parallel loops first
fission_plan        says where it can
common_operations   runs an operation once where it is repeated
long_products       makes a scan of a long `np.prod`, for a GPU
complex_products    shares out long products of complex numbers, likewise
ordered_stores      shares out a long `y[indices] = values`, likewise
lowering            says when each becomes loops, and what is left to BLAS and LAPACK
tiling              makes the other products fast
split_sums          does so for a GPU
"""
