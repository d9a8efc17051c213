"""Plots of solves that were run with `trace`."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        "jqn.plot needs matplotlib. Install it with `pip install matplotlib`, or install jqn with "
        "its plot extra: `pip install 'jqn[plot]'`."
    ) from error

from jqn.plot.curves import convergence
from jqn.plot.paths import path

__all__ = ["convergence", "path"]
