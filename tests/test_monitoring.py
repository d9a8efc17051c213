"""`trace`, `callback`, `progress` and Ctrl-C."""

import functools
import re
import signal
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import collect_states, record_compilations

import jqn
from jqn import Status
from jqn.execution import chunks, progress

START = np.array([-1.2, 1.0, 0.5])
WEIGHTS = np.linspace(1, 30, 20)


def rosenbrock(x, weight):
    head, tail = x[..., :-1], x[..., 1:]
    return (weight * (tail - head**2) ** 2 + (1 - head) ** 2).sum(-1)


def rosenbrock_with_aux(x, weight):
    return rosenbrock(x, weight), {"twice": 2 * x, "name": "rosenbrock", "key": jax.random.key(7)}


def solve(weight=10.0, **options):
    return jqn.minimize(rosenbrock, START, (weight,), **options)


def read_closed_bars(capsys):
    """Return the final text of each closed progress bar."""
    jax.effects_barrier()
    *closed, remainder = capsys.readouterr().err.split("\n")
    assert not remainder
    return [line.split("\r")[-1] for line in closed]


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_FIRST_CHUNK_WORK", 1)
    monkeypatch.setattr(chunks, "_MAX_GROWTH", 1)


def assert_is_trace_of(result, start, loss):
    trace, last = result.trace, int(result.steps)
    params = np.asarray(trace.params)
    path = params[: last + 1]
    np.testing.assert_array_equal(path[0], start)
    np.testing.assert_allclose(trace.value[: last + 1], loss(path), rtol=1e-9, atol=1e-14)
    lengths = np.abs(np.diff(path, axis=0)).max(1)
    np.testing.assert_allclose(trace.step_size[:last], [0, *lengths[:-1]], atol=1e-14)
    for name in ("params", "value", "grad_norm", "evals"):
        np.testing.assert_array_equal(getattr(trace, name)[last], getattr(result, name))
    assert (np.diff(trace.evals[: last + 1]) > 0).all() and not trace.evals[last + 1 :].any()
    for column in (params, trace.value, trace.grad_norm, trace.step_size):
        assert np.isnan(column[last + 1 :]).all() and not np.isnan(column[: last + 1]).any()


# These three count their steps in different ways.
@pytest.mark.parametrize("method", ["lbfgs", "sr1", "coordinate_descent"])
def test_trace_and_callback_show_each_step(method):
    infos = []
    result = solve(method=method, trace="params", max_steps=60, callback=infos.append)
    assert result.trace.value.shape == (61,)
    assert_is_trace_of(result, START, lambda path: rosenbrock(path, 10))
    assert [info.step for info in infos] == list(range(1, int(result.steps) + 1))
    for name in ("params", "value", "grad_norm"):
        rows = getattr(result.trace, name)[1 : len(infos) + 1]
        np.testing.assert_array_equal([getattr(info, name) for info in infos], rows)


def test_a_sweep_that_is_truncated_has_a_row_of_its_own():
    options = {"method": "coordinate_descent", "trace": "params", "max_steps": 60}
    result = solve(max_evals=4, callback=lambda info: False, **options)
    assert (result.status, result.steps) == (Status.MAX_EVALS, 1)
    assert_is_trace_of(result, START, lambda path: rosenbrock(path, 10))


@pytest.mark.slow
def test_trace_and_one_bar_in_a_batch(capsys, short_chunks):
    unmonitored = functools.partial(solve, max_steps=20, bounds=(-1, 0.9), l1=0.1)
    batch = jax.device_get(
        jax.vmap(lambda w: unmonitored(w, trace="params", progress=True))(WEIGHTS)
    )
    np.testing.assert_array_equal(batch.params, jax.vmap(unmonitored)(WEIGHTS).params)
    (bar,) = read_closed_bars(capsys)
    assert re.search(r"20/20.*median value=.* CONVERGED, \d+ MAX_STEPS", bar)
    assert set(batch.status) == {Status.CONVERGED, Status.MAX_STEPS}
    for index, weight in enumerate(WEIGHTS):
        element = jax.tree.map(lambda leaf: leaf[index], batch)  # noqa: B023
        loss = lambda path: rosenbrock(path, weight) + 0.1 * abs(path).sum(1)  # noqa: B023, E731
        assert_is_trace_of(element, START.clip(-1, 0.9), loss)


