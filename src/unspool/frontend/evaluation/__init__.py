"""The walk over the syntax tree. Start at `statements` and `expressions`."""
