"""Run SciPy's installed tests with `jqn.scipy.method` for BFGS, L-BFGS-B, CG and Newton-CG.

    python tests/scipy_upstream.py [pytest options]

The exit status is 1 if a test that reaches jqn fails and is not in `EXPECTED_FAILURES`, or passes
and is in it. pytest does not collect this file.
"""

import collections
import fnmatch
import functools
import inspect
import os
import re
import sys
from pathlib import Path

import jax
import pytest
import scipy.optimize

import jqn

METHOD_NAMES = ("bfgs", "l-bfgs-b", "cg", "newton-cg")
# These files run completely, since they also reach the methods as defaults.
COMPLETE_FILES = ("test_optimize.py", "test_lbfgsb_hessinv.py", "test__basinhopping.py")
# Of these files, only the tests whose source names one of the methods run.
FILTERED_FILES = (
    "test__differential_evolution.py",
    "test__dual_annealing.py",
    "test__shgo.py",
    "test_minimize_constrained.py",
    "test_trustregion.py",
)

# From a glob pattern for the end of a test ID to the reason why jqn fails that test.
EXPECTED_FAILURES = {
    "::test_obj_func_returns_scalar": "pins the text of an error",
    "::test_invalid_c1_c2[[]*": "pins the text of an error",
    "::test_l_bfgs_b_maxiter": "pins the text of a result's message",
    "OptimizeWrapper*::test_cg": "pins SciPy's call counts and trial points",
    "OptimizeWrapper*::test_bfgs": "pins SciPy's call counts and trial points",
    "OptimizeWrapper*::test_ncg": "pins SciPy's call counts and trial points",
    "OptimizeWrapper*::test_ncg_hess": "pins SciPy's call counts and trial points",
    "OptimizeWrapper*::test_ncg_hessp": "pins SciPy's call counts and trial points",
    "::test_bfgs_c1": "pins which of two values of c1 gives SciPy's line search fewer calls",
    "::test_initial_step_scaling": "pins the length 1.01 of SciPy's first step",
    "::test_solver_concordance": "expects Newton-CG to take more steps than SciPy's dogleg",
    "::test_bfgs_infinite": "expects a last iterate with f = -inf; jqn returns a finite point",
    "::test_bfgs_nan_return": "expects a last iterate with f = NaN; jqn returns a finite point",
    "test_lbfgsb_hessinv.py::test_3": "reads the secant pairs inside SciPy's hess_inv",
}


class SubstitutionPlugin:
    """Replaces the methods, and records the outcome of each test that calls one."""

    def __init__(self):
        self.outcomes, self._is_substituted = {}, False

    def wrap_minimize(self, minimize):
        signature = inspect.signature(minimize)

        @functools.wraps(minimize)
        def minimize_with_jqn(*args, **kwargs):
            arguments = signature.bind(*args, **kwargs).arguments
            name = arguments.get("method")
            if name is None and not arguments.get("constraints"):
                name = "bfgs" if arguments.get("bounds") is None else "l-bfgs-b"
            if isinstance(name, str) and name.lower() in METHOD_NAMES:
                self._is_substituted, arguments["method"] = True, jqn.scipy.method(name)
            return minimize(**arguments)

        return minimize_with_jqn

    def pytest_configure(self):
        original = scipy.optimize.minimize
        substitute = self.wrap_minimize(original)
        for name, module in list(sys.modules.items()):
            if name.startswith("scipy.optimize") and vars(module).get("minimize") is original:
                module.minimize = substitute

    def pytest_collection_modifyitems(self, items):
        pattern = re.compile(rf"[\"']({'|'.join(METHOD_NAMES)})[\"']", re.IGNORECASE)
        items[:] = [
            item
            for item in items
            if item.path.name in COMPLETE_FILES or pattern.search(inspect.getsource(item.function))
        ]

    def pytest_runtest_setup(self):
        self._is_substituted = False

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and self._is_substituted and not report.skipped:
            self.outcomes[report.nodeid] = report.passed


def find_reason(test_id):
    patterns = (p for p in EXPECTED_FAILURES if fnmatch.fnmatchcase(test_id, f"*{p}"))
    return EXPECTED_FAILURES.get(next(patterns, None))


def run_tests(pytest_options):
    jax.config.update("jax_disable_most_optimizations", True)  # compilation takes most of the time
    directory, plugin = Path(scipy.optimize.__file__).parent / "tests", SubstitutionPlugin()
    paths = [str(directory / name) for name in (*COMPLETE_FILES, *FILTERED_FILES)]
    options = ["-c", os.devnull, f"--rootdir={directory}", "-p", "no:cacheprovider", "-q"]
    pytest.main([*options, "--tb=no", "-rN", *pytest_options, *paths], plugins=[plugin])
    counts = collections.Counter()
    for test_id, has_passed in plugin.outcomes.items():
        reason = find_reason(test_id)
        if has_passed == (reason is None):
            counts["passed" if has_passed else f"expected failure: {reason}"] += 1
        else:
            counts["unexpected"] += 1
            print("UNEXPECTED", "PASS" if has_passed else "FAILURE", test_id)
    print(f"{len(plugin.outcomes)} tests reached jqn")
    for outcome, count in sorted(counts.items()):
        print(f"{count:5} {outcome}")
    return 1 if counts["unexpected"] or not plugin.outcomes else 0


if __name__ == "__main__":
    sys.exit(run_tests(sys.argv[1:]))
