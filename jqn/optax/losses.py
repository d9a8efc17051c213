"""`value_fn` and its extra arguments, as an objective."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jqn.numerics.trees import PyTree
from jqn.optax.params import Params, is_masked_node
from jqn.problem.objective import Objective, trace_objective
from jqn.validation import validate_bool, validate_function

_MISSING_VALUE_FN_MESSAGE = """The line search needs the loss as a function. Give it at each step,

    updates, state = optimizer.update(
        grad, state, params, value=value, grad=grad, value_fn=loss_fn
    )

or once, as Flax's TrainState and nnx.Optimizer need it,

    optimizer = jqn.optax.{name}(value_fn=loss_fn)

For fixed steps with no search, pass linesearch=None and a learning_rate."""

type LossFunction = Callable[[PyTree], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossOptions:
    """What an optimizer was given about the loss at construction."""

    method_name: str
    value_fn: Callable[..., Any] | None
    has_aux: bool | None

    def __post_init__(self) -> None:
        if self.value_fn is not None and not callable(self.value_fn):
            raise TypeError(
                f"value_fn must be a function of params, not a {type(self.value_fn).__name__}. "
                "Under optax.inject_hyperparams, which takes a function for a schedule, pass "
                "static_args='value_fn'."
            )
        if self.has_aux is not None:
            validate_bool("has_aux", self.has_aux)

    def bind_arguments(
        self, value_fn: Callable[..., Any] | None, extra: Mapping[str, Any]
    ) -> tuple[LossFunction, dict[str, Any]]:
        """The loss of the parameters alone, and the extra arguments that it does not take.

        It closes over the arguments, so that concrete ones stay concrete, as they do in optax.
        """
        value_fn = self.value_fn if value_fn is None else value_fn
        if value_fn is None:
            raise TypeError(_MISSING_VALUE_FN_MESSAGE.format(name=self.method_name))
        validate_function("value_fn", value_fn, "of params")
        named = inspect.signature(value_fn).parameters if extra else {}
        takes_all = any(p.kind is inspect.Parameter.VAR_KEYWORD for p in named.values())
        used = {name: item for name, item in extra.items() if takes_all or name in named}

        def compute_loss(params: PyTree) -> Any:
            output = value_fn(params, **used)
            is_pair = isinstance(output, tuple | list) and len(output) == 2
            if self.has_aux is not None and self.has_aux != is_pair:
                raise TypeError(
                    f"has_aux is {self.has_aux}, but value_fn returned a {type(output).__name__}. "
                    "Leave has_aux out to accept both a value and (value, aux)."
                )
            return output[0] if is_pair else output

        return compute_loss, {name: item for name, item in extra.items() if name not in used}


def trace_loss(loss: LossFunction, params: Params) -> Objective:
    leaves, template, layout = params.leaves, params.template, params.layout
    objective, _ = trace_objective(
        loss, leaves, template, layout, (), has_aux=False, value_and_grad=False
    )
    # The search compares its trials with a value and a gradient that the caller has computed.
    return dataclasses.replace(objective, function=objective.function.with_default_precision())


def trace_masked_loss(loss: LossFunction, params: Params) -> Objective | None:
    """The objective, or None if `loss` needs a parameter that the mask hides.

    The shapes of those are unknown. But an exception that stays the same when scalars replace them
    does not come from them, so it is raised.
    """

    def compute_unmasked_loss(tree: PyTree) -> Any:
        def unmask(node: Any) -> Any:
            return jnp.ones((), params.dtype) if is_masked_node(node) else node

        return loss(jax.tree.map(unmask, tree, is_leaf=is_masked_node))

    def describe_error(error: Exception) -> tuple[type, str]:
        return type(error), re.sub(r"0x[0-9a-f]+", "", str(error))

    try:
        return trace_loss(loss, params)
    except Exception as error:
        try:
            trace_loss(compute_unmasked_loss, params)
        except NameError, ImportError:  # no argument can cause these
            raise
        except Exception as unmasked_error:
            if describe_error(unmasked_error) == describe_error(error):
                raise error from error.__cause__
    return None
