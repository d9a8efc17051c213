"""Eager calls, `jit`, `vmap` and stepping."""

import functools
import gc
import itertools
import re
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import convex_loss, rosenbrock
from jax.experimental.ode import odeint
from support import CONVEX_MINIMIZER, collect_states, compute_max_error, record_compilations

import jqn
from jqn import Status

START = np.array([-1.2, 1.0, 0.3])


def test_same_computation_does_not_compile_again():
    def solve(k):
        shift, weight = jnp.asarray(np.full(3, k)), jnp.asarray(np.array(k))
        table, lower_weight = np.arange(3.0) * k, np.array(k)
        return jqn.lbfgs(
            lambda x, extra: (
                weight * jnp.sum(jax.nn.relu(x - shift - table - extra) ** 2) / k
                + lower_weight * jnp.sum(jax.nn.relu(shift + table + extra - x) ** 2)
            ),
            START * k,
            (k,),
            gtol=1e-9 * k,
            max_steps=int(100 * k),
            max_evals=None if k == 1 else 500,
        )

    with record_compilations() as first:
        solve(1.0)
    with record_compilations() as later_compiles:
        results = [solve(k) for k in (2.0, 3.0)]
    assert first and not later_compiles
    for k, result in zip((2, 3), results, strict=True):
        assert compute_max_error(result, k * np.arange(2, 5)) < 1e-8


class Setting:
    value = None


def nested_in_jit(x):
    center = Setting.value
    return jax.jit(lambda x: jnp.sum((x - center) ** 2))(x)


def nested_in_scan(x):
    return jax.lax.scan(lambda total, _: (total + (x - Setting.value) ** 2, None), 0 * x, length=2)[
        0
    ]


def only_in_a_custom_rule(x):
    @jax.custom_vjp
    def loss(x):
        return 1e20 + 0 * x.sum()

    loss.defvjp(lambda x: (loss(x), x), lambda x, cotangent: (cotangent * (x - Setting.value),))
    return loss(x)


def in_a_callback(x):
    center = np.float32(Setting.value)
    return (x - jax.pure_callback(lambda: center, center)) ** 2


@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        *itertools.product(
            [
                lambda x: (x - Setting.value) ** 2,
                nested_in_jit,
                nested_in_scan,
                only_in_a_custom_rule,
            ],
            [float, np.array, jnp.array],
        ),
        (in_a_callback, float),  # it converts every kind to np.float32
    ],
)
def test_rebound_value_is_never_stale(loss, kind):
    for value in (2.0, 5.0):
        Setting.value = kind(value)
        assert compute_max_error(jqn.lbfgs(loss, 0.0), value) < 1e-7


def test_array_changed_in_place_is_never_stale():
    center = np.zeros(3)
    for value in (2.0, 5.0):
        center[:] = value
        assert (
            compute_max_error(jqn.lbfgs(lambda x: jnp.sum((x - center) ** 2), START), value) < 1e-9
        )


@pytest.mark.optimized
def test_buffers_may_be_refilled_while_solves_are_running():
    closed, passed, start = (np.zeros(20_000) for _ in range(3))
    results = []
    for value in range(6):
        closed[:], passed[:], start[:] = value, value, value
        results.append(
            jqn.lbfgs(lambda x, c: jnp.sum((x[1:] - closed[1:] - c[1:]) ** 4), start, (passed,))
        )
    for value, result in enumerate(results):
        assert compute_max_error(result, [value] + [2 * value] * 19_999) < 1e-3


def test_fresh_jitted_loss_with_new_data_does_not_compile_again():
    def solve(center):
        inner = jax.jit(lambda x: (x - center) * (x - center))
        return jqn.lbfgs(jax.jit(lambda x: jnp.sum(inner(x) + 2 * inner(x))), START)

    solve(np.zeros(3))
    with record_compilations() as later_compiles:
        result = solve(np.arange(3.0))
    assert not later_compiles
    assert compute_max_error(result, np.arange(3)) < 1e-9


def test_custom_rule_in_a_jitted_loss_with_constants_is_traced_once():
    """As in diffrax, where tracing the adjoint takes about a second."""
    center, backward_traces = jnp.arange(3.0), []

    def pull_back(x, cotangent):
        backward_traces.append(x)
        return (2 * x * cotangent,)

    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), pull_back)
    loss = jax.jit(lambda x: square(x - center).sum())
    jqn.lbfgs(loss, START)
    backward_traces.clear()
    assert compute_max_error(jqn.lbfgs(loss, START), center) < 1e-9
    assert not backward_traces


def test_ode_fit_does_not_compile_again():
    times = np.linspace(0, 1, 4)

    def loss(rate, observed):
        return jnp.sum((odeint(lambda y, t, k: -k * y, 1.0, times, rate) - observed) ** 2)

    jqn.lbfgs(loss, 1.0, (np.exp(-2 * times),))
    with record_compilations() as later_compiles:
        result = jqn.lbfgs(loss, 1.0, (np.exp(-3 * times),))
    assert not later_compiles
    assert compute_max_error(result, 3) < 1e-5


