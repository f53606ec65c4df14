"""Helpers that are traced out of line, and called by `Call`. The others are traced in place.

outlining    lambda lifting: from a traced body to a callee that sees only its parameters
recursion    the signature and the result of a recursive helper, by a fixed point
signatures   arguments and results, with parameters in place of their IR values
sharing      one trace of a helper for all the sites that have one signature
literals     which literal arguments can be parameters
guesses      the interprocedural check of what tracing guessed about aliases
list_items   the same for the arrays that lists of run-time length copy
append_only  which of those lists only ever gain items
"""
