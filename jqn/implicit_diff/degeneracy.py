"""The point at which to linearize a loss whose Hessian may vanish at its minimizer.

At x = t, both H and ∂g/∂t of (x − t)⁴ are zero, as they are for a variable that the loss ignores.
At any other x their ratio is the derivative. So a variable whose gradient is exactly zero is moved
by no more than the error that any solution has. That changes nothing if the loss ignores it.
"""

import jax.numpy as jnp
from jax import Array, lax

from jqn.numerics import sharding, vectors
from jqn.numerics.precision import MachinePrecision
from jqn.numerics.vectors import Operator, Vector
from jqn.problem.point import Point

# A variable with curvature moves by only this many ulps, since H may be ill-conditioned.
_OFFSET_ULPS = 4
# A zero moves by the least normal number to this power, so that its square is in range.
_MIN_OFFSET_EXPONENT = 1 / 3


def compute_offset(point: Point, hessian_product: Operator, precision: MachinePrecision) -> Vector:
    """The displacement from `point.x`, in its dtypes."""
    noise = vectors.make_pseudorandom(vectors.promote(point.x), 0)
    noise = sharding.mark_varying(noise, sharding.get_varying_axes(point.x))
    fallback = jnp.where(point.x_norm > 0, point.x_norm, 1)

    def compute_block(x: Array, grad: Array, noise: Array, image: Array) -> Array:
        size, limits = abs(vectors.promote_block(x)), jnp.finfo(noise.dtype)
        # A zero row of H stays zero unless the offset survives the rounding inside the loss.
        without_curvature = precision.step_tolerance * jnp.where(size > 0, size, fallback)
        # Half precision has no digits to spare, so its offset rounds to zero.
        with_curvature = _OFFSET_ULPS * float(limits.eps) * size
        with_curvature += float(limits.tiny) ** _MIN_OFFSET_EXPONENT
        length = jnp.where(image == 0, without_curvature, with_curvature)
        return jnp.where(grad == 0, noise * length, 0).astype(x.dtype)

    blocks = point.x, point.grad, noise, hessian_product(noise)
    return lax.stop_gradient(vectors.map_blocks(compute_block, *blocks))
