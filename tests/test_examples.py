"""The scripts in examples/, against scikit-learn and closed forms."""

import os
import pathlib
import re
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn import datasets, preprocessing
from sklearn.linear_model import LogisticRegression, lasso_path
from support import compute_max_error

import jqn
from jqn.methods import METHODS

EXAMPLES_DIRECTORY = pathlib.Path(__file__).parent.parent / "examples"
TESTED_EXAMPLES = set()


def with_example(file_name):
    """Pass the path of the example to the test as `path`, and record that it has a test."""
    TESTED_EXAMPLES.add(file_name)
    return pytest.mark.parametrize("path", [str(EXAMPLES_DIRECTORY / file_name)], ids=[file_name])


def test_every_example_has_a_test():
    assert {path.name for path in EXAMPLES_DIRECTORY.glob("*.py")} == TESTED_EXAMPLES


@pytest.mark.slow
@with_example("logistic_regression.py")
@pytest.mark.optimized
@pytest.mark.parametrize("l2", [1.0, 0.01])
def test_raw_features_give_the_coefficients_of_newton(path, dtype, l2):
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    newton = LogisticRegression(alpha=l2, solver="newton-cholesky", tol=1e-14, max_iter=200)
    newton.fit(features, labels)
    result = runpy.run_path(path)["fit"](features, labels, l2)
    assert result.success
    actual = np.append(result.params["weights"], result.params["intercept"])
    expected = np.append(newton.coef_, newton.intercept_)
    if dtype == "float64":
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    else:
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.slow
@with_example("logistic_regression.py")
@pytest.mark.parametrize("flags", [[], ["--scale"]])
def test_command_line(path, flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [path, *flags])
    with jax.enable_x64(False):
        runpy.run_path(path, run_name="__main__")
    output = capsys.readouterr().out
    assert "CONVERGED" in output
    assert float(re.search(r"143 held-out rows: ([\d.]+)%", output)[1]) > 92


@pytest.mark.slow
@with_example("adam_then_lbfgs.py")
@pytest.mark.optimized
def test_lbfgs_reduces_the_error_of_adam(path, capsys):
    with jax.enable_x64(False):
        runpy.run_path(path)["main"](3000)
    adam, lbfgs = map(float, re.findall(r"largest error (\S+)", capsys.readouterr().out))
    assert lbfgs < min(adam / 5, 1e-3)


@with_example("resume_training.py")
@pytest.mark.optimized
def test_resumed_run_matches_an_uninterrupted_run(path, tmp_path, capsys):
    train = runpy.run_path(path)["train"]
    uninterrupted = train(tmp_path / "uninterrupted", 50)
    assert train(tmp_path / "split", 1).aux < 0.97 <= uninterrupted.aux
    resumed = train(tmp_path / "split", 50)
    assert capsys.readouterr().out.count("Resuming") == 1
    np.testing.assert_allclose(resumed.params["hidden"], uninterrupted.params["hidden"], atol=1e-9)


@pytest.mark.slow
@with_example("bootstrap_fits.py")
@pytest.mark.optimized
def test_bootstrap_is_centered_on_the_fit_to_all_rows(path, dtype):
    fits, intervals = runpy.run_path(path)["main"]()
    x, y = datasets.load_breast_cancer(return_X_y=True)
    model = LogisticRegression(alpha=0, tol=1e-10).fit(preprocessing.scale(x[:, [0, 1, 4]]), 1 - y)
    assert fits.success.all()
    np.testing.assert_allclose(intervals[:, 1], [*model.intercept_, *model.coef_[0]], rtol=0.05)


@pytest.mark.slow
@with_example("sharded_fit.py")
@pytest.mark.optimized
def test_both_shardings_reach_the_minimum(path):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, path], env=environment, text=True)
    x, y = datasets.load_digits(return_X_y=True)
    x, y = x[:1536] / 16, y[:1536]
    model = LogisticRegression(fit_intercept=False, tol=1e-10, max_iter=5000).fit(x, y)
    expected = 0.5 * np.sum(model.coef_**2) - model.predict_log_proba(x)[np.arange(1536), y].sum()
    values = map(float, re.findall(r"CONVERGED, value=([\d.]+)", output))
    assert list(values) == pytest.approx([expected] * 2, rel=1e-5)
    assert "(16, 10)" in output


