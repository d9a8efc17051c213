"""Derivatives of a solution by the implicit function theorem, not through the iteration."""
