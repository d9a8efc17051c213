"""Linear solves inside `shard_map`, whose operands vary over different axes of the mesh.

`custom_linear_solve` gives all its operands the same axes. So an operand that the devices share is
embedded by E, which keeps it on the first device and is zero on the others. EᵀE = I, so EAEᵀ
has the solves, the transpose and the derivatives of A. Outside `shard_map`, E is the identity.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqn.numerics import sharding

type Axes = frozenset[Any]


def solve_linear[Tree](
    multiply: Callable[[Tree], Tree],
    b: Tree,
    solve: Callable[[Tree], Tree],
    transpose_solve: Callable[[Tree], Tree] | None = None,
    *,
    symmetric: bool = False,
) -> Tree:
    """`lax.custom_linear_solve`, with a result whose leaves vary like those of `b`."""
    axes = sharding.get_varying_axes(b)
    if jax.sharding.get_abstract_mesh().manual_axes:
        multiply_embedded, axes = _embed_operator(multiply, b)
    else:
        multiply_embedded = jax.jit(multiply)

    # JAX also marks all that a solve reads as varying, which only a call accepts.
    def embed_solve(function: Callable[[Tree], Tree]) -> Callable[[Any, Tree], Tree]:
        jitted = jax.jit(lambda z: _embed(function(unmark_like(z, b)), axes))
        return lambda _, z: jitted(z)

    result = lax.custom_linear_solve(
        multiply_embedded,
        _embed(b, axes),
        embed_solve(solve),
        None if transpose_solve is None else embed_solve(transpose_solve),
        symmetric=symmetric,
    )
    return unmark_like(result, b)


def _embed_operator[Tree](
    multiply: Callable[[Tree], Tree], like: Tree
) -> tuple[Callable[[Tree], Tree], Axes]:
    """EAEᵀ and its axes. What A reads has derivatives, so it is embedded too."""
    jaxpr = jax.make_jaxpr(multiply)(like)
    constants = list(jaxpr.consts)
    axes = sharding.get_varying_axes((like, constants))
    embedded_constants = _embed(constants, axes)

    @jax.checkpoint  # otherwise the transpose reads the unmarked constants
    def multiply_embedded(z: Tree) -> Tree:
        operands, z = unmark_like((embedded_constants, z), (constants, like))
        outputs = jax.core.eval_jaxpr(jaxpr, operands, *jax.tree.leaves(z))
        return _embed(jax.tree.unflatten(jax.tree.structure(like), outputs), axes)

    return multiply_embedded, axes


def _embed[Tree](tree: Tree, axes: Axes) -> Tree:
    """E for each leaf, along those of `axes` over which it does not vary."""
    return jax.tree.map(lambda x: _keep_first(x, axes - sharding.get_varying_axes(x)), tree)


def unmark_like[Tree](tree: Tree, like: Tree) -> Tree:
    """Eᵀ: each leaf of the first device, along the axes over which that of `like` does not vary."""

    def unmark_leaf(leaf: Array, like: Array) -> Array:
        axes = sharding.get_varying_axes(like)
        return sum_except(_keep_first(leaf, sharding.get_varying_axes(leaf) - axes), axes)

    return jax.tree.map(unmark_leaf, tree, like)


def sum_except(array: Array, kept_axes: Axes) -> Array:
    """The sum over all other axes along which `array` varies. That of booleans is their `any`."""
    if not (axes := tuple(sorted(sharding.get_varying_axes(array) - kept_axes))):
        return array
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = lax.psum(jax.random.key_data(array), axes)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return lax.psum(array, axes).astype(array.dtype)


def _keep_first(array: Array, axes: Axes) -> Array:
    if not axes:
        return array
    return jnp.where(lax.axis_index(tuple(sorted(axes))) == 0, array, jnp.zeros_like(array))
