"""Benchmarks of jqn. `python -m benchmarks --help` lists the suites."""

import os

# OpenBLAS worker threads busy-wait after a SciPy call, which slows the next timed job. The
# variable is read when NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
