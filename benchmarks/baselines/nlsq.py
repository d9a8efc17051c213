"""The package nlsq. Importing it enables float64."""

import logging
from collections.abc import Callable

import numpy as np


def make_nlsq_fitter(residual_fn: Callable) -> Callable[..., np.ndarray]:
    """Return `fit(tolerance, x0, x, y)`. nlsq differentiates and compiles `residual_fn` itself."""
    import nlsq

    logging.disable(logging.WARNING)
    fitter = nlsq.LeastSquares()

    def fit(tolerance, x0, *args):
        tolerances = dict.fromkeys(["ftol", "xtol", "gtol"], float(tolerance))
        return fitter.least_squares(residual_fn, np.asarray(x0), args=args, **tolerances)["x"]

    return fit
