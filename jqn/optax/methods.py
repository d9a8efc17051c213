"""The core's direction methods, configured from optax's arguments."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jqn.directions.initial_hessian import InitialHessian, ScalarScaling, SecantPair
from jqn.directions.protocol import DirectionMethod
from jqn.line_search.step_info import StepInfo
from jqn.methods import METHODS, MethodContext
from jqn.numerics import vectors
from jqn.numerics.layout import Layout
from jqn.numerics.scalars import where
from jqn.numerics.vectors import Vector
from jqn.options import MethodOptions
from jqn.problem.point import Point
from jqn.validation import validate_matrix_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodFactory:
    """Builds a method of the Broyden family."""

    name: str
    options: MethodOptions
    # `optax.inject_hyperparams` traces every number, so only `init_state` may depend on a size.
    traced_size_name: str | None = None

    @property
    def is_rescaled(self) -> bool:
        return self.options.scaling != "none"

    def init_state(self, layout: Layout, point: Point) -> Any:
        if (name := self.traced_size_name) is not None:
            raise TypeError(
                f"{name} sets the size of the state, so init needs a Python number. Under "
                f"optax.inject_hyperparams, pass static_args={name!r}, or call init outside jit."
            )
        if "max_matrix_bytes" in METHODS[self.name].option_names:
            hint, limit = (
                "Use jqn.optax.lbfgs, which needs no matrix",
                self.options.max_matrix_bytes,
            )
            validate_matrix_size("This method", layout.size, point.value.dtype, limit, hint)
        return self.build(layout, None).init(point)

    def build(self, layout: Layout, state: Any, is_altered: Any = False) -> DirectionMethod:
        """The method that `state` belongs to. `is_altered`: the updates are not the gradient."""
        context = MethodContext(options=self.options, layout=layout)
        method: Any = METHODS[self.name].build(context)
        initial_hessian = _ScalarIfAltered(method.initial_hessian, is_altered)
        return dataclasses.replace(method, initial_hessian=initial_hessian)


class LbfgsFactory(MethodFactory):
    """Builds the L-BFGS of `jqn.lbfgs`, with as many pairs as the state has slots."""

    def build(self, layout: Layout, state: Any, is_altered: Any = False) -> DirectionMethod:
        options = self.options if state is None else self.options._replace(memory=state.rho.size)
        return MethodFactory(name=self.name, options=options).build(layout, state, is_altered)


class OptaxLbfgsFactory(LbfgsFactory):
    """Builds exactly the matrix of `optax.scale_by_lbfgs`."""

    def build(self, layout: Layout, state: Any, is_altered: Any = False) -> DirectionMethod:
        method: Any = super().build(layout, state)
        scaling = _OptaxScaling(is_rescaled=self.is_rescaled)
        return dataclasses.replace(method, initial_hessian=scaling, allows_float32_history=False)


class _OptaxScaling(ScalarScaling):
    """γ = sᵀy / yᵀy without a safeguard: pairs of negative curvature are kept."""

    def update(self, gamma: Array, pair: SecantPair, should_reset: Array) -> tuple[Array, Array]:
        products = [vectors.multiply(pair.s, pair.y), vectors.multiply(pair.y, pair.y)]
        sy, yy = vectors.reduce(gamma.dtype, products)
        if self.is_rescaled:
            gamma = pair.norm_ratio * pair.s_scale * sy / where(yy > 0, yy, 1)
            almost_zero = float(np.finfo(gamma.dtype).tiny) ** 0.5  # the recursion divides by γ
            gamma = where(yy > 0, where(gamma == 0, almost_zero, gamma), 1)
        # In optax a pair with sᵀy = 0 has ρ = 0, and still takes a slot.
        return gamma, where(sy == 0, np.inf, pair.s_scale * sy)


@dataclasses.dataclass(frozen=True)
class _ScalarIfAltered(InitialHessian):
    """Resets a diagonal H₀ whenever the updates are not the gradient.

    Only a scalar H₀ keeps the steps in the subspace that the gradient was projected on.
    """

    inner: InitialHessian
    is_altered: Any

    def init(self, like: Vector, one: Array) -> Any:
        return self.inner.init(like, one)

    def update(self, state: Any, pair: SecantPair, should_reset: Array) -> tuple[Any, Array]:
        return self.inner.update(state, pair, should_reset | self.is_altered)

    def update_from_step(self, state: Any, step: StepInfo) -> tuple[Any, Array]:
        step = step._replace(should_reset=step.should_reset | self.is_altered)
        return self.inner.update_from_step(state, step)

    def apply(self, state: Any, vector: Vector) -> tuple[Array, Vector]:
        return self.inner.apply(state, vector)

    def get_biggs_factor(self, state: Any) -> Array | None:
        return self.inner.get_biggs_factor(state)
