"""optax's tests of its L-BFGS, run from the installed package on `jqn.optax.lbfgs`."""

import inspect
import unittest
from unittest import mock

import jax
import pytest
from optax._src import alias, lbfgs_test
from sklearn.linear_model import LogisticRegression

import jqn

pytestmark = pytest.mark.slow

CASES = [
    name
    for name in unittest.defaultTestLoader.getTestCaseNames(lbfgs_test.LBFGSTest)
    if "alias.lbfgs(" in inspect.getsource(getattr(lbfgs_test.LBFGSTest, name))
]


def test_the_cases_were_found():
    assert len(CASES) >= 38


@pytest.fixture
def float64():
    """These run under JAX's own default, and some change it."""
    assert not jax.config.jax_enable_x64


def make_ridge_logistic(penalty, **settings):
    """optax's reference, without an argument that scikit-learn 1.10 has dropped."""
    assert penalty == "l2"  # the default
    return LogisticRegression(**settings)


@pytest.mark.parametrize("name", CASES)
def test_upstream_case_passes_with_jqn(name, monkeypatch):
    monkeypatch.setattr(
        lbfgs_test, "linear_model", mock.Mock(LogisticRegression=make_ridge_logistic)
    )
    outcome = unittest.TestResult()
    with mock.patch.object(alias, "lbfgs", wraps=jqn.optax.lbfgs) as jqn_lbfgs:
        lbfgs_test.LBFGSTest(name).run(outcome)
    assert outcome.wasSuccessful(), (outcome.errors + outcome.failures)[0][1]
    assert jqn_lbfgs.called
