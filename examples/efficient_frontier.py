"""The efficient frontier of a long-only portfolio, as one `vmap` over the target return."""

import jax
import jax.numpy as jnp
import numpy as np

import jqn


def make_market(asset_count=20):
    """Annual returns and their covariance, from a synthetic model with three factors."""
    rng = np.random.default_rng(0)
    loadings = rng.normal([0.12, 0, 0], 0.05, (asset_count, 3))
    covariance = loadings @ loadings.T + np.diag(rng.uniform(0.1, 0.25, asset_count) ** 2)
    return 0.02 + 0.5 * loadings[:, 0] + rng.normal(0, 0.02, asset_count), covariance


def minimize_variance(target, returns, covariance):
    return jqn.minimize(
        lambda weights: weights @ covariance @ weights,
        jnp.full(len(returns), 1 / len(returns)),
        bounds=(0, None),
        constraints=[
            jqn.Equality(lambda weights: weights.sum() - 1),
            jqn.Inequality(lambda weights: returns @ weights - target),
        ],
    )


def main():
    returns, covariance = make_market()
    # No portfolio reaches the last target.
    targets = np.append(np.linspace(returns.mean(), 0.99 * returns.max(), 9), 1.1 * returns.max())
    frontier = jax.vmap(lambda target: minimize_variance(target, returns, covariance))(targets)

    # The multiplier of the target is the derivative of the least variance by that target.
    print("return  volatility  assets  d variance / d return")
    columns = targets, frontier.status, frontier.value, frontier.params, frontier.multipliers[1]
    for target, status, variance, weights, slope in zip(*columns, strict=True):
        figures = f"{variance**0.5:10.2%}  {(weights > 0).sum():6d}  {slope:21.3f}"
        name = jqn.Status(int(status)).name
        print(f"{target:6.2%}  {figures if name == 'CONVERGED' else name}")
    return returns, covariance, targets, frontier


if __name__ == "__main__":
    main()
