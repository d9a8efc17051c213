"""The Wolfe conditions (Nocedal and Wright, section 3.1), and validation of their constants."""

import numbers
from typing import Any

from jax import Array, lax

from jqn.line_search.protocol import Line, Sample
from jqn.numerics.scalars import maximum

# The usual constants for quasi-Newton methods.
SUFFICIENT_DECREASE_C1 = 1e-4
CURVATURE_CONDITION_C2 = 0.9
# After this many trials a fixed factor gives way to a growing one, which reaches any scale.
_FIXED_FACTOR_TRIAL_COUNT = 12


def has_sufficient_decrease(c1: float, line: Line, sample: Sample) -> Array:
    """Armijo's condition, φ(t) ≤ φ(0) + c1 t φ'(0).

    Where rounding hides the change of φ, it is φ'(t) ≤ (2 c1 − 1) φ'(0), which is the same
    condition for a quadratic (Hager and Zhang, 2005).
    """
    by_slopes = sample.slope <= (2 * float(c1) - 1) * line.slope
    by_values = sample.change <= float(c1) * sample.t * line.slope
    return lax.select(abs(sample.change) <= line.noise, by_slopes, by_values)


def compute_expansion_factor(trial_count: Array) -> Array:
    """An extra factor by which to lengthen or shorten t."""
    return lax.exp(maximum(trial_count - _FIXED_FACTOR_TRIAL_COUNT, 0))


def are_fractions(*constants: Any) -> bool:
    return all(isinstance(c, numbers.Real) and 0 < float(c) < 1 for c in constants)


def validate_wolfe_constants(search: Any) -> None:
    if not (are_fractions(search.c1, search.c2) and search.c1 < search.c2):
        raise ValueError(
            f"{type(search).__name__} needs plain numbers with 0 < c1 < c2 < 1, but got "
            f"c1={search.c1!r} and c2={search.c2!r}. The usual values are c1=1e-4 and c2=0.9."
        )
