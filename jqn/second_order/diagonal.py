"""Estimating the Hessian's diagonal from a few products, for Jacobi preconditioning.

This is stochastic equilibration (Bradley and Murray, 2011): with v random and scaled by D^(−1/2),
D ← |Hv| D^(1/2). At a fixed point all rows of D^(−1/2) H D^(−1/2) have about the same norm.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqn.numerics import sharding, vectors
from jqn.numerics.scalars import maximum
from jqn.numerics.vectors import Operator, Vector

# Each earlier probe halves the error in the logarithm of a scale. These last ones are averaged.
_AVERAGED_PROBE_COUNT = 3


def estimate_diagonal(product: Operator, like: Vector, probe_count: Array | int) -> Vector:
    """About |Hᵢᵢ|. It is zero for a variable whose row of H is zero or not finite."""

    def apply_probe(index: Array, diagonal: Vector) -> Vector:
        roots = tuple(lax.sqrt(jnp.where(block > 0, block, 1)) for block in diagonal)
        image = product(vectors.map_blocks(lax.div, vectors.make_pseudorandom(like, index), roots))
        sample_count = (index + 1 + _AVERAGED_PROBE_COUNT - probe_count).astype(np.float32)
        weight = 1 / maximum(jnp.where(index < 2, 1, sample_count), 1)

        def update_block(old: Array, root: Array, y: Array) -> Array:
            new = vectors.scale_block(1 - weight, old) + vectors.scale_block(weight, abs(y) * root)
            return jnp.where((y == 0) | ~lax.is_finite(y), old, new)

        return vectors.map_blocks(update_block, diagonal, roots, image)

    start = sharding.mark_varying(vectors.full_like(like, 0), sharding.get_varying_axes(like))
    lower, upper, start = sharding.attach_mesh((np.int32(0), jnp.int32(probe_count), start))
    return lax.fori_loop(lower, upper, apply_probe, start)
