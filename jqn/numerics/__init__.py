"""Block vectors, pytree packing, sharding, machine precision and the CG recurrence."""
