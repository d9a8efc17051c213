"""`jqn.optax` against optax, and in the cases where optax's L-BFGS stalls."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from support import RecordingLoss, make_random_quadratic, record_compilations

import jqn

MATRIX, CENTER = make_random_quadratic(0, 4, 100)
START = {"a": np.array([2.0, -1.0]), "b": np.array([0.5, 3.0])}


def flatten(params):
    return jnp.concatenate([params["a"], params["b"]])


def convex_loss(params, center=CENTER):
    """Minimal at `center`, and not quadratic."""
    offset = flatten(params) - center
    return 0.5 * offset @ MATRIX @ offset + jnp.sum(offset**4) + 1


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def make_step(optimizer, loss=convex_loss, *, cached=True):
    """optax's documented step. Keyword arguments go to the loss."""

    def step(params, state, **extra):
        if cached:
            value, grad = optax.value_and_grad_from_state(loss)(params, state=state, **extra)
        else:
            value, grad = jax.value_and_grad(loss)(params, **extra)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss, **extra
        )
        return optax.apply_updates(params, updates), state

    return step


def make_gradient_only_step(optimizer, loss=convex_loss):
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(step, params, state, steps, **extra):
    path = []
    for _ in range(steps):
        params, state = step(params, state, **extra)
        path.append(params)
    return path, state


def compute_iterates(optimizer, loss=convex_loss, start=START, steps=40, **options):
    step = jax.jit(make_step(optimizer, loss, **options))
    return train(step, start, optimizer.init(start), steps)[0]


def minimize_with_b_fixed():
    return jqn.newton(lambda a: convex_loss({"a": a, "b": START["b"]}), START["a"]).params


LBFGS = jqn.optax.lbfgs()
STEP = jax.jit(make_step(LBFGS))


def test_state_has_the_optax_fields_and_the_step_compiles_once():
    params = jax.tree.map(jnp.asarray, START)
    params, state = STEP(params, LBFGS.init(params), center=CENTER)
    with record_compilations() as compile_events:
        path, state = train(STEP, params, state, 4, center=CENTER)
    assert not compile_events
    assert isinstance(LBFGS, optax.GradientTransformationExtraArgs)
    assert optax.tree.get(state, "count") == 5
    assert optax.tree.get(state, "num_linesearch_steps") >= 1
    assert optax.tree.get(state, "decrease_error") == 0
    value, grad = jax.value_and_grad(convex_loss)(path[-1])
    np.testing.assert_allclose(optax.tree.get(state, "value"), value, rtol=1e-13)
    np.testing.assert_allclose(flatten(optax.tree.get(state, "grad")), flatten(grad), rtol=1e-11)


def test_a_converged_state_follows_new_data_and_survives_a_checkpoint():
    path, state = train(STEP, START, LBFGS.init(START), 80, center=CENTER)
    np.testing.assert_allclose(flatten(path[-1]), CENTER, atol=1e-9)
    state = serialization.from_bytes(LBFGS.init(START), serialization.to_bytes(state))
    path, _ = train(STEP, path[-1], state, 50, center=CENTER + 1)
    np.testing.assert_allclose(flatten(path[-1]), CENTER + 1, atol=1e-9)


def test_a_loss_that_is_not_finite_leaves_the_parameters_and_the_state_usable():
    path, state = train(STEP, START, LBFGS.init(START), 3, center=CENTER * np.nan)
    np.testing.assert_array_equal(flatten(path[-1]), flatten(START))
    path, _ = train(STEP, path[-1], state, 40, center=CENTER)
    np.testing.assert_allclose(flatten(path[-1]), CENTER, atol=1e-9)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {"linesearch": None, "learning_rate": 0.5, "memory_size": 2}),
        (5000, {"linesearch": None, "learning_rate": optax.linear_schedule(0.0, 0.7, 3)}),
        (20, {"linesearch": optax.scale_by_zoom_linesearch(20), "scale_init_precond": False}),
    ],
)
def test_iterates_match_optax_without_a_jqn_search(size, options):
    def cosine_loss(x):  # starts where the curvature is negative
        return jnp.sum(jnp.cos(x) * np.linspace(1, 3, size) + 0.05 * x**2)

    start = np.random.default_rng(0).uniform(0.1, 0.4, size)
    actual, expected = (
        compute_iterates(make(**options), cosine_loss, start, 12, cached=False)
        for make in (jqn.optax.lbfgs, optax.lbfgs)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.slow
def test_scale_by_lbfgs_has_the_optax_sign_and_derivative():
    def compute_unrolled_loss(transformation, center):
        def step(carry, _):
            params, state = carry
            updates, state = transformation.update(
                jax.grad(convex_loss)(params, center), state, params
            )
            return (optax.tree.add_scale(params, -0.5, updates), state), None

        (params, _), _ = jax.lax.scan(step, (START, transformation.init(START)), length=4)
        return convex_loss(params)

    actual, expected = (
        jax.jit(jax.value_and_grad(functools.partial(compute_unrolled_loss, make(3))))(CENTER)
        for make in (jqn.optax.scale_by_lbfgs, optax.scale_by_lbfgs)
    )
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-10)
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bfgs", "dfp", "broyden"])
def test_dense_methods_take_the_steps_of_the_solvers(name):
    start = np.array([-1.2, 1.0, 0.5])
    solver = jqn.solver(rosenbrock, method=name)
    state = solver.init(start)
    for actual in compute_iterates(getattr(jqn.optax, name)(), rosenbrock, start, 10):
        state = solver.step(state)
        # DFP starts from a large matrix, which magnifies rounding.
        np.testing.assert_allclose(actual, state.params, atol=1e-4 if name == "dfp" else 1e-7)


