"""What Python's operations do to evaluated objects: calls, operators, indexing and iteration.

Work on numbers and arrays is passed on to the library.
"""
