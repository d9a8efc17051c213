"""Importing, and the code in the docs."""

import doctest
import importlib
import inspect
import os
import pathlib
import re
import subprocess
import sys
import types

import numpy as np
import pytest

import jqn
from jqn import Status
from jqn.methods import METHODS

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in p.read_text("utf-8")
]
DOCTEST_MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(ROOT.glob("jqn/**/*.py"))
    if ">>>" in file.read_text("utf-8")
]


def test_import_changes_no_setting_and_loads_no_heavy_module():
    program = (
        "import sys, jax; before = dict(jax.config.values); import jqn; "
        "assert before.items() <= jax.config.values.items(); "
        "assert not {'optax', 'scipy.optimize', 'matplotlib', 'equinox'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("name", DOCTEST_MODULES)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


def find_code_spans(text):
    return " ".join(re.findall(r"`([^`]+)`", text))


def find_undocumented(names, text):
    code = find_code_spans(text)
    return {name for name in names if name[0] != "_" and not re.search(rf"\b{name}\b", code)}


@pytest.mark.parametrize("module_name", ["jqn", "jqn.optax", "jqn.plot", "jqn.scipy"])
def test_reference_lists_each_public_name_with_its_members_in_one_section(module_name):
    module = importlib.import_module(module_name)
    sections = re.split(r"^## ", (ROOT / "docs/api.md").read_text("utf-8"), flags=re.M)
    for name in module.__all__:
        item, qualified_name = getattr(module, name), f"{module_name}.{name}"
        if inspect.isfunction(item):
            members = set(inspect.signature(item).parameters)
        elif inspect.isclass(item):
            # `of` is an internal constructor.
            members = {*vars(item), *inspect.get_annotations(item)} - {"of"}
        else:
            members = set()
        if module is jqn and name in METHODS:
            members |= set(METHODS[name].option_names)
        missing = [
            find_undocumented(members, section)
            for section in sections
            if re.search(rf"{re.escape(qualified_name)}\b", find_code_spans(section))
        ]
        assert missing, f"docs/api.md does not list {qualified_name}"
        assert not min(missing, key=len), qualified_name


def test_links_between_pages_resolve():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / (file or page.name)
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, (page.name, file, anchor)


def test_guide_lists_every_example():
    listed = re.findall(r"^\| `(\w+\.py)`", (ROOT / "docs/guide.md").read_text("utf-8"), re.M)
    assert set(listed) == {file.name for file in ROOT.glob("examples/*.py")}


def test_termination_constants_match_the_source():
    text = (ROOT / "docs/termination.md").read_text("utf-8")
    rows = re.findall(r"^\| `([A-Z_]+)` \| `([a-z_]+)` \| (.*) \|$", text, re.M)
    assert rows
    for name, module_name, description in rows:
        members = vars(importlib.import_module(f"jqn.termination.{module_name}"))
        constant = members[name if name in members else f"_{name}"]
        values = np.ravel(list(constant.values()) if isinstance(constant, dict) else constant)
        documented = [float(number) for number in re.findall(r"\d[\d.e-]*", description)]
        assert documented == [value for value in values if value], name


def assert_integrations_match_closed_forms(page):
    x, y = page.x, page.y
    features = x
    for layer in page.network.layers[:-1]:
        features = layer(features)
    features = np.c_[features, np.ones(len(x))]  # the last layer is a linear regression
    expected = features @ np.linalg.lstsq(features, y)[0]
    assert np.allclose(page.network(x)[:, 0], expected, atol=1e-3)

    # The prior's exponent of the variance is 3, or 2 with the Jacobian of log(variance).
    for estimate, prior_exponent in ((page.mode, 3), (page.estimate, 2)):
        weights, variance = np.asarray(estimate["weights"]), float(estimate["variance"])
        precision, scale = x.T @ x / variance + np.eye(3), 1 + np.sum((y - x @ weights) ** 2) / 2
        assert np.allclose(weights, np.linalg.solve(precision, x.T @ y / variance), atol=1e-3)
        assert np.isclose(variance, scale / (prior_exponent + len(x) / 2), rtol=1e-3)
    hessian = np.block([[scale / variance, weights], [weights[:, None], precision]])
    assert np.allclose(page.laplace @ hessian, np.eye(4), atol=1e-3)

    slope = -np.asarray(page.times) * np.asarray(page.data)  # of the exact solution, by the rate
    assert page.forward.success
    assert np.allclose([page.rate, page.forward.params], 0.7, rtol=1e-4)
    assert np.allclose(page.sensitivity, slope / (slope @ slope), atol=1e-4)
    assert np.isclose(page.error, 0.05 / np.linalg.norm(slope), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_their_solves_succeed(dtype, page, tmp_path):
    """A variable named `result` must be a success. Any other result may also end at a limit."""
    allowed = [Status.CONVERGED, Status.MAX_STEPS, Status.MAX_EVALS, Status.STOPPED]
    namespace = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S):
        if "jax.config.update" in snippet:  # a complete program, which needs its own process
            environment = os.environ | {"PYTHONPATH": str(ROOT)}
            subprocess.run(
                [sys.executable, "-c", snippet], cwd=tmp_path, env=environment, check=True
            )
            continue
        exec(snippet, namespace)
        assert "result" not in namespace or np.all(namespace["result"].success)
        for name, value in namespace.items():
            if isinstance(value, jqn.Result):
                assert np.isin(value.status, allowed).all(), (name, value)
    if page.name == "integrations.md":
        assert_integrations_match_closed_forms(types.SimpleNamespace(**namespace))
    if page.name == "parallelism.md":
        assert any((tmp_path / ".jax_cache").iterdir())


@pytest.mark.parametrize("loss", [np.cosh, lambda x: x if x > 0 else -x])
def test_a_loss_that_jax_cannot_trace_raises_with_a_hint(loss):
    with pytest.raises(TypeError, match=r"jqn\.scipy\.method"):
        jqn.lbfgs(loss, 1.0)
