"""Equality and inequality constraints: an augmented Lagrangian method with Newton steps."""
