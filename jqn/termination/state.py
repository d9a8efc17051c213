"""What termination remembers between iterations."""

from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jqn.numerics.vectors import Vector


class VerificationRecord(NamedTuple):
    """The earlier verifications of this solve. The iteration only reads it."""

    value: Array  # f at the last one that found progress
    predicted_decrease: Array  # the least of a Newton step since then
    stall_count: Array  # verifications since then
    refutation_count: Array  # candidates that were no minimum
    product_count: Array  # Hessian-vector products


class TerminationState(NamedTuple):
    initial_x: Vector
    initial_value: Array
    best_value: Array
    best_grad_norm: Array  # the least nonzero one since the last large step to a best value
    max_x_norm: Array
    noise: Array  # in f, as last observed
    total_step_count: Array  # over all the calls that continue one solve
    small_step_count: Array  # consecutive steps after which the model's step was negligible
    stagnation_count: Array  # consecutive steps with no best value or gradient norm
    verification: VerificationRecord
    # What the test that ended the solve compared, or infinity.
    measured: Array
    threshold: Array


def init_termination(x: Vector, zero: Array) -> TerminationState:
    count, inf = lax.full_like(zero, 0, np.int32), zero + np.inf
    verification = VerificationRecord(
        value=inf,
        predicted_decrease=inf,
        stall_count=count,
        refutation_count=count,
        product_count=count,
    )
    return TerminationState(
        initial_x=x,
        initial_value=zero,
        best_value=inf,
        best_grad_norm=inf,
        max_x_norm=zero,
        noise=zero,
        total_step_count=count,
        small_step_count=count,
        stagnation_count=count,
        verification=verification,
        measured=inf,
        threshold=inf,
    )