def test_lbfgs_takes_the_steps_of_the_solver():
    solver = jqn.solver(convex_loss, args=(CENTER,), memory=10)
    state = solver.init(START)
    for actual in train(STEP, START, LBFGS.init(START), 10, center=CENTER)[0]:
        state = solver.step(state)
        np.testing.assert_allclose(flatten(actual), flatten(state.params), atol=1e-7)


@pytest.mark.slow
def test_forward_mode_differentiates_the_iterates():
    @jax.jit
    def compute_iterate(center, step_count):
        step = functools.partial(make_step(LBFGS), center=center)
        carry = START, LBFGS.init(START)
        return flatten(jax.lax.fori_loop(0, step_count, lambda _, c: step(*c), carry)[0])

    compute_jacobian = jax.jit(jax.jacfwd(compute_iterate))
    np.testing.assert_allclose(compute_jacobian(CENTER, 60), np.eye(4), atol=1e-5)
    differences = [
        compute_iterate(CENTER + offset, 4) - compute_iterate(CENTER - offset, 4)
        for offset in 1e-6 * np.eye(4)
    ]
    expected = np.transpose(differences) / 2e-6
    np.testing.assert_allclose(compute_jacobian(CENTER, 4), expected, atol=1e-6)


@pytest.mark.parametrize("search", [jqn.StrongWolfe(), optax.scale_by_zoom_linesearch(20)])
def test_concrete_extra_arguments_stay_concrete(search):
    def loss(x, weight, mask, target):
        return weight * jnp.sum((x[mask] - np.log(target)) ** 2) if weight > 0 else 0.0

    extra = {"weight": 2.0, "mask": np.array([True, False, True]), "target": np.array([2.0, 5.0])}
    optimizer, start = jqn.optax.lbfgs(linesearch=search), jnp.zeros(3)
    step = make_step(optimizer, loss, cached=False)
    path, _ = train(step, start, optimizer.init(start), 4, **extra)
    np.testing.assert_allclose(path[-1], np.log([2, 1, 5]), atol=1e-10)


def trace_masked_update(value_fn):
    optimizer = optax.masked(jqn.optax.lbfgs(value_fn=value_fn), {"a": True, "b": False})
    return jax.eval_shape(optimizer.update, START, optimizer.init(START), START)


