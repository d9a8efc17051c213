"""What the plots draw, read back from their axes."""

import io
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jqn

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def render_figures():
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), dpi=20)
    plt.close("all")


def rosenbrock(p, offset):
    return (p["a"] - 1) ** 2 + 10 * (p["b"] - p["a"] ** 2) ** 2 + offset, "aux"


def solve(a=-1.0, offset=-5.0, **options):
    options = {"trace": "params", "max_steps": 60, "has_aux": True, **options}
    return jqn.lbfgs(rosenbrock, {"a": a, "b": 1.0}, (offset,), **options)


@pytest.mark.slow
def test_a_negative_loss_shows_its_gap_and_one_that_reaches_zero_its_value():
    result = solve()
    ax = jqn.plot.convergence(result)
    (line,), values = ax.lines, result.trace.value[: result.steps + 1]
    assert ax.get_yscale() == "log" and line.get_marker() == "o" and ax.get_legend() is None
    np.testing.assert_allclose(line.get_ydata(), values + 5, atol=1e-13)
    assert jqn.plot.convergence(solve(offset=0.0), ax=ax) is ax and "above" in ax.get_ylabel()
    assert jqn.plot.convergence(solve(offset=0.0)).get_ylabel() == "Loss"


def test_a_failed_solve_does_not_look_converged():
    result = solve(max_evals=5)
    ax = jqn.plot.convergence(result, x="evals")
    assert ax.get_yscale() == "linear" and ax.lines[0].get_marker() == "x"
    assert tuple(ax.lines[0].get_xydata()[-1]) == (result.evals, result.value)
    assert np.isnan(jqn.plot.convergence(solve(a=np.nan)).lines[0].get_ydata()).all()


def test_labels_stay_text():
    labels = ["_first", r"$\nonsense^$"]
    ax = jqn.plot.convergence(solve(), solve(a=2.0), labels=labels, y="grad_norm")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels
    assert ax.lines[0].get_color() != ax.lines[1].get_color()


@pytest.mark.slow
def test_batches():
    starts = np.linspace(-1, 2, 300).reshape(100, 3)
    batch = jax.vmap(jax.vmap(solve))(starts, 10 * starts)
    ax = jqn.plot.convergence(batch)
    assert len(ax.lines) == 200 and ax.get_legend().get_texts()[0].get_text() == "200 of 300 solves"
    assert (
        max(line.get_ydata()[-1] for line in ax.lines) < 1e-12
    )  # each relative to its own minimum
    small_batch = jax.tree.map(lambda x: x[0], batch)
    ax = jqn.plot.path(rosenbrock, small_batch, solve(), args=(0.0,), resolution=20)
    assert [line.get_xdata()[0] for line in ax.lines] == [*starts[0], -1]


def test_path_over_the_contours():
    result = solve()
    ax = jqn.plot.path(rosenbrock, result, args=(-5.0,))
    iterates = np.c_[result.trace.params["a"], result.trace.params["b"]][: result.steps + 1]
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), iterates)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("params['a']", "params['b']")
    contours = ax.collections[1]
    a, b = contours.get_paths()[7].vertices.T
    assert np.median(rosenbrock({"a": a, "b": b}, -5)[0]) == pytest.approx(
        contours.levels[7], abs=0.02
    )


def test_path_of_one_variable_near_the_boundary_of_its_domain():
    def loss(x):
        return x - jnp.log(x)

    for line in jqn.plot.path(loss, jqn.lbfgs(loss, 9.0, trace="params", max_steps=30)).lines:
        x, y = line.get_xydata().T
        np.testing.assert_allclose(y, loss(x))


@pytest.mark.slow
def test_path_of_a_module_with_a_complex_leaf():
    def loss(p):
        return jnp.sum(jnp.cosh(p[0].weight - 2)) + 5 * abs(p[1] - 1j) ** 2

    net = eqx.nn.Linear(2, 1, use_bias=False, key=jax.random.key(0))
    result = jqn.lbfgs(loss, (net, 3 + 0j), trace="params", max_steps=30)
    ax = jqn.plot.path(loss, result, resolution=20)
    start, end = ax.lines[0].get_xydata()[[0, -1]]
    length = np.linalg.norm([*(net.weight[0] - 2), 3, 1])
    assert not end.any() and np.linalg.norm(start) == pytest.approx(length, rel=0.01)
    ax = jqn.plot.path(loss, result, entries=(1, 3), resolution=20)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("params[0].weight[0, 1]", "params[1].imag")
    np.testing.assert_allclose(ax.lines[0].get_xydata()[-1], [2, 1], atol=1e-6)


def test_path_of_a_solve_that_never_moved():
    ax = jqn.plot.path(rosenbrock, solve(a=1.0), args=(0.0,))
    assert ax.get_xlim() == (0.5, 1.5)


def test_invalid_input():
    with pytest.raises(ValueError, match="trace=True"):
        jqn.plot.convergence(solve(trace=False))
    with pytest.raises(ValueError, match='trace="params"'):
        jqn.plot.path(rosenbrock, solve(trace=True), args=(0.0,))
    with pytest.raises(TypeError, match="args by keyword"):
        jqn.plot.path(rosenbrock, solve(), (0.0,))
    with pytest.raises(ValueError, match="one label for each"):
        jqn.plot.convergence(solve(), labels=["a", "b"])
    with pytest.raises(ValueError, match="two different indices"):
        jqn.plot.path(rosenbrock, solve(), args=(0.0,), entries=(0, 2))


def test_without_matplotlib_the_error_says_how_to_install():
    program = "import sys; sys.modules['matplotlib'] = None; import jqn; jqn.plot"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'jqn[plot]'" in run.stderr.splitlines()[-1]
