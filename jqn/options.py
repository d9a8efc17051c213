"""The options that each method accepts, as types."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from jax.typing import ArrayLike

from jqn import validation
from jqn.constraints.functions import Constraint
from jqn.line_search.protocol import LineSearch
from jqn.problem.gradients import AutodiffMode
from jqn.problem.robust_losses import LossName

MAX_MATRIX_BYTES = 4 * 2**30
# A step works on a memory × memory matrix. Past this size a typo is likelier than a need.
MAX_MEMORY = 2000


class CommonOptions(TypedDict, total=False):
    has_aux: bool
    value_and_grad: bool
    autodiff_mode: AutodiffMode
    frozen: Any
    max_steps: ArrayLike
    max_evals: ArrayLike | None
    gtol: ArrayLike | None
    ftol: ArrayLike | None
    xtol: ArrayLike | None
    state: Any
    trace: bool | Literal["params"] | None
    progress: bool | None
    callback: Callable[[Any], Any] | None
    inexact_derivatives: bool


class SearchOptions(CommonOptions, total=False):
    line_search: LineSearch | None


class BoundedOptions(SearchOptions, total=False):
    bounds: tuple[Any, Any] | None
    constraints: Sequence[Constraint] | None
    l1: Any


class LeastSquaresOptions(CommonOptions, total=False):
    bounds: tuple[Any, Any] | None
    constraints: Sequence[Constraint] | None
    loss: LossName
    f_scale: ArrayLike


class NewtonOptions(SearchOptions, total=False):
    max_matrix_bytes: float


class NewtonCgOptions(SearchOptions, total=False):
    preconditioner: Callable[[Any], Any] | None


class CgOptions(NewtonCgOptions, total=False):
    restart_every: ArrayLike | None


class LbfgsOptions(CgOptions, BoundedOptions, total=False):
    memory: int | None
    scaling: str | None
    damping: bool


class Sr1Options(CommonOptions, total=False):
    scaling: str | None
    restart_every: ArrayLike | None
    max_matrix_bytes: float


class DfpOptions(Sr1Options, BoundedOptions, total=False):
    damping: bool


class BroydenOptions(Sr1Options, BoundedOptions, total=False):
    self_scaling: bool


class BfgsOptions(DfpOptions, BroydenOptions, total=False):
    pass


class MethodOptions(NamedTuple):
    """The validated options that shape a direction method. None leaves the choice to the method."""

    memory: int | None = None
    scaling: str | None = None
    preconditioner: Callable[[Any], Any] | None = None
    damping: bool = False
    restart_every: Any = None
    self_scaling: bool | None = None
    max_matrix_bytes: float = MAX_MATRIX_BYTES

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> MethodOptions:
        get = functools.partial(validation.get_validated_option, options)
        validated = cls(
            memory=get("memory", validation.validate_size, MAX_MEMORY),
            scaling=get("scaling", validation.validate_choice, ("diagonal", "scalar", "none")),
            preconditioner=get("preconditioner", validation.validate_function, "from v to M⁻¹v"),
            damping=bool(get("damping", validation.validate_bool)),
            restart_every=get("restart_every", validation.validate_count, 1),
            self_scaling=get("self_scaling", validation.validate_bool),
            max_matrix_bytes=validation.validate_byte_limit(
                options.get("max_matrix_bytes", MAX_MATRIX_BYTES)
            ),
        )
        if validated.preconditioner is not None and validated.scaling == "diagonal":
            raise ValueError(
                "A preconditioner takes the place of scaling='diagonal'. Leave scaling out, or use "
                "'scalar' or 'none'."
            )
        return validated
