"""Diagnostics of a loss at one point: the gradient check and the covariance."""