def test_strict_promotion(dtype):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jqn.lbfgs(rosenbrock, START, max_evals=500, xtol=1e-6, ftol=1e-12, gtol=1e-6)
    assert compute_max_error(result, 1) < 1e-3


def test_jit_traces_the_loss_once():
    @jax.jit
    def solve(start, steps, index):
        return jqn.lbfgs(counted_loss, start, (index,), max_steps=steps, gtol=1e-9)

    @chex.assert_max_traces(1)
    def counted_loss(x, index):
        return convex_loss(x[index])

    assert solve(START, 2, np.arange(3)).status == Status.MAX_STEPS
    assert compute_max_error(solve(START, 99, np.array([2, 1, 0])), CONVEX_MINIMIZER[::-1]) < 1e-8


def test_loss_has_one_call_site_for_each_purpose():
    """The line search; and in verification the Hessian, the test for saturation and the probes."""
    traced = jax.jit(lambda x: jqn.lbfgs(lambda x: jnp.tanh(x) ** 2, x)).trace(1.0)
    for platform in ("cpu", "cuda"):
        assert traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.tanh") == 4


@pytest.mark.slow
def test_eager_verification_compiles_on_demand_and_once_for_all_methods():
    def loss(x):
        return jnp.sum(jnp.cosh(x - 2) ** 3)

    def count_compilations(method, **options):
        with record_compilations() as durations:
            assert jqn.minimize(loss, np.zeros(5), method=method, **options).success
        return len(durations)

    count_compilations("bfgs", gtol=1e-3)
    assert count_compilations("cg", gtol=1e-3) == 2  # the initial state and the iteration
    assert count_compilations("bfgs") == count_compilations("cg") + 1