@pytest.mark.parametrize(
    ("value_fn", "error_type", "pattern"),
    [
        (lambda p: jnp.sum(p["typo"]), KeyError, "typo"),
        (lambda p: jnp.sum(p["a"] + jnp.ones(3)), TypeError, "incompatible shapes"),
        (lambda p: p["a"].no_method(), AttributeError, "no_method"),
        (lambda p: float(p["a"][0]), jax.errors.ConcretizationTypeError, "float"),
        (lambda p: p["a"], TypeError, "real scalar"),
        (lambda p, data: jnp.sum(p["a"]), TypeError, "data"),
        (lambda p: jnp.sum(p["b"]) * undefined, NameError, "undefined"),  # noqa: F821
    ],
)
def test_a_mask_does_not_hide_a_bug_in_value_fn(value_fn, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        trace_masked_update(value_fn)


@pytest.mark.parametrize(
    "value_fn",
    [
        lambda p: p["b"][0],
        lambda p: p["a"] @ p["b"],
        lambda p: p["b"].sum(),
        lambda p: p["b"].layer.sum(),
        lambda p: jnp.concatenate(jax.tree.leaves(p)) @ CENTER,
    ],
)
def test_a_value_fn_that_needs_a_masked_parameter_is_accepted(value_fn):
    trace_masked_update(value_fn)


def test_a_dense_method_rejects_a_huge_matrix():
    with pytest.raises(ValueError, match=r"jqn\.optax\.lbfgs"):
        jqn.optax.bfgs().init(jax.ShapeDtypeStruct((100_000,), jnp.float32))


def test_a_rescaled_update_is_not_given_the_gradient_of_another_point():
    optimizer = optax.chain(jqn.optax.lbfgs(), optax.scale(0.5))
    cached, recomputed = (
        compute_iterates(optimizer, steps=60, cached=flag) for flag in (True, False)
    )
    np.testing.assert_allclose(
        list(map(flatten, cached[:15])), list(map(flatten, recomputed[:15])), rtol=1e-8
    )
    np.testing.assert_allclose(flatten(cached[-1]), CENTER, atol=1e-8)


def test_a_projected_gradient_keeps_the_steps_in_its_subspace():
    def subtract_mean(updates, _):
        return jax.tree.map(lambda leaf: leaf - flatten(updates).mean(), updates)

    path = compute_iterates(
        optax.chain(optax.stateless(subtract_mean), jqn.optax.lbfgs()), steps=25
    )
    np.testing.assert_allclose([flatten(p).sum() for p in path], flatten(START).sum(), rtol=1e-9)
    assert np.ptp(flatten(jax.grad(convex_loss)(path[-1]))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("form", ["whole loss", "plain call", "loss of the part"])
def test_a_frozen_group(form):
    def partial_loss(params):
        return convex_loss({"a": params["a"], "b": START["b"]})

    inner = jqn.optax.lbfgs(value_fn=partial_loss if form == "loss of the part" else convex_loss)
    groups = {"fit": inner, "freeze": optax.set_to_zero(), "unused": jqn.optax.lbfgs()}
    optimizer = optax.partition(groups, {"a": "fit", "b": "freeze"})
    step = (
        make_step(optimizer, cached=False)
        if form == "whole loss"
        else make_gradient_only_step(optimizer)
    )
    path, _ = train(jax.jit(step), START, optimizer.init(START), 100)
    expected = minimize_with_b_fixed()
    np.testing.assert_array_equal(path[-1]["b"], START["b"])
    np.testing.assert_allclose([p["a"] - expected for p in path[20:]], 0, atol=1e-7)


def test_combined_with_adam_under_masks():
    optimizer = optax.chain(
        optax.masked(jqn.optax.lbfgs(), {"a": True, "b": False}),
        optax.masked(optax.adam(0.05), {"a": False, "b": True}),
    )
    path = compute_iterates(optimizer, steps=1600, cached=False)  # Adam converges more slowly
    np.testing.assert_allclose(flatten(path[-1]), CENTER, atol=1e-3)


def test_inject_hyperparams_traces_the_memory_size_and_the_learning_rate():
    optimizer = optax.inject_hyperparams(jqn.optax.lbfgs)(learning_rate=0.0, memory_size=3)
    step = jax.jit(make_step(optimizer))
    path, state = train(step, START, optimizer.init(START), 2)
    np.testing.assert_array_equal(flatten(path[-1]), flatten(START))
    state.hyperparams["learning_rate"] = jnp.ones_like(state.hyperparams["learning_rate"])
    path, _ = train(step, START, state, 60)
    np.testing.assert_allclose(flatten(path[-1]), CENTER, atol=1e-8)


@pytest.mark.parametrize("search", [jqn.WeakWolfe(), optax.scale_by_zoom_linesearch(20)])
def test_an_unjitted_step_with_fresh_closures_and_aux_does_not_recompile(search):
    optimizer, params = jqn.optax.lbfgs(linesearch=search), jax.tree.map(jnp.asarray, START)
    state, gradient, values = optimizer.init(params), jax.jit(jax.grad(convex_loss)), []

    def step(params, state):
        center = CENTER.copy()
        updates, state = optimizer.update(
            gradient(params),
            state,
            params,
            value_fn=lambda p: (convex_loss(p, center), {"any": "aux"}),
        )
        values.append(optax.tree.get(state, "value"))
        return optax.apply_updates(params, updates), state

    params, state = step(params, state)
    with record_compilations() as compile_events:
        path, _ = train(step, params, state, 3)
    assert not compile_events
    assert np.all(np.diff(values) < 0) and np.isclose(values[-1], convex_loss(path[-1]))


def test_steps_after_convergence_are_finite_and_need_few_evaluations():
    # `jqn.optax` leaves the matrix precision unchanged, and a GPU defaults to TF32.
    with jax.enable_x64(False), jax.default_matmul_precision("highest"):
        rng = np.random.default_rng(0)
        x, y = rng.normal(size=(40, 3)), rng.normal(size=40)

        def network(p):
            return jnp.mean((jnp.tanh(x @ p[1:]) @ p[0] - y) ** 2) + 0.01 * jnp.sum(p**2)

        loss, start = RecordingLoss(network), jnp.asarray(rng.normal(size=(4, 5)))
        step = make_step(LBFGS, loss)
        run = jax.jit(lambda c: jax.lax.fori_loop(0, 1000, lambda _, c: step(*c), c))
        carry = run((start, LBFGS.init(start)))
        min_value = loss.pop_values().min()
        params, state = run(carry)
        assert len(loss.pop_values()) <= 250
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((params, state)))
        assert network(params) <= min_value * (1 + 1e-6)
        assert np.abs(jax.grad(network)(params)).max() < 1e-5


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "complex64"])
def test_dtypes_stay_fixed(kind):
    target = jnp.array([1.0, -2.0, 0.5]).astype(kind) * (1 + 1j if kind == "complex64" else 1)

    def loss(z):
        return jnp.sum(jnp.array([1, 3, 9]) * (jnp.conj(z - target) * (z - target)).real)

    def step(carry, _):
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = LBFGS.update(
            grad.conj(), state, params, value=value, grad=grad, value_fn=loss
        )
        assert updates.dtype == kind
        return (optax.apply_updates(params, updates), state), None

    start = jnp.zeros(3, kind)
    (params, _), _ = jax.lax.scan(step, (start, LBFGS.init(start)), length=20)
    assert abs(params - target).max() <= 8 * jnp.finfo(kind).eps


