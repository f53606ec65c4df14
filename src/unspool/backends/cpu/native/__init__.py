"""The native runtime that all compiled functions of a process share. It too is written as LLVM."""
