"""What expressions stand for during tracing, and the services that the library is written with.

Start at `values`, then `views`, then `context`.
"""
