"""A logistic regression with standard errors for its coefficients.

The data is the Wisconsin breast-cancer set, by W. H. Wolberg, W. N. Street and O. L. Mangasarian,
unscaled. The last column shows why `result.inverse_hessian` must not be used for this.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer

import jqn


def negative_log_likelihood(w, x, y):
    logits = w[0] + x @ w[1:]
    return jnp.sum(jnp.logaddexp(0, logits) - y * logits)  # a sum: a mean would inflate the errors


def main():
    data = load_breast_cancer()
    names, args = ["intercept", *data.feature_names[:10]], (data.data[:, :10], 1.0 - data.target)
    initial_params = jnp.zeros(len(names))
    print(jqn.check_gradient(negative_log_likelihood, initial_params, args))

    result = jqn.lbfgs(negative_log_likelihood, initial_params, args)
    errors = jqn.standard_errors(negative_log_likelihood, result.params, args)
    lbfgs_errors = np.sqrt(np.diag(result.inverse_hessian.to_dense()))
    print(result)
    print(f"{'':24}{'estimate':>10}{'error':>10}{'z':>7}{'L-BFGS error / true':>22}")
    for name, w, error, lbfgs_error in zip(names, result.params, errors, lbfgs_errors, strict=True):
        print(f"{name:24}{w:10.4g}{error:10.4g}{w / error:7.2f}{lbfgs_error / error:22.2f}")
    return args, result.params, errors


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