@pytest.mark.slow
@with_example("lasso_path.py")
def test_lasso_selects_the_same_features_as_scikit_learn(path):
    x, y, weights, results = runpy.run_path(path)["main"]()
    expected = lasso_path(x, y, alphas=weights, tol=1e-12, max_iter=10**6)[1].T
    np.testing.assert_array_equal(results.params == 0, expected == 0)


@pytest.mark.slow
@with_example("compare_methods.py")
def test_all_methods_reach_the_same_minimizer(path):
    results = runpy.run_path(path)["main"]()
    assert list(results) == list(METHODS)
    for result in results.values():
        assert result.success
        assert compute_max_error(result, results["newton"].params) < 1e-5


@with_example("compare_methods.py")
@pytest.mark.filterwarnings("error")
def test_comparison_figure_has_a_line_for_each_method(path, tmp_path):
    example, methods = runpy.run_path(path), ["lbfgs", "newton", "gradient_descent"]
    result = jqn.newton(example["loss"], jnp.zeros(5), example["load"](), trace="params")
    example["draw"](dict.fromkeys(methods, result), tmp_path / "figure.png")
    convergence_axes, path_axes = plt.gcf().axes[:2]
    plt.close("all")
    assert plt.imread(tmp_path / "figure.png").std() > 0.05
    for axes in (convergence_axes, path_axes):
        assert [text.get_text() for text in axes.get_legend().get_texts()] == methods
        assert [len(line.get_xdata()) for line in axes.lines] == [result.steps + 1] * 3
    assert convergence_axes.lines[0].get_xdata()[-1] == result.evals
    assert path_axes.collections  # the contours


@pytest.mark.slow
@with_example("physics_network.py")
@pytest.mark.optimized
def test_broyden_reaches_the_documented_factor_below_lbfgs(path):
    losses = runpy.run_path(path)["main"]()
    assert 100_000 * losses["broyden"] < losses["lbfgs"]


@pytest.mark.slow
@with_example("tune_regularisation.py")
@pytest.mark.optimized
def test_nested_solve_tunes_penalties(path, capsys):
    runpy.run_path(path)["report"]()
    output = capsys.readouterr().out
    assert "CONVERGED" in output
    shared, per_feature = np.array(re.findall(r"loss ([\d.]+), test loss ([\d.]+)", output), float)
    assert (per_feature < shared).all()


@pytest.mark.slow
@with_example("standard_errors.py")
def test_standard_errors_match_the_closed_form(path):
    (x, _), w, errors = runpy.run_path(path)["main"]()
    design = np.c_[np.ones(len(x)), x]
    weights = 1 / (2 + 2 * np.cosh(design @ w))
    np.testing.assert_allclose(errors**2, np.diag(np.linalg.inv(design.T * weights @ design)), 1e-7)


@pytest.mark.slow
@with_example("image_stack.py")
@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_error_maps_have_the_spread_of_the_errors(path, dtype, tmp_path):
    z_scores, success = runpy.run_path(path)["main"](tmp_path / "maps.png")
    plt.close("all")
    assert success.all() and (tmp_path / "maps.png").stat().st_size
    # Student's t with 29 degrees of freedom has this standard deviation.
    np.testing.assert_allclose(z_scores.std(), (29 / 27) ** 0.5, rtol=0.03)


@pytest.mark.slow
@with_example("efficient_frontier.py")
def test_efficient_frontier_satisfies_the_kkt_conditions(path):
    returns, covariance, targets, frontier = runpy.run_path(path)["main"]()
    assert frontier.status.tolist() == [jqn.Status.CONVERGED] * 9 + [jqn.Status.INFEASIBLE]
    weights, budget, slope = (np.array(x[:9]) for x in (frontier.params, *frontier.multipliers))
    reduced_costs = 2 * weights @ covariance - budget[:, None] - slope[:, None] * returns
    assert min(weights.min(), slope.min(), reduced_costs.min()) >= -1e-12
    np.testing.assert_allclose(weights * reduced_costs, 0, atol=1e-12)
    np.testing.assert_allclose(weights.sum(1), 1)
    np.testing.assert_allclose(np.minimum(weights @ returns - targets[:9], slope), 0, atol=1e-12)
