"""Which form of Levenberg–Marquardt suits a problem of m residuals and n variables."""

import jax

from jqn.gauss_newton.factored import FactoredLevenbergMarquardt
from jqn.gauss_newton.jacobian import Jacobian
from jqn.gauss_newton.matrix_free import MatrixFreeLevenbergMarquardt
from jqn.gauss_newton.method import LevenbergMarquardt
from jqn.gauss_newton.normal_equations import DenseLevenbergMarquardt
from jqn.numerics import sharding, vectors
from jqn.problem.box import BoxConstraints
from jqn.problem.objective import Objective

# Up to this many variables, a factorization without LAPACK costs little beside the Jacobian.
_MAX_FACTORED_SIZE = 64
# A Jacobian that cannot be taken in chunks may have this many bytes on each device.
_MAX_JACOBIAN_BYTES = 2**29
# A dense step may cost as much as this many gradients, since CG may take that many products.
_MAX_DENSE_COST = 5000
# A matrix product does about this many multiplications in the time of one array element.
_MATRIX_PRODUCT_SPEEDUP = 16


def choose_method(objective: Objective, constraints: BoxConstraints | None) -> LevenbergMarquardt:
    assert objective.residuals is not None
    size, residual_count = objective.layout.size, objective.residuals.size
    is_dual = residual_count < size
    # CG needs both modes of autodiff.
    if objective.residuals.mode == "both" and not _is_dense_affordable(objective, is_dual):
        return MatrixFreeLevenbergMarquardt()
    if size <= _MAX_FACTORED_SIZE:
        return FactoredLevenbergMarquardt(constraints)
    return DenseLevenbergMarquardt(is_dual)


def _is_dense_affordable(objective: Objective, is_dual: bool) -> bool:
    assert objective.residuals is not None
    size, residual_count = objective.layout.size, objective.residuals.size
    max_element_count = _MAX_JACOBIAN_BYTES // objective.dtype.itemsize
    fits = size * residual_count <= max_element_count * sharding.get_device_count()
    if fits and size <= _MAX_FACTORED_SIZE:
        return True
    gram_size = min(size, residual_count)
    matrix_work = gram_size * size * residual_count // _MATRIX_PRODUCT_SPEEDUP
    max_work = _MAX_DENSE_COST * objective.work
    if gram_size**2 > max_element_count or matrix_work > max_work:
        return False
    is_chunked, work = _analyze_jacobian(objective)
    return (fits or (is_chunked and not is_dual)) and work + matrix_work <= max_work


def _analyze_jacobian(objective: Objective) -> tuple[bool, int]:
    figures = []

    def analyze(objective: Objective, leaves: list[jax.Array]) -> None:
        x = objective.layout.pack(leaves)
        jacobian = Jacobian(objective, x, vectors.promote(x))
        figures.append((jacobian.is_chunked, jacobian.estimate_work()))

    jax.eval_shape(sharding.with_argument_mesh(analyze), objective, objective.function.input_types)
    return figures[0]
