"""The machine precision of a problem whose value and variables may differ in dtype."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jqn.numerics.vectors import Vector

# The rounding error to expect in a computed value of f, in units of its last place.
VALUE_ERROR_ULPS = 4


def get_eps(vector: Vector) -> float:
    """The machine epsilon of the least precise block."""
    return max(float(jnp.finfo(block.dtype).eps) for block in vector)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MachinePrecision:
    """The machine epsilons of the value, and of the most and the least precise variable.

    A variable counts as no more precise than the value, since a float32 loss of float64
    parameters has been computed in float32.
    """

    value_eps: float
    min_eps: float
    max_eps: float

    @classmethod
    def from_dtypes(cls, value_dtype: Any, variable_dtypes: Iterable[Any]) -> MachinePrecision:
        value_eps = float(jnp.finfo(value_dtype).eps)
        epsilons = [max(value_eps, float(jnp.finfo(dtype).eps)) for dtype in variable_dtypes]
        return cls(value_eps=value_eps, min_eps=min(epsilons), max_eps=max(epsilons))

    @property
    def is_mixed(self) -> bool:
        return self.min_eps < self.max_eps

    @property
    def is_narrow(self) -> bool:
        """Whether no variable has the precision of float64."""
        return self.min_eps > float(jnp.finfo(jnp.float64).eps)

    @property
    def arithmetic_eps(self) -> float:
        """That of sums and products, which are at least float32 for half-precision variables."""
        return min(self.max_eps, float(jnp.finfo(jnp.float32).eps))

    @property
    def local_step(self) -> float:
        """A relative distance far above rounding, over which a smooth loss is quadratic."""
        return self.max_eps ** (1 / 3)

    @property
    def min_secant_step(self) -> float:
        """The shortest relative step whose gradient difference is more than rounding error."""
        return 1e-12 + 4 * self.min_eps

    @property
    def step_tolerance(self) -> float:
        """The relative accuracy of x under the default rule: 1e-8, or 100 ulps in float32."""
        if self.min_eps > float(jnp.finfo(jnp.float32).eps):
            return self.min_eps / 2  # half precision has no digits to spare
        return 1e-8 + min(100 * self.min_eps, self.min_eps ** (2 / 3))
