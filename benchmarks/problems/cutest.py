"""The CUTEst problems of `cutest.json`, from the package sif2jax."""

import importlib
import importlib.util
import json
import pathlib
import sys
import types

import jax
import numpy as np

from benchmarks.problems import Task


def import_without_parents(module: str) -> types.ModuleType:
    """Import a module under empty parents, since the real ones import every problem."""
    parts = module.split(".")
    root = sys.modules.get("sif2jax")
    (path,) = (
        root.__path__ if root else importlib.util.find_spec("sif2jax").submodule_search_locations
    )
    for depth in range(1, len(parts)):
        parent = types.ModuleType(".".join(parts[:depth]))
        parent.__path__ = [str(pathlib.Path(path, *parts[1:depth]))]
        sys.modules.setdefault(parent.__name__, parent)
    return importlib.import_module(module)


def read_index() -> list[dict]:
    """Per problem: `name`, `module`, `bounded`, `n`, `f_start` and `f_lowest_known`."""
    return json.loads(pathlib.Path(__file__).with_suffix(".json").read_text("utf-8"))


def load_task(record: dict) -> Task:
    with jax.enable_x64(True):
        source = getattr(import_without_parents(record["module"]), record["name"])()
        x0, bounds = np.array(source.y0, float), None
        if record["bounded"]:
            bounds = tuple(np.array(bound, float) for bound in source.bounds)
            x0 = np.clip(x0, *bounds)
    return Task(
        lambda x: source.objective(x, source.args), x0, (), record["f_lowest_known"], bounds
    )
