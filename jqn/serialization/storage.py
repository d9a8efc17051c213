"""The stored form of a state: named NumPy arrays, a version, and a header that describes them."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqn.minimizer.state import FORMAT_VERSION
from jqn.numerics import sharding, trees
from jqn.numerics.layout import Layout
from jqn.numerics.trees import PyTree
from jqn.serialization.migration import migrate_version_1

_RECOVERY_HINT = "Restore another copy, or solve without state=."


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class StateMetadata:
    """All that is static about a state."""

    method: str
    memory: int | None
    layout: Layout
    template_structure: Any

    @property
    def paths(self) -> list[str]:
        structure = self.template_structure
        return format_paths(structure.unflatten(range(structure.num_leaves)))


def format_paths(template: PyTree) -> list[str]:
    return list(map(jax.tree_util.keystr, trees.get_leaf_paths(template)))


def validate_version(version: Any) -> None:
    """Raise unless this release knows the version, or cannot read it yet."""
    if isinstance(version, jax.Array) and not sharding.is_readable(version):
        return
    versions = np.unique(version)
    if versions.dtype.kind not in "iu" or (versions < 1).any():
        raise ValueError(f"This is no state of jqn: its version is {version!r}. {_RECOVERY_HINT}")
    if (versions > FORMAT_VERSION).any():
        raise ValueError(
            f"The state has format version {versions.max()}, and this release of jqn reads up to "
            f"version {FORMAT_VERSION}. Upgrade jqn."
        )


def write_arrays(arrays: dict[str, Array], metadata: StateMetadata) -> dict[str, np.ndarray]:
    if trees.is_traced(arrays):
        raise TypeError("A traced state cannot be stored. Return it from jit or vmap first.")
    validate_version(arrays["version"])
    stored = {name: _convert_to_numpy(array) for name, array in arrays.items() if name != "version"}
    layout = metadata.layout
    header = {
        "method": metadata.method,
        "memory": metadata.memory,
        "paths": metadata.paths,
        "shapes": layout.shapes,
        "dtypes": [dtype.name for dtype in layout.dtypes],
        "groups": layout.groups,
        "is_spread": layout.may_be_sharded,
        "arrays": {name: _get_type_name(arrays[name]) for name in stored},
    }
    stored["header"] = np.array(bytearray(json.dumps(header, sort_keys=True).encode()), np.uint8)
    return stored | {
        "version": np.array(FORMAT_VERSION, np.int32),
        "checksum": _compute_checksum(stored),
    }


def read_arrays(
    stored: Mapping[str, Any], template: PyTree
) -> tuple[dict[str, Array], StateMetadata]:
    """The arrays in the current version, whichever they were stored in."""
    if not isinstance(stored, Mapping) or "version" not in stored:
        raise ValueError(
            f"This {type(stored).__name__} is no stored state of jqn, since it has no entry "
            "'version'. Pass the dict that state.to_dict() gave."
        )
    validate_version(stored["version"])
    header, verified = _verify_checksum(stored)  # first, since it covers the stored names
    arrays: Any = {
        name: _restore_dtype(verified[name], kind) for name, kind in header["arrays"].items()
    }
    if stored["version"] == 1:
        arrays = migrate_version_1(arrays, header["method"])
    paths, structure = format_paths(template), jax.tree.structure(template)
    extra_count = sum(name.startswith("template.") for name in arrays)
    if paths != header["paths"] or extra_count != len(jax.tree.leaves(template)):
        raise ValueError(
            f"`like` must have the structure of the stored parameters, but "
            f"{describe_difference(header['paths'], paths)}. Pass the start of the solve that was "
            "stored."
        )
    layout = Layout(
        shapes=tuple(map(tuple, header["shapes"])),
        dtypes=tuple(map(jnp.dtype, header["dtypes"])),
        groups=tuple(map(tuple, header["groups"])),
        may_be_sharded=header["is_spread"],
    )
    arrays["version"] = np.full_like(arrays["steps"], FORMAT_VERSION)
    metadata = StateMetadata(
        method=header["method"],
        memory=header["memory"],
        layout=layout,
        template_structure=structure,
    )
    return jax.tree.map(jnp.array, arrays), metadata


def describe_difference(state_paths: list[str], given_paths: list[str]) -> str:
    """Where the paths of a state's parameters differ from others."""
    if [""] in (state_paths, given_paths) and state_paths != given_paths:
        return f"only the {'state' if state_paths == [''] else 'given one'} is a single array"
    if missing := [path for path in state_paths if path not in given_paths]:
        return f"only the state has a leaf params{missing[0]}"
    if added := [path for path in given_paths if path not in state_paths]:
        return f"the state has no leaf params{added[0]}"
    return "their order or their other arrays differ"


def _verify_checksum(stored: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        header = json.loads(np.asarray(stored["header"]).tobytes())
        arrays = {name: np.asarray(stored[name]) for name in (*header["arrays"], "header")}
        is_intact = np.array_equal(stored["checksum"], _compute_checksum(arrays))
    except KeyError as error:
        raise ValueError(
            f"The stored state is damaged or foreign: it has no entry {error}. {_RECOVERY_HINT}"
        ) from None
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The stored state is damaged or foreign: its header cannot be read. {_RECOVERY_HINT}"
        ) from error
    if not is_intact:
        raise ValueError(
            "The stored state is damaged: its arrays do not match their checksum. If they passed "
            f"through JAX with x64 off, switch it on before loading. {_RECOVERY_HINT}"
        )
    return header, arrays


def _compute_checksum(stored: dict[str, np.ndarray]) -> np.ndarray:
    total = 0
    for name, array in sorted(stored.items()):
        total = zlib.crc32(f"{name} {array.dtype.name} {array.shape}".encode(), total)
        total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return np.array(total, np.uint32)


def _is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _get_type_name(array: Array) -> str:
    return f"key {jax.random.key_impl(array)}" if _is_key(array) else array.dtype.name


def _convert_to_numpy(array: Array) -> np.ndarray:
    """`array` in one of NumPy's own dtypes, which every file format has."""
    converted = np.array(jax.random.key_data(array) if _is_key(array) else array)
    return converted if converted.dtype.isbuiltin == 1 else converted.astype(np.float32)


def _restore_dtype(array: np.ndarray, type_name: str) -> Any:
    if type_name.startswith("key "):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=type_name.removeprefix("key "))
    if jax.dtypes.canonicalize_dtype(type_name) != type_name:
        raise ValueError(
            f"The stored state is in {type_name}, and x64 is off. Call "
            "jax.config.update('jax_enable_x64', True) before loading it."
        )
    return array.astype(jnp.dtype(type_name), copy=False)
