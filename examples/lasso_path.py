"""Feature selection on the diabetes data: a whole lasso path in one `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes

import jqn


def loss(w, x, y):
    return 0.5 * jnp.mean((x @ w - y) ** 2)


def main():
    data = load_diabetes()
    x, y = data.data / data.data.std(0), data.target - data.target.mean()
    names, l1_weights = np.array(data.feature_names), np.geomspace(50, 0.1, 12)

    path = jax.vmap(lambda l1: jqn.lbfgs(loss, jnp.zeros(10), (x, y), l1=l1))(l1_weights)
    print(path)
    for l1, w in zip(l1_weights, np.array(path.params), strict=True):
        print(f"l1 = {l1:5.2f} selects {', '.join(names[w != 0]) or 'nothing'}")

    nonnegative_fit = jqn.lbfgs(loss, jnp.zeros(10), (x, y), bounds=(0, None))
    print(
        f"With non-negative coefficients: {', '.join(names[np.array(nonnegative_fit.params) > 0])}"
    )
    return x, y, l1_weights, path


if __name__ == "__main__":
    main()
