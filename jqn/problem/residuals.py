"""The products with the Jacobian of a least-squares problem, as traced functions."""

import dataclasses
from typing import Any, Literal

import jax
from jax import Array

from jqn.tracing.closure import TracedFunction
from jqn.tracing.jaxprs import count_elements

type JacobianMode = Literal["forward", "reverse", "both"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Residuals:
    """The residuals r and their Jacobian J, as real arrays that a robust loss has weighted."""

    # From the leaves of x and of v to the arrays of r and of Jv. If `mode` is "reverse": from the
    # leaves of x and the arrays of u to the arrays of r and the leaves of Jᵀu.
    product: TracedFunction
    # It lacks this many last constants, which are those of the cost. A batch gathers them once.
    shared_count: int = dataclasses.field(metadata={"static": True})
    array_count: int = dataclasses.field(metadata={"static": True})
    mode: JacobianMode = dataclasses.field(metadata={"static": True})

    @property
    def types(self) -> list[Any]:
        return self.product.program.output_types[: self.array_count]

    @property
    def size(self) -> int:
        """The number of real residuals; an assumed one if it is symbolic."""
        return sum(count_elements(array.shape) for array in self.types)

    @property
    def exact_size(self) -> Any:
        return sum(array.size for array in self.types)

    def bind(self, cost: TracedFunction) -> TracedFunction:
        """`product`, with all its constants."""
        shared: list[Array] = cost.constants[len(cost.constants) - self.shared_count :]
        return dataclasses.replace(self.product, constants=self.product.constants + shared)
