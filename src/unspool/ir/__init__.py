"""The intermediate representation: typed SSA with regions, immutable once built."""
