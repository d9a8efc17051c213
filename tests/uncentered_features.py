"""Design matrices in float32 whose columns are far from zero, beside an intercept."""

import numpy as np

FEATURE_KINDS = ("offset", "coordinates", "year", "timestamp", "year_squared")


def make_uncentered_features(kind, rng, column_count):
    x = rng.normal(size=(200, column_count))
    if kind == "offset":
        x += 1000
    elif kind == "coordinates":
        x[:, 1:3] = [40.7, -74] + 0.05 * x[:, 1:3]
    elif kind == "timestamp":
        x[:, 1] = 1.7e9 + 1e7 * x[:, 1]
    else:
        x[:, 1] = np.round(2017 + 4 * x[:, 1])
    if kind == "year_squared":
        x[:, 2] = x[:, 1] ** 2
    x[:, 0] = 1
    return x.astype(np.float32)
