"""The static table of the probes: what each row tests, and the multiple of its step."""

import enum
from typing import NamedTuple

import numpy as np

from jqn.problem.objective import Objective
from jqn.tracing.rewrites import may_saturate


class Group(enum.IntEnum):
    """What a row tests, and along which vector. The rows are evaluated in this order."""

    NOISE = 0  # short steps along the Newton step: the noise in f and in the slopes
    FAR = 1  # far beyond the Newton step: whether f is as quadratic as the model
    RADIAL = 2  # along x: whether f agrees with its gradient
    RANDOM = 3  # the same, along pseudorandom directions
    SCALED_UP = 4  # 2x: whether f has reached zero only because x has grown
    OUTWARD = 5  # the flat variables, twice as far from the start: the same
    WEAK = 6  # along the weak direction: a saddle, or a slope without curvature
    TAIL = 7  # along negative curvature, at the scale of x: the tail of a peak or a sigmoid
    FLAT = 8  # the flat variables, nearby: a saddle of higher order
    ZERO = 9  # the flat variables that are zero, far away: the same, after a symmetric start
    RESCALED = 10  # the saturated variables, times a factor: the edge of a plateau
    BACKWARD = 11  # the saturated variables, back toward the start: the same
    RESTARTED = 12  # their initial values, times a factor: the same, if they were saturated there
    RAISED = 13  # saturated logits that have a negative slope: a class that a softmax has dropped
    CLIPPED = 14  # each toward zero, until its slope points outward: saturation at the wrong bound


class Row(NamedTuple):
    group: Group
    multiple: float
    seed: int = 0


# A wrong gradient gives a discrepancy in proportion to the step. Noise and curvature do not. So the
# other multiples are evaluated only while the discrepancy at the first keeps that proportion.
FIRST_MULTIPLE, *_, LAST_MULTIPLE = _CONSISTENCY_MULTIPLES = (1.0, -1.0, 0.3)
_CONSISTENCY_GROUPS = (Group.RADIAL, Group.RANDOM, Group.RANDOM)
LAST_DIRECTION_SEED = len(_CONSISTENCY_GROUPS) - 1
# On |θ|, for a parameter that is kept in its range as exp(θ), sigmoid(θ / 10) or the like. A probe
# is lower at operands from about 9 to 4, so no ratio of two limits may be larger than that.
CLIP_LIMITS = 300 * 0.57 ** np.arange(16)
WEAK_MULTIPLES = 0.5 * (-0.25) ** np.arange(12)
_ROWS = (
    *(Row(Group.NOISE, multiple, seed) for seed, multiple in enumerate((1.0, -1.0, 0.4, -0.6))),
    Row(Group.FAR, 1.0),
    *(
        Row(group, multiple, seed)
        for seed, group in enumerate(_CONSISTENCY_GROUPS)
        for multiple in _CONSISTENCY_MULTIPLES
    ),
    Row(Group.SCALED_UP, 1.0),
    Row(Group.OUTWARD, 1.0),
    *(Row(Group.WEAK, multiple) for multiple in WEAK_MULTIPLES),
    *(Row(Group.TAIL, multiple) for multiple in (0.7, 0.35, 0.18)),
    *(Row(Group.FLAT, multiple) for multiple in (0.01, -0.01)),
    *(Row(Group.ZERO, multiple, seed) for seed in (1, 2) for multiple in (0.3, -0.3)),
    *(Row(Group.RESCALED, factor - 1) for factor in (0.5, 0.1, 1e-2, 1e-3, 4, 30, 300, 3000)),
    *(Row(Group.BACKWARD, -fraction) for fraction in (0.5, 0.9, 0.99)),
    *(Row(Group.RESTARTED, factor) for factor in (1, 0.1, 0.01)),
    # What each logit is to gain, as a multiple of the least decrease.
    *(Row(Group.RAISED, gain) for gain in (1e4, 100, 10, 2, 0.5)),
    *(Row(Group.CLIPPED, limit) for limit in CLIP_LIMITS),
)


class ProbeTable(NamedTuple):
    """The columns of `Row`."""

    groups: np.ndarray
    multiples: np.ndarray
    seeds: np.ndarray


def make_probe_table(objective: Objective) -> ProbeTable:
    """Without the rows that this loss can never call for, which saves compiling their steps."""
    program, omitted = objective.function.program, set()
    if not objective.has_custom_gradient:
        omitted |= {Group.RADIAL, Group.RANDOM}
    if not may_saturate(program):
        omitted |= {group for group in Group if group >= Group.RESCALED}
    if "reduce_max" not in program.primitives:  # which a softmax subtracts from its logits
        omitted.add(Group.RAISED)
    rows = (row for row in _ROWS if row.group not in omitted)
    return ProbeTable._make(map(np.array, zip(*rows, strict=True)))
