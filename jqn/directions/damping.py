"""Powell's damping (Nocedal and Wright, Procedure 18.2).

If sᵀy < 0.2 sᵀBs, the update uses θy + (1 − θ)Bs for y, with θ = 0.8 sᵀBs / (sᵀBs − sᵀy). For a
step s = −tHg, Bs is −tg, so B is never needed. Other steps are not damped.
"""

from jqn.line_search.step_info import StepInfo
from jqn.numerics import vectors
from jqn.numerics.scalars import where

_MIN_CURVATURE_FRACTION = 0.2


def apply_damping(step: StepInfo) -> StepInfo:
    sy, s_bs = step.trial.slope - step.line.slope, -step.model_step_fraction * step.line.slope
    needs_damping = (s_bs > 0) & (sy < _MIN_CURVATURE_FRACTION * s_bs)
    theta = where(needs_damping, (1 - _MIN_CURVATURE_FRACTION) * s_bs / (s_bs - sy), 1)
    gradient_weight = (1 - theta) * step.model_step_fraction
    g = vectors.cast(vectors.scale(step.y_scale, step.previous.grad), like=step.y)
    return step._replace(
        y=vectors.add_scaled(vectors.scale(theta, step.y), -gradient_weight, g),
        gradient_weights=step.gradient_weights and (theta + gradient_weight, theta),
    )
