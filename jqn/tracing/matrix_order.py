"""The product RᵀX of a narrow R with a tall X, in the form that a CPU computes fastest.

It is the gradient of a linear model's weights, with X the data and R the residuals. As reverse mode
writes it, XLA's matrix library transposes X at every evaluation. These forms read X as it is, and
take as little as half the time.
"""

from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from jqn.tracing import jaxprs

_ROW_CONTRACTION = (((0,), (0,)), ((), ()))
# Transposing a wider R costs as much as it saves, and so does the extra kernel for a smaller X.
_MAX_NARROW_COLUMN_COUNT, _MIN_TALL_SIZE = 16, 2**16
# The kernel for a vector R adds the rows in order, so its rounding error grows with their number.
_MAX_FLOAT32_ROW_COUNT = 2**16


def reorder_products(jaxpr: Jaxpr) -> Jaxpr:
    return jaxprs.replace_equations(jaxpr, _reorder_product)


def _reorder_product(equation: JaxprEqn) -> JaxprEqn:
    if not _is_narrow_by_tall(equation):
        return equation
    options = {name: equation.params[name] for name in ("precision", "preferred_element_type")}

    @jax.jit
    def multiply(narrow: Array, tall: Array) -> Array:
        if narrow.ndim == 1:
            return lax.dot_general(tall, narrow, _ROW_CONTRACTION, **options)
        # The barriers keep XLA from folding the transposes on either side back into the product.
        transposed = lax.optimization_barrier(narrow.T)
        return lax.optimization_barrier(lax.dot(transposed, tall, **options))

    (call,) = jax.make_jaxpr(multiply)(*(operand.aval for operand in equation.invars)).eqns
    return call.replace(equation.invars, equation.outvars, source_info=equation.source_info)


def _is_narrow_by_tall(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    types: list[Any] = [operand.aval for operand in equation.invars]
    narrow, tall = types
    if equation.params["dimension_numbers"] != _ROW_CONTRACTION or tall.ndim != 2:
        return False
    if not all(operand.sharding.mesh.empty for operand in types):
        return False
    row_count, width = (jaxprs.count_elements([size]) for size in tall.shape)
    if narrow.ndim == 1:
        is_narrow = tall.dtype == np.float64 or row_count <= _MAX_FLOAT32_ROW_COUNT
    else:
        column_count = jaxprs.count_elements(narrow.shape[1:])
        is_narrow = narrow.ndim == 2 and column_count <= min(_MAX_NARROW_COLUMN_COUNT, width)
    return is_narrow and row_count * width >= _MIN_TALL_SIZE
