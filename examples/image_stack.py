"""Fit a decay to every pixel of a simulated image stack, and map its lifetime with error bars.

Run with `--plot FILE` to save the maps.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jqn

TIMES = np.linspace(0, 8, 32)


def predict(p):
    return p["amplitude"] * jnp.exp(-TIMES / p["lifetime"]) + p["background"]


def compute_residuals(p, frames):
    return predict(p) - frames


def simulate_stack(side=128):
    """Return the true lifetimes, and noisy frames along the last axis."""
    rows, columns = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    radius = np.hypot(rows, columns)
    lifetime = np.where(radius < 0.5, 2.5, 1.2) + 0.3 * columns
    params = {"amplitude": 10 - 5 * radius[..., None], "lifetime": lifetime[..., None]}
    noise = 0.1 * np.random.default_rng(0).normal(size=(side, side, len(TIMES)))
    return lifetime, predict(params | {"background": 1.0}) + noise


def fit_pixel(frames):
    start = {"amplitude": frames[0], "lifetime": 1.0, "background": frames[-1]}
    result = jqn.least_squares(compute_residuals, start, (frames,), bounds=(1e-3, None))
    errors = jqn.standard_errors(compute_residuals, result.params, (frames,), least_squares=True)
    return result.params["lifetime"], errors["lifetime"], result.success


def main(plot_file=None):
    true_lifetime, stack = simulate_stack()
    lifetime, error, success = jax.jit(jax.vmap(jax.vmap(fit_pixel)))(stack)
    z_scores = (lifetime - true_lifetime) / error
    print(f"{success.sum()} of {success.size} pixels converged")
    print(f"{np.mean(abs(z_scores) < 2):.1%} are within two standard errors of the true lifetime")
    if plot_file:
        figure, axes = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
        for ax, image, title in zip(axes, (lifetime, error), ("Lifetime", "Error"), strict=True):
            figure.colorbar(ax.imshow(image), ax=ax)
            ax.set_title(title)
        figure.savefig(plot_file)
    return z_scores, success


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    main(parser.parse_args().plot)
