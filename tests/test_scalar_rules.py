"""The line searches, the candidate test and the verdict, on scalars and without a solver."""

import jax.numpy as jnp
import numpy as np
import pytest

import jqn
from jqn import Status
from jqn.line_search.noise import update_noise
from jqn.line_search.protocol import Line, Sample
from jqn.numerics import vectors
from jqn.numerics.precision import MachinePrecision
from jqn.status import CANDIDATE, RUNNING, ExitReason
from jqn.termination import saturation
from jqn.termination.rule import IterationSummary, TerminationRule
from jqn.termination.state import init_termination
from jqn.termination.tolerances import Tolerances
from jqn.termination.verdict import MAX_STALL_COUNT, Evidence, decide_exit_code


def run_search(search, phi, slope, t):
    """Return the accepted step size and the number of trials."""
    line = Line(*map(jnp.float64, (slope(0.0), 0, 1e-300)), is_proposed=jnp.array(True))
    state = search.init(line)
    for trial_count in range(1, 41):
        sample = Sample(*map(jnp.float64, (t, phi(t) - phi(0.0), slope(t))))
        state, verdict = search.judge(state, line, sample)
        if verdict.accepted:
            return t, trial_count
        t = float(verdict.next_t)
    raise AssertionError("no step was accepted")


def phi(t):
    return np.hypot(1, t - 3)


def slope(t):
    return (t - 3) / phi(t)


@pytest.mark.parametrize("initial_t", [1e-6, 1.0, 50.0, 1e6])
def test_each_search_meets_its_conditions(initial_t):
    t, _ = run_search(jqn.StrongWolfe(1e-4, 0.1), phi, slope, initial_t)
    assert phi(t) <= phi(0) + 1e-4 * t * slope(0) and abs(slope(t)) <= -0.1 * slope(0)
    t, _ = run_search(jqn.WeakWolfe(1e-4, 0.5), phi, slope, initial_t)
    assert phi(t) <= phi(0) + 1e-4 * t * slope(0) and slope(t) >= 0.5 * slope(0)
    t, _ = run_search(jqn.Armijo(1e-4), phi, slope, initial_t)
    assert t > 0 and phi(t) <= phi(0) + 1e-4 * t * slope(0)


def test_interpolation_is_exact_for_a_parabola():
    t, trial_count = run_search(jqn.StrongWolfe(), lambda t: (t - 3) ** 2, lambda t: 2 * t - 6, 9.0)
    assert (t, trial_count) == (pytest.approx(3, rel=1e-12), 2)


def run_rule(**changes):
    """Return the exit code after a step from f = 2 to f = 1, with `changes` to its summary."""
    rule = TerminationRule(
        max_steps=jnp.int32(10),
        max_evals=jnp.int32(20),
        tolerances=Tolerances(),
        precision=MachinePrecision.from_dtypes(float, [float]),
        is_verification_exact=True,
        is_strict=False,
    )
    fields = dict.fromkeys(IterationSummary._fields, 1.0) | {
        "noise": 1e-15,
        "ends_step": True,
        "is_last_step": False,
        "is_at_floor": False,
    }
    fields |= dict.fromkeys(("is_initial", "is_stalled", "hit_nonfinite"), False)
    fields |= {"step_count": np.int32(1), "eval_count": np.int32(2)} | changes
    summary = IterationSummary(**{name: jnp.array(value) for name, value in fields.items()})
    state = init_termination((jnp.ones(1),), jnp.float64(0))
    state = state._replace(initial_value=jnp.float64(2), best_value=jnp.float64(2))
    return rule.update(state, summary, [])[1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, RUNNING),
        ({"next_relative_step": 1e-9}, RUNNING),
        ({"next_relative_step": 1e-9, "predicted_decrease": 1e-18}, CANDIDATE),
        ({"grad_norm": 0.0}, CANDIDATE),
        ({"is_stalled": True}, CANDIDATE),
        ({"step_count": np.int32(10)}, Status.MAX_STEPS),
        ({"eval_count": np.int32(20)}, Status.MAX_EVALS),
        ({"is_initial": True, "hit_nonfinite": True}, ExitReason.NONFINITE_START),
    ],
)
def test_candidate_test(changes, expected):
    assert run_rule(**changes) == int(expected)


@pytest.mark.parametrize(
    ("findings", "stall_count", "expected"),
    [
        ("", 0, RUNNING),
        ("is_newton_step_small", 0, ExitReason.SMALL_NEWTON_STEP),
        ("is_newton_step_small has_lower_point", 0, RUNNING),
        ("is_newton_step_small has_weak_slope", 0, RUNNING),
        ("is_newton_step_small is_on_plateau", 0, Status.PLATEAU),
        ("is_newton_step_small has_vanished", 0, Status.DIVERGED),
        ("is_newton_step_small is_gradient_inconsistent", 0, ExitReason.INCONSISTENT_GRADIENT),
        ("is_newton_step_small is_gradient_inconsistent has_vanished", 0, Status.DIVERGED),
        ("has_vanished", 0, RUNNING),
        ("has_vanished is_value_tiny", 0, Status.DIVERGED),
        ("has_vanished is_value_tiny has_lower_point", 0, RUNNING),
        ("is_step_below_resolution", 0, RUNNING),
        ("is_decrease_below_noise is_step_below_resolution", 0, ExitReason.NOISE_FLOOR),
        ("is_decrease_below_noise is_step_below_resolution is_curvature_unresolved", 0, RUNNING),
        ("is_decrease_below_noise", 0, RUNNING),
        ("is_decrease_below_noise", 1, ExitReason.NOISE_FLOOR),
        ("is_decrease_below_noise is_curvature_unresolved", 1, RUNNING),
        ("is_near_minimum is_curvature_unresolved", MAX_STALL_COUNT, Status.ILL_CONDITIONED),
        ("hit_nonfinite", MAX_STALL_COUNT, Status.NONFINITE),
        ("", MAX_STALL_COUNT, Status.LINE_SEARCH_FAILED),
    ],
)
def test_verdict(findings, stall_count, expected):
    true_names = {"is_complete", *findings.split()}
    flags = {name: jnp.array(name in true_names) for name in Evidence._fields}
    evidence = Evidence(**flags)._replace(stall_count=jnp.int32(stall_count))
    assert decide_exit_code(evidence) == int(expected)


def test_the_splits_for_a_vanished_term_separate_any_two_of_eight_variables():
    seeds = saturation.FIRST_SPLIT_SEED + np.arange(saturation.SPLIT_COUNT)
    sides = np.array([vectors.make_pseudorandom((jnp.zeros(8),), seed)[0] > 0 for seed in seeds])
    assert len(np.unique(sides.T, axis=0)) == 8


@pytest.mark.parametrize("change", [2.0, 5e4], ids=["cancellation", "pole"])
def test_a_jump_counts_as_noise_unless_it_is_far_above_the_value(change):
    noise = update_noise(
        jnp.float32(1e-6),
        Sample(t=jnp.float32(1e-4), change=jnp.float32(change), slope=jnp.float32(1e3 * change)),
        value=jnp.float32(1.5),
        initial_slope=jnp.float32(-1),
        unit_step_size=jnp.float32(1),
        precision=MachinePrecision.from_dtypes(np.float32, [np.float32]),
    )
    assert noise == pytest.approx(4 if change == 2 else 1e-6)
