"""The Levenberg–Marquardt method for least squares, and the Jacobians that it needs."""
