"""The message of a result: the test that ended the solve, its figures, and advice that fits."""

import dataclasses

import numpy as np

from jqn.status import EXIT_CODE_BASE, ExitReason, Status

_MAX_LISTED_LEAF_COUNT = 5

# What each test compared. A solve that a release before 0.3.0 stored has no figures.
_TESTS: dict[int, str] = {
    ExitReason.GRADIENT_TOLERANCE: "the gradient norm {0} is at most gtol = {1}",
    ExitReason.FUNCTION_TOLERANCE: "the relative decrease of the loss {0} is at most ftol = {1}",
    ExitReason.STEP_TOLERANCE: "the relative step {0} is at most xtol = {1}",
    ExitReason.SMALL_NEWTON_STEP: "the relative Newton step {0} is at most {1}",
    ExitReason.NOISE_FLOOR: "a Newton step predicts a decrease of {0}, within the noise limit {1}",
    Status.PRECISION_LIMIT: "a Newton step predicts a decrease of {0}; the noise limit is {1}",
    Status.LINE_SEARCH_FAILED: "the gradient predicts a decrease of {0}; the noise limit is {1}",
    ExitReason.INCONSISTENT_GRADIENT: (
        "a change of the loss differs from what its gradient predicts by {0}; the limit is {1}"
    ),
    Status.PLATEAU: "probes at a finite distance lowered the loss by {0}; the noise limit is {1}",
    Status.DIVERGED: "the largest parameter grew to {0}, from {1}",
    Status.ILL_CONDITIONED: "the least relative curvature is {0}; the dtype resolves {1}",
    ExitReason.NO_MULTIPLIERS: "the violation is {0}, and the largest multiplier estimate {1}",
    Status.INFEASIBLE: "the least violation found is {0}; the tolerance is {1}",
}
_INCONSISTENT_GRADIENT = (
    "The gradient disagrees with the loss. Find the leaf with jqn.check_gradient, and correct the "
    "supplied gradient, the custom rule or the stop_gradient."
)
_NONFINITE_START = (
    "The parameters, the loss, a constraint or a gradient were NaN or infinite at the start. "
    "Check the start and the data; jqn.check_gradient names a leaf whose gradient is not finite, "
    "as that of sqrt or a norm at zero. Traced bounds that cross, or a traced negative l1, also "
    "end here."
)
_NO_MULTIPLIERS = (
    "Found no Lagrange multipliers that satisfy the KKT conditions to the precision of the dtype. "
    "They may not exist, as for g(x)**2 == 0 or at a cusp of the feasible set. Write each "
    "constraint so that it is smooth and its gradient is not zero where it is active."
)
_FLOAT64_HINT = "Or use float64, after jax.config.update('jax_enable_x64', True)."
_BOUNDS_HINT = "If that minimum is on the edge of the domain, give bounds."
_RESCALE = "rescale the parameters so that the loss is about equally sensitive to each"
# For each method, the methods that may need fewer steps.
_ALTERNATIVES = {
    "lbfgs": ("broyden",),
    "bfgs": ("broyden", "newton"),
    "broyden": ("newton",),
    "dfp": ("bfgs",),
    "sr1": ("bfgs",),
    "newton": (),
    "least_squares": (),
    "newton_cg": ("newton",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MessageContext:
    """What advice must fit."""

    method: str
    has_memory: bool  # the method keeps a limited number of pairs
    is_float64: bool
    accepts_bounds: bool
    compatible_methods: frozenset[str]  # those that accept all the options in use


def describe_exit(
    exit_code: int,
    measured: float,
    threshold: float,
    leaf_paths: list[str],
    context: MessageContext,
) -> str:
    status = Status(exit_code % EXIT_CODE_BASE)
    test = _TESTS.get(exit_code) if np.isfinite(threshold) else None
    figures = test and test.format(f"{measured:.3g}", f"{threshold:.3g}")
    if status == Status.CONVERGED:
        return f"Converged: {figures}." if figures else status.message
    sentences = [
        {
            ExitReason.INCONSISTENT_GRADIENT.value: _INCONSISTENT_GRADIENT,
            ExitReason.NONFINITE_START.value: _NONFINITE_START,
            ExitReason.NO_MULTIPLIERS.value: _NO_MULTIPLIERS,
        }.get(exit_code, status.message)
    ]
    if status in (Status.MAX_STEPS, Status.MAX_EVALS):
        sentences.append(_suggest_speedup(context))
    if exit_code == Status.NONFINITE and context.accepts_bounds:
        sentences.append(_BOUNDS_HINT)
    precision_statuses = Status.PRECISION_LIMIT, Status.LINE_SEARCH_FAILED, Status.ILL_CONDITIONED
    if status in precision_statuses and not context.is_float64:
        sentences.append(_FLOAT64_HINT)
    if leaf_paths:
        listed = ", ".join(f"params{path}" for path in leaf_paths[:_MAX_LISTED_LEAF_COUNT])
        hidden_count = len(leaf_paths) - _MAX_LISTED_LEAF_COUNT
        sentences.append(
            f"This concerns {listed}{f' and {hidden_count} more' * (hidden_count > 0)}."
        )
    if figures:
        sentences.append(f"Measured: {figures}.")
    return " ".join(sentences)


def _suggest_speedup(context: MessageContext) -> str:
    alternatives = _ALTERNATIVES.get(context.method, ("lbfgs",))
    names = [f"jqn.{name}" for name in alternatives if name in context.compatible_methods]
    suggestions = ["raise memory"] * context.has_memory
    suggestions += ["give a preconditioner"] * (context.method in ("cg", "newton_cg"))
    suggestions += [f"try {' or '.join(names)}"] * bool(names)
    return f"To need fewer, {', or '.join([*suggestions, _RESCALE])}."
