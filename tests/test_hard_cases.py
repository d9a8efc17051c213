import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import CASES
from support import compute_max_error, make_switch

import jqn
from jqn.methods import METHODS

SLOW_METHODS = ("dfp", "gradient_descent", "coordinate_descent")


def select_cases(method):
    """The slow methods get only the cases that risk a false success."""
    return [
        case
        for case in CASES
        if (case.bounds is None or "bounds" in METHODS[method].option_names)
        and (method not in SLOW_METHODS or case.kind == "false success")
    ]


def get_signature(case):
    """Cases with equal signatures share one compiled solver."""
    return len(case.x0), case.dtype, case.x64, case.bounds is None


@pytest.mark.parametrize(
    ("case", "method"),
    [
        pytest.param(case, method, id=f"{method}-{case.name}")
        for method in METHODS
        for case in select_cases(method)
    ],
)
def test_case(case, method):
    group = [other for other in select_cases(method) if get_signature(other) == get_signature(case)]
    loss = make_switch(lambda x, other=other: other.fun(x, *other.args) for other in group)
    with jax.enable_x64(case.x64):
        bounds = case.bounds and tuple(jnp.asarray(b, case.dtype) for b in case.bounds)
        start, index = jnp.asarray(case.x0, case.dtype), jnp.array(group.index(case))
        result = getattr(jqn, method)(loss, start, (index,), bounds=bounds)
        assert result.params.dtype == case.dtype
        assert np.isfinite(result.params).all()
        if case.expect == "fail":
            assert not result.success
        elif case.expect != "solve_or_fail" or result.success:
            assert compute_max_error(result, case.x_star) <= case.x_atol
            assert result.success or case.expect == "reach"
