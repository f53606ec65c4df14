"""The intermediate representation: typed SSA with regions, immutable once built.

types, core          types; values, blocks, functions, and the cursor that operations go to
ops, nodes           the scalar primitives, and all other operations
effects              the terms in which each of them declares its data flow and its effects
derivative_types     the types of a derivative's seeds and results
array_ops            the table of operations on whole arrays
special              what defines the primitives that NumPy lacks
build, traverse      writing IR; reading and rewriting it
shadows              rewriting it with a second value beside some, such as a tangent
notes                the decisions that `explain` reports
printer, verifier    showing it, and checking it
"""
