"""What `unspool.torch` and `unspool.jax` are built from."""
