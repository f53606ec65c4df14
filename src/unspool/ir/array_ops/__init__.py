"""Operations on whole arrays, which keep their meaning through optimisation and differentiation.

windows      the parts of arrays that they work on
operation    what each must define, and how to emit one
routines     calls of BLAS and LAPACK, by which the CPU carries some of them out
contraction  the matrix product, and its generalisations
chunks       how a long serial walk is cut up for threads
trees        the scan over the many short chunks that a GPU needs
scan         running sums, products and extremes
ranking      the order of a stable sort, by `radix` sort or for a GPU by `merging`
compaction   the indices at which a mask is true
stockham     the FFT of one line, by one thread
butterflies  a pass of the FFT for a GPU, with a thread for each butterfly
bluestein    lengths with a large prime factor
fourier      the discrete Fourier transform

Defining an operation enters it in `ARRAY_OPERATIONS`. The factorisations are in `stdlib.linalg`.
"""

from unspool.ir.array_ops.compaction import Compaction
from unspool.ir.array_ops.contraction import Contraction
from unspool.ir.array_ops.fourier import Fourier
from unspool.ir.array_ops.operation import ARRAY_OPERATIONS, ArrayOperation, emit_body
from unspool.ir.array_ops.ranking import Ranking
from unspool.ir.array_ops.scan import Recurrence, Scan
from unspool.ir.array_ops.windows import Window, windows_of

__all__ = [
    "ARRAY_OPERATIONS",
    "ArrayOperation",
    "Compaction",
    "Contraction",
    "Fourier",
    "Ranking",
    "Recurrence",
    "Scan",
    "Window",
    "emit_body",
    "windows_of",
]
