"""The package slsqp-jax."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from benchmarks.baselines.scipy import CONSTRAINED_MAX_STEPS
from benchmarks.problems.constrained import ConstrainedTask


def make_slsqp_jax_solver(task: ConstrainedTask) -> Callable:
    import optimistix
    import slsqp_jax

    x0, args = jnp.asarray(task.x0), task.get_device_args()
    options = {"bounds": task.bounds and np.stack(task.bounds, 1)}
    for name, f in (("eq", task.equalities), ("ineq", task.inequalities)):
        if f:
            options[f"{name}_constraint_fn"] = lambda x, args, f=f: f(x, *args)
            options[f"n_{name}_constraints"] = jax.eval_shape(f, x0, *args).size

    @functools.partial(jax.jit, static_argnums=0)
    def solve(tolerance, x0, args):
        limits = slsqp_jax.ToleranceConfig(
            rtol=tolerance, atol=1e-7, max_steps=CONSTRAINED_MAX_STEPS
        )
        solver = slsqp_jax.SLSQP(config=slsqp_jax.SLSQPConfig(tolerance=limits), **options)
        return optimistix.minimise(
            lambda x, args: (task.loss(x, *args), None),
            solver,
            x0,
            args,
            has_aux=True,
            max_steps=CONSTRAINED_MAX_STEPS,
            throw=False,
        ).value

    return lambda tolerance: scipy.optimize.OptimizeResult(x=solve(tolerance, x0, args))
