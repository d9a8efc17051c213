"""The 27 nonlinear regressions of NIST's Statistical Reference Datasets.

The models follow the formulas in NIST's `.dat` files, which are not part of this repository.
"""

import itertools
import pathlib
import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

START_PERTURBATION = 0.03  # the maximum relative change of each component


def _predict_saturation(x, amplitude, rate):
    return amplitude * (1 - jnp.exp(-rate * x))


def _predict_chwirut(x, rate, offset, slope):
    return jnp.exp(-rate * x) / (offset + slope * x)


def _predict_gauss(x, amplitude, rate, *peaks):
    y = amplitude * jnp.exp(-rate * x)
    for height, center, width in (peaks[:3], peaks[3:]):
        y += height * jnp.exp(-(((x - center) / width) ** 2))
    return y


def _predict_lanczos(x, a1, k1, a2, k2, a3, k3):
    return a1 * jnp.exp(-k1 * x) + a2 * jnp.exp(-k2 * x) + a3 * jnp.exp(-k3 * x)


def _predict_rational(x, *coefficients):
    """Two polynomials of equal degree. The constant term of the denominator is 1."""
    split = len(coefficients) // 2 + 1
    numerator, denominator = jnp.array(coefficients[:split]), jnp.array([1, *coefficients[split:]])
    return jnp.polyval(numerator[::-1], x) / jnp.polyval(denominator[::-1], x)


def _predict_enso(x, y, *harmonics):
    # The first period is fixed at 12 months.
    for period, cosine_weight, sine_weight in itertools.batched((12, *harmonics), 3, strict=True):
        phase = 2 * jnp.pi * x / period
        y += cosine_weight * jnp.cos(phase) + sine_weight * jnp.sin(phase)
    return y


MODELS = {
    "Bennett5": lambda x, a, b, c: a * (b + x) ** (-1 / c),
    "BoxBOD": _predict_saturation,
    "Chwirut1": _predict_chwirut,
    "Chwirut2": _predict_chwirut,
    "DanWood": lambda x, a, b: a * x**b,
    "ENSO": _predict_enso,
    "Eckerle4": lambda x, a, b, c: a / b * jnp.exp(-0.5 * ((x - c) / b) ** 2),
    "Gauss1": _predict_gauss,
    "Gauss2": _predict_gauss,
    "Gauss3": _predict_gauss,
    "Hahn1": _predict_rational,
    "Kirby2": _predict_rational,
    "Lanczos1": _predict_lanczos,
    "Lanczos2": _predict_lanczos,
    "Lanczos3": _predict_lanczos,
    "MGH09": lambda x, a, b, c, d: a * (x**2 + b * x) / (x**2 + c * x + d),
    "MGH10": lambda x, a, b, c: a * jnp.exp(b / (x + c)),
    "MGH17": lambda x, a, b, c, d, e: a + b * jnp.exp(-d * x) + c * jnp.exp(-e * x),
    "Misra1a": _predict_saturation,
    "Misra1b": lambda x, a, b: a * (1 - (1 + b * x / 2) ** -2),
    "Misra1c": lambda x, a, b: a * (1 - (1 + 2 * b * x) ** -0.5),
    "Misra1d": lambda x, a, b: a * b * x / (1 + b * x),
    "Nelson": lambda x, a, b, c: a - b * x[0] * jnp.exp(-c * x[1]),  # predicts log(y)
    "Rat42": lambda x, a, b, c: a / (1 + jnp.exp(b - c * x)),
    "Rat43": lambda x, a, b, c, d: a / (1 + jnp.exp(b - c * x)) ** (1 / d),
    "Roszman1": lambda x, a, b, c, d: a - b * x - jnp.arctan(c / (x - d)) / jnp.pi,
    "Thurber": _predict_rational,
}


class Dataset(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    initial_points: np.ndarray  # NIST's two, then two perturbations of each
    certified_value: float  # the residual sum of squares
    certified_params: np.ndarray
    certified_errors: np.ndarray

    def compute_residuals(self, params, x, y):
        return MODELS[self.name](x, *params) - y

    def compute_margin(self, dtype: str) -> float:
        """The excess over `certified_value` that still counts as solved in `dtype`."""
        relative_tolerance = 1e-6 if dtype == "float64" else 1e-2
        rounding_error = (100 * float(np.finfo(dtype).eps)) ** 2 * (self.y @ self.y)
        return relative_tolerance * self.certified_value + rounding_error


def load_dataset(directory: pathlib.Path, name: str, seed: int) -> Dataset:
    header, _, observations = (directory / f"{name}.dat").read_text().rpartition("Data:")
    y, *predictors = np.loadtxt(observations.splitlines(), skiprows=1, unpack=True)
    table = np.array(re.findall(r"(?m)^\s*b\d+\s*=" + r"\s*(\S+)" * 4, header), float).T
    points = table[:2]
    shape = (4, points.shape[1])
    factors = 1 + np.random.default_rng(seed).uniform(
        -START_PERTURBATION, START_PERTURBATION, shape
    )
    return Dataset(
        name=name,
        x=np.squeeze(predictors),
        y=np.log(y) if name == "Nelson" else y,
        initial_points=np.vstack([points, np.vstack([points, points]) * factors]),
        certified_value=float(re.search(r"Residual Sum of Squares:\s*(\S+)", header)[1]),
        certified_params=table[2],
        certified_errors=table[3],
    )
