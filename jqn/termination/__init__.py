"""Tolerances, the test for a convergence candidate, and the verification of one."""