@pytest.mark.slow
def test_trace_of_a_stepped_module():
    class Model(eqx.Module):
        w: jax.Array
        count: jax.Array
        name: str

    start = Model(jnp.array([1j, 2]), jnp.array(3), "model")
    solver = jqn.solver(lambda m: (abs(m.w - m.count) ** 2).sum(), trace="params", max_steps=9)
    result = solver.result(collect_states(solver, start)[-1])
    path = result.trace.params
    assert jax.tree.structure(path) == jax.tree.structure(start) and path.count.shape == (10,)
    np.testing.assert_allclose(path.w[np.array([0, result.steps])], [start.w, [3, 3]], atol=1e-9)


@pytest.mark.slow
def test_trace_is_written_in_place():
    run = jax.jit(lambda x: jqn.lbfgs(rosenbrock, x, (10.0,), trace="params", max_steps=776).trace)
    compiled = run.lower(jnp.zeros(300)).compile()
    assert not re.search(r"\[777(,300)?\]\S* copy\(", compiled.as_text().split("\nENTRY")[0])
    assert compiled.memory_analysis().temp_size_in_bytes < 777 * 300 * 8 / 2


def test_trace_has_no_derivative_and_does_not_affect_other_derivatives():
    def compute_outputs(center):
        result = jqn.lbfgs(lambda x: (x - center) ** 2, 0.0, trace=True, max_steps=9)
        return jnp.stack([result.params, result.trace.value[0]])

    np.testing.assert_allclose(jax.jit(jax.jacrev(compute_outputs))(2.0), [1, np.nan])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solve(trace="all"), "True, False or 'params'"),
        (lambda: jax.jit(lambda n: solve(trace=True, max_steps=n))(5), "Python int"),
        (lambda: solve(trace=True, max_steps=10**9), r"limit is 4 GiB. Give max_steps=\d"),
        (lambda: jax.vmap(lambda w: solve(w, trace=True))(np.ones(10**5)), "100,000 members"),
        (lambda: solve(progress="yes"), "True or False"),
        (lambda: solve(callback=[print]), "must be a function"),
    ],
)
def test_invalid_option(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_callback_stops_an_eager_call_and_needs_no_compile():
    assert solve(callback=lambda info: True).trace is None
    with record_compilations() as compiled:
        stopped = solve(callback=lambda info: info.steps >= 5)
    assert (stopped.status, stopped.steps, compiled) == (Status.STOPPED, 5, [])
    np.testing.assert_array_equal(stopped.params, solve(max_steps=5).params)
    assert solve(state=stopped.state).success
    assert solve(gtol=0.1, callback=lambda info: info.grad_norm <= 0.1).success


def test_callback_under_jit_receives_all_fields_and_may_use_jax():
    infos = []

    def callback(info):
        infos.append(info)
        return jax.jit(rosenbrock)(info.params, 10.0) < 1

    run = jax.jit(
        lambda w: jqn.lbfgs(rosenbrock_with_aux, START, (w,), has_aux=True, callback=callback)
    )
    result = run(10.0)
    assert result.status == Status.STOPPED and infos[-2].value >= 1 > result.value
    info = infos[-1]
    assert (info.step, info.evals, info.aux["name"]) == (len(infos), result.evals, "rosenbrock")
    assert info.params.dtype == np.float64 and info.value == result.value
    np.testing.assert_array_equal(info.aux["twice"], 2 * result.params)
    assert info.aux["key"] == jax.random.key(7)


def test_later_chunks_need_no_compile_when_the_data_is_committed(short_chunks):
    weight = jax.device_put(10.0, jax.devices()[0])
    solve(weight, max_steps=0), solve(weight, max_steps=0, gtol=1e-3)
    with record_compilations() as compiled:
        unverified = solve(weight, gtol=1e-3)
    assert unverified.success and not compiled
    with record_compilations() as compiled:
        result = solve(weight)
    assert result.success and len(compiled) == 2  # verification, and applying its outcome


def test_callback_stops_single_batch_elements(capsys, short_chunks):
    infos = []

    def callback(info):
        infos.append((*info.member, info.step))
        return info.step > 3 * info.member[0] + info.member[1]

    run = jax.vmap(jax.vmap(lambda w: solve(w, callback=callback, progress=True)))
    result, (bar,) = run(WEIGHTS[:6].reshape(2, 3)), read_closed_bars(capsys)
    assert "6/6" in bar and "6 STOPPED" in bar
    np.testing.assert_array_equal(result.steps, [[1, 2, 3], [4, 5, 6]])
    assert (result.status == Status.STOPPED).all() and len(set(infos)) == len(infos) == 21


@pytest.mark.slow
def test_error_in_a_callback_reaches_the_caller():
    class CallbackError(Exception):
        pass

    def callback(info):
        raise CallbackError("callback failed")

    run = functools.partial(solve, callback=callback, progress=True)
    with pytest.raises(CallbackError):
        run()
    with pytest.raises(CallbackError):
        jax.vmap(run)(WEIGHTS[:2])
    with pytest.raises(jax.errors.JaxRuntimeError, match="CallbackError: callback failed"):
        jax.block_until_ready(jax.jit(run)(10.0))
    assert solve().success and not progress._open_bars


@pytest.mark.slow
def test_bar_and_chunks_do_not_change_the_iterates(capsys, short_chunks):
    unmonitored, monitored = jax.jit(solve)(10.0), jax.jit(lambda w: solve(w, progress=True))
    for result in (solve(), solve(progress=True), monitored(10.0), monitored(10.0)):
        np.testing.assert_array_equal(result.params, unmonitored.params)
        assert result.evals == unmonitored.evals
    expected = (
        f"lbfgs: {unmonitored.steps} steps .*value={unmonitored.value:.7g}, grad_norm=.*, CONVERGED"
    )
    assert [bool(re.match(expected, bar)) for bar in read_closed_bars(capsys)] == [True] * 3


def test_bar_has_a_total_only_for_an_explicit_max_steps(capsys):
    for options in ({}, {"max_steps": np.inf}, {"max_steps": 10_000}, {"max_steps": 20_000}):
        step_count = solve(progress=True, **options).steps
    totals = [re.findall(rf" {step_count}/(\d+) ", bar) for bar in read_closed_bars(capsys)]
    assert totals == [[], [], ["10000"], ["20000"]]


def test_bar_makes_few_host_callbacks(capsys, monkeypatch):
    calls, show = [], progress.ProgressBar.show
    monkeypatch.setattr(progress.ProgressBar, "show", lambda *args: calls.append(show(*args)))
    run = jax.jit(lambda w: solve(w, method="gradient_descent", max_steps=2000, progress=True))
    assert run(1e6).steps == 2000
    assert "2000/2000" in read_closed_bars(capsys)[0] and len(calls) <= 3


@pytest.mark.slow
def test_stepping_with_a_callback_and_a_bar(capsys):
    def solve_stepwise(weight):
        solver = jqn.solver(rosenbrock, (weight,), callback=lambda i: i.value < 1, progress=True)
        if isinstance(weight, float):
            return solver.result(collect_states(solver, START)[-1])
        state = solver.init(START)
        return solver.result(jax.lax.fori_loop(0, 40, lambda _, s: solver.step(s), state))

    single, batch = solve_stepwise(10.0), jax.jit(jax.vmap(solve_stepwise))(np.array([10.0, 2.0]))
    assert single.steps == batch.steps[0] == solve(callback=lambda i: i.value < 1).steps
    assert batch.steps[1] < single.steps and (batch.status == Status.STOPPED).all()
    first, second = read_closed_bars(capsys)
    assert f"{single.steps} steps" in first and "2 STOPPED" in second


def test_derivative_of_a_monitored_solve(capsys):
    def compute_solution(center):
        options = {"progress": True, "callback": lambda info: info.value > 100}
        return jqn.lbfgs(lambda x: jnp.cosh(x - center**2), 0.0, **options).params

    derivative = jax.jit(jax.grad(jax.jit(compute_solution)))
    assert derivative(1.0) == pytest.approx(2)
    assert np.isnan(derivative(9.0))  # it was stopped


LONG_SOLVE_SCRIPT = """
import signal, jax, jax.numpy as jnp, jqn
jax.config.update('jax_enable_x64', True)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
def solve(**options):
    loss = lambda x: jnp.sum(1e8 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    return jqn.gradient_descent(loss, jnp.full(20_000, -1.2), gtol=0, **options)
solve(max_steps=1).value.block_until_ready()
try:
    print("solving", flush=True)
    solve(max_steps=10**9)
except KeyboardInterrupt:
    print("then", solve(max_steps=3).steps)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGINT to send")
def test_ctrl_c_ends_an_eager_call():
    command = [sys.executable, "-c", LONG_SOLVE_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "solving\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.5)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "then 3\n" and child.returncode == 0
        finally:
            child.kill()
