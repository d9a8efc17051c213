"""The state of a solve as users hold it."""

import functools
import itertools
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jqn.execution.packed_steps import PackedState
from jqn.minimizer.state import FORMAT_VERSION, MinimizerState
from jqn.numerics import trees
from jqn.numerics.trees import Placeholder, PyTree
from jqn.serialization import schema, storage
from jqn.serialization.storage import StateMetadata


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["_arrays", "_metadata"], meta_fields=[]
)
class State:
    """Everything that a solve carries from one step to the next, in fixed-size arrays.

    It is a pytree. Pass it to a solver as `state=` to resume. Store it with `to_dict` or pickle.

    >>> import jqn
    >>> def loss(x):
    ...     return (x - 2) ** 4 + x**2
    >>> stored = jqn.lbfgs(loss, 0.0, max_steps=2).state.to_dict()
    >>> state = jqn.State.from_dict(stored, like=0.0)
    >>> bool(jqn.lbfgs(loss, state.params, state=state).success)
    True
    """

    def __init__(
        self, _arrays: dict[str, Array], _metadata: StateMetadata, packed: PackedState | None = None
    ) -> None:
        """With `packed`, `_arrays` holds only the template, until all arrays are needed."""
        self._known_arrays, self._metadata, self._packed = _arrays, _metadata, packed

    @property
    def params(self) -> PyTree:
        leaves = self._unpack("point.x")
        return trees.unwrap_static_leaves(trees.combine_params(self._template, leaves))

    @property
    def value(self) -> Array:
        packed = self._packed
        return self._known_arrays["point.value"] if packed is None else packed.value

    @property
    def grad_norm(self) -> Array:
        return self._get_arrays("point.grad_norm")[0]

    @property
    def steps(self) -> Array:
        return self._get_arrays("steps")[0]

    @property
    def done(self) -> Array:
        packed = self._packed
        return self._known_arrays["exit_code"] >= 0 if packed is None else packed.is_done

    @property
    def method(self) -> str:
        return self._metadata.method

    @property
    def version(self) -> Array:
        """The version of the format. It is an array, so that it is stored with the others."""
        return self._arrays["version"]

    def to_dict(self) -> dict[str, np.ndarray]:
        """The stored form: a flat dict of NumPy arrays, which every later release can open."""
        return storage.write_arrays(self._arrays, self._metadata)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], like: PyTree) -> State:
        """Undo `to_dict`. `like` has the structure of the parameters, which is not stored."""
        _register_with_flax()
        template = trees.partition_params(like)[1]
        if isinstance(stored, Mapping):  # `read_arrays` rejects anything else
            named = _name_placeholders(template)
            present = jax.tree.map(lambda name: name if name in stored else None, named)
            template = trees.replace_placeholders(template, present)
        return cls(*storage.read_arrays(stored, template))

    # Stored pickles name `jqn.state.State.from_dict`, which must therefore stay where it is.
    def __reduce__(self) -> tuple[Any, ...]:
        like = trees.replace_placeholders(
            self._template, itertools.repeat(np.zeros((), np.float32))
        )
        return State.from_dict, (self.to_dict(), trees.unwrap_static_leaves(like))

    def __repr__(self) -> str:
        return f"State(method={self.method!r}, steps={self.steps}, value={self.value})"

    @classmethod
    def _encode(
        cls, state: MinimizerState, metadata: StateMetadata, template: PyTree, version: Array | None
    ) -> State:
        """Without `version`, that array costs its dispatch only if all arrays are needed."""
        arrays = schema.encode(state) | _encode_template(metadata, template)
        return cls(arrays if version is None else arrays | {"version": version}, metadata)

    @classmethod
    def _from_packed(cls, packed: PackedState, metadata: StateMetadata, template: PyTree) -> State:
        return cls(_encode_template(metadata, template), metadata, packed)

    @property
    def _arrays(self) -> dict[str, Array]:
        """By stored name, so that a restored state has the structure of a live one."""
        if (packed := self._packed) is not None:
            arrays = schema.encode(packed.unpack()) | self._known_arrays
            self._known_arrays, self._packed = arrays, None
        if "version" not in (arrays := self._known_arrays):
            with jax.ensure_compile_time_eval():  # no tracer may stay in this state
                arrays["version"] = lax.full_like(arrays["steps"], FORMAT_VERSION)
        return self._known_arrays

    def _get_arrays(self, *names: str) -> list[Array]:
        """These arrays of the minimizer's state, without unpacking the others."""
        if (packed := self._packed) is None:
            return [self._known_arrays[name] for name in names]
        return packed.get_leaves(list(map(schema.get_names(packed.structure).index, names)))

    def _unpack(self, name: str) -> list[Array]:
        """The leaves of the vector with this stored name."""
        layout = self._metadata.layout
        unpack = layout.unpack
        for _ in range(self.value.ndim):
            unpack = jax.vmap(unpack)
        return unpack(tuple(self._get_arrays(*(f"{name}.{i}" for i in range(len(layout.groups))))))

    @property
    def _template(self) -> PyTree:
        leaves = map(self._known_arrays.__getitem__, _name_leaves(self._metadata))
        return self._metadata.template_structure.unflatten(leaves)


def _encode_template(metadata: StateMetadata, template: PyTree) -> dict[str, Array]:
    _register_with_flax()
    return dict(zip(_name_leaves(metadata), jax.tree.leaves(template), strict=True))


def _name_placeholders(template: PyTree) -> list[Placeholder]:
    """The stored names of what can be frozen. They show `from_dict` what is, as `like` does not."""
    count = len(trees.get_placeholders(template))
    return [Placeholder(f"template.start.{i}", f"template.mask.{i}") for i in range(count)]


def _name_leaves(metadata: StateMetadata) -> list[str]:
    """The stored name of each array in the template."""
    structure = metadata.template_structure
    if not structure.num_leaves:
        return []
    template = structure.unflatten(range(structure.num_leaves))
    names: dict[int | None, str] = {}
    for node, named in zip(
        trees.get_placeholders(template).values(), _name_placeholders(template), strict=True
    ):
        names |= {node.start: named.start, node.mask: named.mask}
    return [names.get(i, f"template.{i}") for i in range(structure.num_leaves)]


def _register_with_flax() -> None:
    """Flax is no dependency: whoever is going to store a state with it has imported it."""
    if serialization := sys.modules.get("flax.serialization"):
        serialization.register_serialization_state(
            State, State.to_dict, _restore_like, override=True
        )


def _restore_like(template: State, stored: Mapping[str, Any]) -> State:
    return State.from_dict(stored, template.params)
