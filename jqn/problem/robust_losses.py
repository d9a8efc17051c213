"""The cost of a residual r under a robust loss: ½ C² ρ(|r|² / C²), where C is `f_scale`."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

type LossName = Literal["linear", "huber", "soft_l1", "cauchy", "arctan"]

RHO_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda z: z,
    "huber": lambda z: jnp.where(z <= 1, z, 2 * lax.sqrt(jnp.where(z <= 1, 1, z)) - 1),
    "soft_l1": lambda z: 2 * lax.expm1(0.5 * lax.log1p(z)),  # 2(√(1 + z) − 1), without cancellation
    "cauchy": lax.log1p,
    "arctan": lax.atan,
}


@dataclasses.dataclass(frozen=True)
class RobustLoss:
    name: str
    # A residual's weight in JᵀJ is ρ' + 2zρ'', the cost's second derivative (Triggs and others,
    # 2000). Otherwise it is ρ', for which the model bounds the cost of a linear fit from above.
    weighs_by_curvature: bool = False

    def compute_costs(self, residuals: Array, f_scale: Array) -> Array:
        # XLA would compute r again for each component of Jᵀr, with other rounding errors. Unlike an
        # error that all components share, those are amplified by the squared condition number.
        residuals = lax.optimization_barrier(residuals)
        if self.name == "linear":
            return 0.5 * _compute_squared_moduli(residuals)
        scale = f_scale.astype(residuals.real.dtype)
        rho = RHO_FUNCTIONS[self.name](_compute_squared_moduli(residuals / scale))
        # A traced `f_scale` cannot raise, so an invalid one makes the cost NaN.
        return jnp.where(scale > 0, 0.5 * scale * scale, jnp.nan) * rho

    def apply_weights(self, array: Array, residuals: Array, f_scale: Array) -> Array:
        """`array` times the square root of each residual's weight."""
        if self.name == "linear":
            return array
        z = _compute_squared_moduli(residuals / f_scale.astype(residuals.real.dtype))
        first_derivative = _differentiate(RHO_FUNCTIONS[self.name])
        weights = first_derivative(z)
        if self.weighs_by_curvature:
            weights += 2 * z * _differentiate(first_derivative)(z)
            # What is left of an outlier's weight is negative, or rounding error.
            weights = jnp.where(weights > 16 * jnp.finfo(z.dtype).eps, weights, 0)
        return lax.sqrt(weights) * array


def _compute_squared_moduli(array: Array) -> Array:
    if jnp.iscomplexobj(array):
        return lax.square(array.real) + lax.square(array.imag)
    return lax.square(array)


def _differentiate(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda z: jax.jvp(function, (z,), (jnp.ones_like(z),))[1]
