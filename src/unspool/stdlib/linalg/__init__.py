"""`np.linalg`. A matrix of a small, fixed size stays in registers, and others use loops.

    stacks        the entry points, which map over stacks of matrices and choose a method
    matrices      determinant and solve, in registers
    elimination   determinant, solve and Cholesky, at any size
    factors       QR and `slogdet`, at any size
    jacobi        the iteration behind `eigh` and `svd`
    spectral      their derivative rule, also at repeated values

`spectral` is the only source of `ops.probe` and `ops.tangent`. The pass that resolves probes needs
the table of partial derivatives, and so is `unspool.ad.probes`.
"""

from unspool.stdlib.linalg import factors, stacks  # noqa: F401
