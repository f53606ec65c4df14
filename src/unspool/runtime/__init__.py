"""From a call in Python to a run on a device: arguments, derivations, the cache, dispatch."""