INPUTS = np.random.default_rng(1).normal(size=(12, 2)) * [1, 30]
TARGETS = INPUTS @ [[2.0], [-0.1]] + 1


def test_flax_train_state_evaluates_once_in_each_trial():
    loss = RecordingLoss(convex_loss)
    state = TrainState.create(apply_fn=None, params=START, tx=jqn.optax.lbfgs(value_fn=loss))
    step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(convex_loss)(state.params)))
    trials = 0
    for _ in range(25):
        state = step(state)
        trials += optax.tree.get(state.opt_state, "num_linesearch_steps")
    assert len(loss.pop_values()) == trials + 1
    np.testing.assert_allclose(flatten(state.params), CENTER, atol=1e-6)


def test_nnx_optimizer():
    model = nnx.Linear(2, 1, param_dtype=float, rngs=nnx.Rngs(0))
    graph, _ = nnx.split(model)

    def loss(model):
        return jnp.mean((model(INPUTS) - TARGETS) ** 2)

    lbfgs = jqn.optax.lbfgs(value_fn=lambda params: loss(nnx.merge(graph, params)))
    optimizer = nnx.Optimizer(model, lbfgs, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model)))
    for _ in range(20):
        step(model, optimizer)
    np.testing.assert_allclose(model.kernel[...], [[2.0], [-0.1]], atol=1e-7)


def test_equinox_model_with_filtered_gradients():
    model = eqx.nn.MLP(2, 1, 2, 1, activation=lambda x: x, key=jax.random.key(0))

    def loss(model):
        return jnp.mean((jax.vmap(model)(INPUTS) - TARGETS) ** 2)

    @eqx.filter_jit
    def step(model, state):
        value, grad = eqx.filter_value_and_grad(loss)(model)
        updates, state = LBFGS.update(grad, state, model, value=value, grad=grad, value_fn=loss)
        return eqx.apply_updates(model, updates), state

    path, _ = train(step, model, LBFGS.init(eqx.filter(model, eqx.is_inexact_array)), 50)
    assert loss(path[-1]) < 1e-14


def test_tree_map_params_reaches_the_gradient():
    state = optax.tree_map_params(LBFGS, lambda leaf: leaf + 1, LBFGS.init(START))
    np.testing.assert_array_equal(flatten(optax.tree.get(state, "grad")), 1)


def update(optimizer, **extra):
    return optimizer.update(START, optimizer.init(START), START, **extra)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: update(LBFGS), r"value_fn=loss_fn\n(.|\n)*jqn.optax.lbfgs\(value_fn=loss_fn\)"),
        (
            lambda: update(LBFGS, value_fn=convex_loss, centre=CENTER),
            "centre, which value_fn does not",
        ),
        (lambda: update(jqn.optax.lbfgs(has_aux=True), value_fn=convex_loss), "has_aux is True"),
        (lambda: LBFGS.update(START, LBFGS.init(START)), r"update\(grads, state, params\)"),
        (lambda: jqn.optax.lbfgs(linesearch="zoom"), "linesearch must be"),
        (lambda: jqn.optax.lbfgs(memory_size=0), "memory_size must be"),
        (lambda: jqn.optax.lbfgs(value_fn=1.0), "static_args='value_fn'"),
        (lambda: jax.jit(lambda m: jqn.optax.lbfgs(memory_size=m).init(START))(3), "Python number"),
    ],
)
def test_invalid_calls_raise_with_a_hint(call, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        call()
