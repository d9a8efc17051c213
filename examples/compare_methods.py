"""All ten methods on one problem: classifying two species of iris by logistic regression."""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from sklearn.datasets import load_iris

import jqn

SOLVERS = [
    jqn.lbfgs,
    jqn.bfgs,
    jqn.dfp,
    jqn.broyden,
    jqn.sr1,
    jqn.newton,
    jqn.newton_cg,
    jqn.cg,
    jqn.gradient_descent,
    jqn.coordinate_descent,
]


def loss(w, x, y):
    logits = w[0] + x @ w[1:]
    return jnp.sum(jnp.logaddexp(0, logits) - y * logits) + 0.5 * w[1:] @ w[1:]


def load():
    x, species = load_iris(return_X_y=True)
    x, y = x[species > 0], species[species > 0] - 1.0
    return x - x.mean(0), y


def draw(results, file):
    figure, (convergence_axes, path_axes) = plt.subplots(
        1, 2, figsize=(12, 4.5), layout="constrained"
    )
    jqn.plot.convergence(*results.values(), labels=list(results), x="evals", ax=convergence_axes)
    path_methods = ["lbfgs", "newton", "gradient_descent"]
    path_axes.set_prop_cycle(
        color=[
            line.get_color() for line in convergence_axes.lines if line.get_label() in path_methods
        ]
    )
    jqn.plot.path(
        loss, *map(results.get, path_methods), args=load(), labels=path_methods, ax=path_axes
    )
    figure.savefig(file, dpi=80)


def main(file=None):
    results = {}
    print(f"{'method':20}{'steps':>6}{'evals':>7}  {'loss':16}status")
    for solve in SOLVERS:
        result = results[solve.__name__] = solve(loss, jnp.zeros(5), load(), trace="params")
        counts, status = f"{result.steps:6}{result.evals:7}", jqn.Status(int(result.status))
        print(f"{solve.__name__:20}{counts}  {result.value:<16.10f}{status.name}")
    if file is not None:
        draw(results, file)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save convergence and path plots")
    jax.config.update("jax_enable_x64", True)
    main(parser.parse_args().plot)
