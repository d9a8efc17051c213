"""Run benchmark suites and print Markdown tables. docs/benchmarks.md gives the method."""

import argparse
import importlib.util
import pathlib
import pkgutil
import warnings

import jax

import jqn
from benchmarks.harness import REFERENCE, Settings, enable_compilation_cache, load_release
from jqn.methods import LEAST_SQUARES_NAME, METHODS

# Imported on use, since the suites have different dependencies.
SUITES = {
    "tasks": "single:run_real_tasks",
    "holdout": "single:run_holdout_tasks",
    "small": "single:run_small_solves",
    "large": "single:run_large_steps",
    "defaults": "single:run_defaults",
    "first": "first_call:run_first_calls",
    "many-leaves": "first_call:run_many_leaves",
    "termination": "termination:run_termination",
    "batches": "batches:run_batches",
    "growth": "batches:run_growth",
    "gpu": "gpu:run_gpu",
    "fits-single": "least_squares:run_single_fits",
    "fits-batches": "least_squares:run_batches",
    "fits-network": "least_squares:run_network",
    "bounds": "bounds:run_bounds",
    "constraints-accuracy": "constraints:run_accuracy",
    "constraints-times": "constraints:run_times",
    "constraints-batch": "constraints:run_batch",
    "derivatives": "derivatives:run_gradients",
    "derivatives-first": "derivatives:run_first_calls",
    "methods-dense": "methods:run_dense_methods",
    "methods-other": "methods:run_other_methods",
    "methods-defaults": "methods:run_default_settings",
    "optax-stepped": "adapters:run_python_loops",
    "optax-compiled": "adapters:run_compiled_loops",
    "optax-first": "adapters:run_first_steps",
    "scipy": "adapters:run_scipy_adapters",
    "survey-interfaces": "survey:run_interfaces",
    "survey-bounds": "survey:run_bounds",
    "survey-methods": "survey:run_methods",
    "survey-options": "survey:run_options",
    "survey-growth": "survey:run_growth",
    "cutest": "cutest:run_cutest",
    "nist": "nist:run_nist",
    "minima": "minima:record_minima",
}
GROUPS = {
    group: [name for name in SUITES if name.startswith(f"{group}-")]
    for group in ("constraints", "fits", "methods", "optax", "survey")
}
LIBRARIES = ["optax", "jaxopt", "optimistix", "scipy", "jax.scipy"]
DTYPES = ["float64", "float32"]


def parse_arguments() -> Settings:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=[*SUITES, *GROUPS], metavar="SUITE", help="%(choices)s")
    add("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    add("--cases", "--problems", nargs="+", metavar="NAME", help="the rows to run; default: all")
    add("--no-baselines", action="store_true", help="skip the other libraries")
    add("--eager", action="store_true", help="in tasks and holdout, also time jqn outside jit")
    add("--reference", type=pathlib.Path, metavar="DIRECTORY", help="another checkout of jqn")
    add(
        "--compilation-cache",
        type=pathlib.Path,
        metavar="DIRECTORY",
        help="reuse compiled programs between runs, except where a first call is timed",
    )
    add = parser.add_argument_group("cutest").add_argument
    solvers = ["lbfgs", "scipy", "optax", "optimistix"]
    add("--solvers", nargs="+", choices=[*METHODS, *solvers[1:]], default=solvers)
    add("--largest", type=int, default=float("inf"), help="the maximum number of variables")
    add("--without", nargs="+", default=(), metavar="NAME", help="problems to exclude")
    add("--unbounded", action="store_true", help="exclude problems with bounds")
    add("--plot", metavar="FILE", help="also time the solvers, and save performance profiles")
    add = parser.add_argument_group("nist").add_argument
    add("--nist-data", type=pathlib.Path, metavar="DIRECTORY", help="holds NIST's .dat files")
    add("--method", choices=[*METHODS, LEAST_SQUARES_NAME], default="lbfgs")
    add("--seed", type=int, default=0, help="for the perturbed initial points")
    settings = parser.parse_args(namespace=Settings())
    if "nist" in settings.suites and not (settings.nist_data and settings.nist_data.is_dir()):
        parser.error("the nist suite requires --nist-data, the directory of NIST's .dat files")
    if settings.reference and not (settings.reference / "jqn" / "__init__.py").is_file():
        parser.error(f"--reference {settings.reference} does not contain jqn/__init__.py")
    return settings


def main() -> None:
    settings = parse_arguments()
    settings.releases, settings.libraries = {"jqn": jqn}, []
    if settings.reference:
        settings.releases[REFERENCE] = load_release(settings.reference)
    if settings.compilation_cache:
        enable_compilation_cache(settings.compilation_cache)
    warnings.simplefilter("ignore")  # the baselines warn whenever a zero tolerance is not met
    for library in [] if settings.no_baselines else LIBRARIES:
        if importlib.util.find_spec(library):
            importlib.import_module(library)  # so that no import is timed
            settings.libraries.append(library)
        else:
            print(f"Skipping {library}, which is not installed.")
    for dtype in settings.dtypes:
        settings.dtype = dtype
        jax.config.update("jax_enable_x64", settings.dtype == "float64")
        print(f"\n## {settings.dtype}, jax {jax.__version__}, {jax.devices()[0].device_kind}")
        for argument in settings.suites:
            for suite in GROUPS.get(argument, [argument]):
                pkgutil.resolve_name(f"benchmarks.suites.{SUITES[suite]}")(settings)
                jax.clear_caches()  # each program maps memory, and Linux limits the mappings


if __name__ == "__main__":
    main()
