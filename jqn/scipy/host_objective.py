"""A NumPy objective: validation of its outputs, call counts, and the derivatives that it lacks."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jqn.scipy.finite_differences import FiniteDifferences
from jqn.scipy.settings import NEWTON, Settings, parse_derivative, parse_hessian


class HostObjective:
    """The value, the gradient and Hessian-vector products, in float64."""

    def __init__(
        self,
        fun: Callable[..., Any],
        x0: np.ndarray,
        args: tuple[Any, ...],
        settings: Settings,
        *,
        jac: Any,
        hess: Any,
        hessp: Any,
    ) -> None:
        options, is_newton = settings.options, settings.scipy_method is NEWTON
        self._fun, self._args = functools.partial(_call_with_args, fun, args), args
        self._jac = jac if jac is True else parse_derivative("jac", jac)
        self._hess = self._hessp = None
        if is_newton:
            self._hess, self._hessp = parse_hessian(hess, hessp)
        self.has_gradient = self._jac is not None
        self.has_hessian = self._hess is not None or self._hessp is not None
        workers = options.get("workers", 1)
        if not (self.has_gradient or callable(workers) or workers == 1):
            raise ValueError(
                f"jqn starts no processes for workers={workers!r}. Leave workers out, or pass a "
                "function like map, such as that of a multiprocessing.Pool."
            )
        self._map = workers if callable(workers) else map
        # Newton-CG's `eps` is the step for Hessian-vector products, not for the gradient.
        self._product_step = np.max(np.abs(options["eps"])) if "eps" in options else 0.0
        self.differences = FiniteDifferences(
            self._evaluate_points,
            x0,
            bounds=settings.bounds,
            absolute_step=None if is_newton else options.get("eps"),
            relative_step=None if is_newton else options.get("finite_diff_rel_step"),
            is_central=is_newton,  # a difference of two forward differences has no correct digit
        )
        self.nfev = self.njev = self.nhev = 0
        self.dtype = np.dtype(np.float64)  # the least precise that the functions have returned
        # Each cache is keyed by the bytes of x. The second holds the Hessian, or else the gradient.
        self._evaluation_cache: tuple[bytes, Any] = b"", None
        self._product_cache: tuple[bytes, Any] = b"", None

    def evaluate(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        if (key := x.tobytes()) == self._evaluation_cache[0]:
            return self._evaluation_cache[1]
        self.nfev += 1
        output = self._fun(x.copy())
        if self._jac is True:
            self.njev += 1
            value, grad = output
            value, grad = (
                self._validate_value(value),
                self._validate_vector("The gradient", grad, x),
            )
        elif math.isfinite(value := self._validate_value(output)):
            grad = self._compute_gradient(x, value)
        else:
            grad = np.full_like(x, np.nan)
        self._evaluation_cache = key, (value, grad)
        return value, grad

    def multiply_hessian(self, x: np.ndarray, p: np.ndarray) -> np.ndarray:
        if self._hessp is not None:
            self.nhev += 1
            return self._validate_vector("hessp", self._hessp(x.copy(), p, *self._args), x)
        if self._hess is None:
            return self._compute_difference_product(x, p)
        if (key := x.tobytes()) != self._product_cache[0]:
            self.nhev += 1
            matrix = self._hess(x.copy(), *self._args)
            self._product_cache = key, matrix if hasattr(matrix, "dot") else np.atleast_2d(matrix)
        return self._validate_vector("hess times a vector", self._product_cache[1].dot(p), x)

    def _compute_difference_product(self, x: np.ndarray, p: np.ndarray) -> np.ndarray:
        """(∇f(x + hp) − ∇f(x)) / h (Nocedal and Wright, equation 8.20)."""
        if (key := x.tobytes()) != self._product_cache[0]:
            self._product_cache = key, self.evaluate(x)[1]
        # By default the relative change of x is the square root of the gradient's relative error.
        relative_step = self._eps ** (1 / 2 if self.has_gradient else 1 / 3)
        relative_norm = np.max(np.abs(p) / np.maximum(np.abs(x), 1))
        if not relative_norm > 0:
            return p
        step = self._product_step / np.abs(p).max()
        step = step if step * relative_norm > self._eps else relative_step / relative_norm
        return (self._compute_gradient(x + step * p) - self._product_cache[1]) / step

    @property
    def _eps(self) -> float:
        return float(np.finfo(self.dtype).eps)

    def _compute_gradient(self, x: np.ndarray, value: float | None = None) -> np.ndarray:
        if callable(self._jac):
            self.njev += 1
            return self._validate_vector("jac", self._jac(x.copy(), *self._args), x)
        if value is None:
            return self.evaluate(x)[1]
        self.njev += 1
        return self.differences.compute_gradient(x, value, self._eps)

    def _evaluate_points(self, points: Iterable[np.ndarray]) -> list[float]:
        # The built-in `map` would take a `StopIteration` from `fun` for the end of `points`.
        outputs = (
            [self._fun(x) for x in points] if self._map is map else self._map(self._fun, points)
        )
        values = [self._validate_value(output) for output in outputs]
        self.nfev += len(values)
        return values

    def _validate_value(self, value: Any) -> float:
        if isinstance(value, float):
            return value
        if isinstance(value, tuple) or np.size(value) != 1 or not _is_real(value):
            raise ValueError(
                f"fun must return one real number, not {value!r}. If it returns the gradient too, "
                "pass jac=True."
            )
        return self._promote_to_float64(value).item()

    def _validate_vector(self, name: str, vector: Any, x: np.ndarray) -> np.ndarray:
        if type(vector) is np.ndarray and vector.dtype == x.dtype and vector.shape == x.shape:
            return vector.copy()  # the usual case, and far quicker to tell
        if np.size(vector) != x.size or not _is_real(vector):
            raise ValueError(
                f"{name} must give {x.size} real numbers, one for each entry of x, but gave "
                f"shape {np.shape(vector)} and dtype {np.asarray(vector).dtype}."
            )
        return self._promote_to_float64(vector).reshape(x.shape)

    def _promote_to_float64(self, output: Any) -> np.ndarray:
        array = np.asarray(output)
        if array.dtype.kind == "f" and array.dtype.itemsize < self.dtype.itemsize:
            self.dtype = array.dtype
        return array.astype(float)


def _call_with_args(fun: Callable[..., Any], args: tuple[Any, ...], x: np.ndarray) -> Any:
    """At module level, so that `workers` can pickle it."""
    return fun(x, *args)


def _is_real(output: Any) -> bool:
    return np.asarray(output).dtype.kind in "fiub"
