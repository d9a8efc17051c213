"""jqn's quasi-Newton methods as optax transformations."""

from jqn.optax.checkpoints import restore_state
from jqn.optax.optimizers import bfgs, broyden, dfp, lbfgs, scale_by_lbfgs

__all__ = ["bfgs", "broyden", "dfp", "lbfgs", "restore_state", "scale_by_lbfgs"]
