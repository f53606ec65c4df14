"""Where objects come from and are kept: parameters, captures and each path's variables.

Start at `state`.
"""
