"""`jqn.optax.lbfgs` as the optimizer of NumPyro's SVI."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta

import jqn


def test_svi_finds_the_closed_form_map_estimate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 3)) * [1, 10, 0.1]
    y = x @ [1.0, -0.2, 3.0] + 0.5 * rng.normal(size=30)

    def model(x, y):
        """The normal-inverse-gamma prior is conjugate."""
        variance = numpyro.sample("variance", distributions.InverseGamma(2.0, 1.0))
        scale = jnp.sqrt(variance)
        weights = numpyro.sample("weights", distributions.Normal(jnp.zeros(3), scale).to_event(1))
        numpyro.sample("y", distributions.Normal(x @ weights, scale).to_event(1), obs=y)

    def compute_loss(unconstrained):
        return elbo.loss(key, svi.constrain_fn(unconstrained), model, guide, x, y)

    key, guide, elbo = jax.random.key(0), AutoDelta(model), Trace_ELBO()
    svi = SVI(model, guide, jqn.optax.lbfgs(value_fn=compute_loss), elbo)
    estimate = guide.median(svi.run(key, 50, x, y, progress_bar=False).params)

    weights = np.linalg.solve(x.T @ x + np.eye(3), x.T @ y)
    sum_of_squares = np.sum((y - x @ weights) ** 2) + weights @ weights
    np.testing.assert_allclose(estimate["weights"], weights, rtol=1e-7)
    np.testing.assert_allclose(estimate["variance"], (2 + sum_of_squares) / (30 + 3 + 6), rtol=1e-7)
