"""Automatic differentiation, from IR to IR. `nesting` removes each `Derive`, by way of:

    forward, reverse    the two modes, which share the one table in `partials`
    jacobian            many runs of either, on `batches` of seeds
    sparsity            the pattern of a sparse Jacobian, and `compression` its entries
    symmetry            reverse mode over reverse mode
    completion          what a `custom_gradient` lacks for forward mode and for higher orders

What those are made of:

    activity, taint     which values have a derivative, and which depend on its seeds
    extremes, winners   the one term that wins a minimum or maximum, in a parallel or serial loop
    norms, kinks        sums of squares under roots; second derivatives at those and at ties
    closures            the elements that an inner derivative captures
    marks               the library's rewrites, which run before either mode
    arrays, rules       whole-array helpers; making and using a `Custom`
"""

from unspool.ad.compression import compressed
from unspool.ad.forward import forward
from unspool.ad.nesting import carry_out
from unspool.ad.reverse import gradient, pullback
from unspool.ad.sparsity import dependence_graph

__all__ = ["carry_out", "compressed", "dependence_graph", "forward", "gradient", "pullback"]
