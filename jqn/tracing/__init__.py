"""Closure conversion, cache keys and jaxpr rewrites. The only user of `jax.extend`."""