def test_default_eager_solve_compiles_verification_once_and_on_another_thread():
    threads = []

    def record_thread(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration") and fun_name == "jit(_verify)":
            threads.append(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(record_thread)
    try:
        assert jqn.lbfgs(lambda x: jnp.sum(jnp.cosh(x - 2) ** 5), np.zeros(3)).success
    finally:
        jax.monitoring.unregister_event_duration_listener(record_thread)
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads a program compiled for a CPU")
def test_small_batch_is_one_kernel():
    def loss(weights, x, y):
        return jnp.mean(jnp.logaddexp(0, -y * (x @ weights)))

    solve = jax.vmap(lambda *data: jqn.lbfgs(loss, jnp.zeros(6), data).params)
    program = jax.jit(solve).lower(np.ones((9, 50, 6)), np.ones((9, 50))).compile().as_text()
    entry = program.split("\nENTRY")[1]
    assert " call(" in entry and " while(" not in entry


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads a program compiled for a CPU")
def test_small_solve_initializes_its_state_inside_the_kernel():
    solve = jax.jit(lambda start: jqn.lbfgs(rosenbrock, start).params)
    entry = solve.lower(START).compile().as_text().split("\nENTRY")[1]
    assert " while(" not in entry
    assert entry.count(" copy(") + entry.count(" fusion(") <= 8


@pytest.mark.slow
def test_no_tracer_outlives_its_trace(request):
    def solve(center):
        solver = jqn.solver(lambda x: jnp.sum(jax.nn.relu(x - center) ** 2 + (x - center) ** 2))
        return solver.step(solver.init(START)).value + jqn.lbfgs(convex_loss, center).value

    gc.freeze()  # the check collects garbage after each trace, and would scan the whole heap
    request.addfinalizer(gc.unfreeze)
    with jax.checking_leaks():  # raises while tracing, so lowering would add nothing
        assert jax.jit(solve).trace(START).out_info.shape == ()


def test_inside_scan():
    def scan_body(x, center):
        x = jqn.lbfgs(lambda x: jnp.sum((x - center) ** 2), x).params
        return x, x

    centers = np.arange(6.0).reshape(2, 3)
    np.testing.assert_allclose(jax.lax.scan(scan_body, START, centers)[1], centers, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "size"), [("float32", 3), ("float64", 300)], indirect=["dtype"])
def test_stepping_takes_the_steps_of_a_solve(dtype, size):
    start, solver = np.resize(START, size), jqn.solver(rosenbrock, max_steps=80)
    states = collect_states(solver, start)
    assert states[0].steps == 0
    assert float(states[0].value) == pytest.approx(float(rosenbrock(start)), rel=1e-5)
    tenth, complete = (jqn.lbfgs(rosenbrock, start, max_steps=steps) for steps in (10, 80))
    np.testing.assert_allclose(states[10].params, tenth.params, atol=1e4 * np.finfo(dtype).eps)
    stepped = solver.result(states[-1])
    assert (stepped.status, stepped.steps) == (complete.status, complete.steps)
    assert solver.result(states[10]).status == Status.STOPPED
    chex.assert_trees_all_equal(solver.step(states[-1]), states[-1])
    chex.assert_trees_all_equal(solver.step(states[3]), states[4])


@pytest.mark.slow
def test_jitted_step_traces_once():
    """With x64 on, where a step could also widen a 32-bit array of the state."""
    solver = jqn.solver(lambda p: (p["a"] - 1) ** 4 + p["b"] ** 2)
    step = jax.jit(chex.assert_max_traces(lambda state: solver.step(state), 1))
    chex.clear_trace_counter()
    state = solver.init({"a": 3.0, "b": 1.0})
    for _ in range(4):
        state = step(state)
    assert state.steps == 4


def test_traced_step_accepts_a_constant_aux():
    solver = jqn.solver(lambda x: (convex_loss(x), 1.0), has_aux=True)
    result = jax.eval_shape(lambda x: solver.result(solver.step(solver.init(x))), START)
    assert result.aux.shape == ()


@pytest.mark.slow
def test_stepping_a_batch():
    solver = jqn.solver(convex_loss)
    state = jax.vmap(solver.init)(np.array([START, -START]))
    step = jax.jit(jax.vmap(solver.step))
    while not state.done.all():
        state = step(state)
    assert compute_max_error(jax.vmap(solver.result)(state), CONVEX_MINIMIZER) < 1e-7
    with pytest.raises(ValueError, match="vmap"):
        solver.step(state)


@pytest.mark.slow
def test_each_state_keeps_the_objective_of_its_init():
    center = np.array(2.0)
    solver = jqn.solver(lambda x: (x - center) ** 2)
    state = solver.init(0.0)
    center[...] = 5.0
    assert compute_max_error(collect_states(solver, 0.0)[-1], 5) < 1e-9
    while not state.done:
        state = solver.step(state)
    assert compute_max_error(state, 2) < 1e-9


def test_clean_solve_does_not_trigger_debug_nans():
    with jax.debug_nans(True):
        assert jqn.lbfgs(rosenbrock, START).success


@functools.cache
def compile_large_solve(dtype, shape):
    """Return the program, and its memory in units of the parameters' size."""
    start = jnp.zeros(shape, dtype)
    solve = jax.jit(functools.partial(jqn.lbfgs, lambda x: jnp.sum((x - 1) ** 4), memory=10))
    compiled = solve.lower(start).compile()
    memory = compiled.memory_analysis()
    total_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return compiled.as_text(), total_bytes / start.nbytes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads a program compiled for a CPU")
@pytest.mark.parametrize("shape", [(200_000,), (400, 500)])
class TestLargeSolve:
    @pytest.mark.slow
    def test_history_is_never_copied_in_the_loop(self, dtype, shape):
        program, vector_count = compile_large_solve(dtype, shape)
        loops = program.split("\nENTRY")[0]
        assert "f32[10,200000]" in loops
        assert not re.search(r"\[10,200000\]\S* copy\(", loops)
        assert vector_count <= {"float32": 30.02, "float64": 20.02}[dtype]  # with verification

    @pytest.mark.slow
    def test_iteration_updates_its_vectors_in_place(self, dtype, shape):
        computations = compile_large_solve(dtype, shape)[0].split("\n\n")
        (body,) = (c for c in computations if re.search(r" while\(.*iteration/while\"", c))
        assert not re.search(rf"\[{','.join(map(str, shape))}\]\S* copy\(", body)

    @pytest.mark.xfail(strict=True, reason="verification needs 7 working vectors")
    def test_memory_is_bounded_by_that_of_release_0_2(self, dtype, shape):
        assert compile_large_solve(dtype, shape)[1] <= {"float32": 28.01, "float64": 17.51}[dtype]


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads a program compiled for a CPU")
def test_large_verification_of_a_saturating_loss_adds_only_two_masks():
    start = jnp.zeros(200_000, np.float32)
    solve = jax.jit(lambda x: jqn.lbfgs(lambda x: jnp.sum(jnp.exp(x) - 2 * x), x, memory=10))
    memory = solve.lower(start).compile().memory_analysis()
    assert (memory.temp_size_in_bytes + memory.output_size_in_bytes) / start.nbytes <= 30.52


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "bounds"), [("float32", None), ("float64", (-2, 2))], indirect=["dtype"]
)
def test_large_batch_resumes_from_the_lowest_probe(dtype, bounds):
    def loss(x):
        return (x[0] ** 2 - 1) ** 2 + jnp.sum((x[1:] - 1) ** 2)

    starts = jnp.zeros((2, 5000), dtype).at[1, 0].set(0.5)  # the first one leads to a saddle
    result = jax.jit(jax.vmap(lambda x: jqn.lbfgs(loss, x, bounds=bounds)))(starts)
    assert result.success.all()
    np.testing.assert_allclose(abs(result.params), 1, rtol=1e-4)


@pytest.mark.parametrize(
    "collective", [lambda f: jax.lax.pmean(f, "i"), lambda f: f + jax.lax.axis_index("i")]
)
def test_loss_cannot_use_collectives_over_a_vmap_axis(collective):
    def solve(center):
        return jqn.lbfgs(lambda x: collective((x - center) ** 2), 0.0).params

    with pytest.raises(ValueError, match="axis 'i' of a vmap"):
        jax.vmap(solve, axis_name="i")(jnp.zeros(3))
