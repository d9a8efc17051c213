"""SciPy's `callback` and `return_all`."""

import annotationlib
import inspect
from collections.abc import Callable
from typing import Any

import scipy.optimize

from jqn.execution.callbacks import Info
from jqn.tracing.cache_keys import HashableWrapper
from jqn.validation import validate_function


class CallbackAdapter(HashableWrapper):
    """A value for jqn's `callback`. Adapters of one function are equal, and so share a program."""

    overrides_exit_code = True  # SciPy reports `StopIteration` after the last step too

    def __init__(
        self,
        callback: Callable[..., Any] | None,
        iterates: list[Any] | None,
        value_name: str = "fun",
        takes_state: bool = False,
    ) -> None:
        """Each new x is appended to `iterates`, unless that is None.

        With `takes_state`, as for trust-constr, the form is `callback(x, state)`, and True stops.
        """
        key = HashableWrapper(callback), value_name, takes_state
        super().__init__(key if iterates is None else object())
        self._value_name, self._takes_state = value_name, takes_state
        self.callback, self.iterates, self._takes_result = callback, iterates, False
        if callback is not None:
            validate_function("callback", callback, "of x, or of intermediate_result")
            self._takes_result = _get_parameter_names(callback) == ["intermediate_result"]

    @property
    def is_enabled(self) -> bool:
        return self.callback is not None or self.iterates is not None

    def __call__(self, info: Info) -> bool:
        return self.report_step(info.params, info.value)

    def report_step(self, x: Any, value: Any) -> bool:
        """Whether the callback raised `StopIteration`."""
        if self.iterates is not None:
            self.iterates.append(x)
        if self.callback is None:
            return False
        try:
            if self._takes_result:
                returned = self.callback(intermediate_result=self._make_result(x, value))
            elif self._takes_state:
                returned = self.callback(x.copy(), self._make_result(x, value))
            else:
                returned = self.callback(x.copy())
        except StopIteration:
            return True
        return self._takes_state and bool(returned)

    def _make_result(self, x: Any, value: Any) -> scipy.optimize.OptimizeResult:
        return scipy.optimize.OptimizeResult({"x": x.copy(), self._value_name: value})


def _get_parameter_names(function: Callable[..., Any]) -> list[str]:
    try:  # an annotation may name a type that is imported only under `TYPE_CHECKING`
        signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    except ValueError:  # some built-in functions have no signature
        return []
    return list(signature.parameters)
