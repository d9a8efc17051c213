"""Hessian-vector products, and the dense and iterative solves with the Hessian."""
