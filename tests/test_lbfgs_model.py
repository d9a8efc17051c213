"""The blocked two-loop recursion against the textbook's, in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_cases import rosenbrock
from support import (
    RecordingLoss,
    collect_states,
    compute_max_error,
    make_random_quadratic,
    quadratic,
)

import jqn
from jqn.directions.initial_hessian import DiagonalScaling, ScalarScaling
from jqn.directions.lbfgs import Lbfgs, choose_memory
from jqn.line_search.step_info import StepInfo
from jqn.problem.point import Point


def run_two_loop(g, pairs, initial):
    q, alphas = g.copy(), []
    for s, y in reversed(pairs):
        alphas.append(s @ q / (s @ y))
        q -= alphas[-1] * y
    r = initial * q
    for (s, y), alpha in zip(pairs, reversed(alphas), strict=True):
        r += (alpha - y @ r / (s @ y)) * s
    return r


def compute_initial_matrix(scaling, pairs):
    if scaling == "none":
        return 1.0
    diagonal = np.ones_like(pairs[0][0])
    for s, y in pairs:
        if scaling == "diagonal":
            kept = 1 - s**2 / (diagonal * (s @ (s / diagonal)))
            diagonal = (s @ y) / ((y @ (diagonal * y)) * kept / diagonal + y**2)
        diagonal = diagonal * (s @ y) / (y @ (diagonal * y))
    return diagonal


def make_point(gradient):
    g = jnp.asarray(gradient)
    zero = jnp.zeros((), g.dtype)
    return Point((0 * g,), zero, (g,), [], zero, abs(g).max(), zero)


class Driver:
    """Updates an `Lbfgs` with given secant pairs, as the minimizer does."""

    def __init__(self, scaling, memory, gradient, **options):
        is_diagonal = scaling == "diagonal"
        initial = DiagonalScaling() if is_diagonal else ScalarScaling(None, scaling == "scalar")
        self.model = Lbfgs(memory=memory, initial_hessian=initial, **options)
        self.point = make_point(gradient)
        self.state = self.model.init(self.point)

    def take_step(self, s, gradient, has_failed=False):
        previous, self.point = self.point, make_point(gradient)
        history_dtype = self.model.cast_to_history_dtype(self.point.grad)[0].dtype
        y_scale = 1 / jnp.maximum(previous.grad_norm, self.point.grad_norm)
        y = (self.point.grad[0] - previous.grad[0]) * y_scale
        step = StepInfo(
            previous=previous,
            current=self.point,
            direction=(jnp.asarray(s, history_dtype),),
            direction_norm=jnp.asarray(abs(s).max()),
            step_size=jnp.ones_like(y_scale),
            y=(y.astype(history_dtype),),
            y_scale=y_scale,
            gradient_weights=(1, 1),
            line=None,
            trial=None,
            model_step_fraction=None,
            is_accepted=None,
            is_below_precision=None,
            has_failed=jnp.asarray(has_failed),
            should_reset=jnp.asarray(has_failed),
        )
        self.state = self.model.update(self.state, step)

    def compute_direction(self):
        return self.model.compute_direction(self.state, self.point, None)[1]

    def compute_product(self):
        """Hg at the current point."""
        direction = self.compute_direction()
        return -float(direction.step_size) * np.asarray(direction.vector[0], float)


def assert_close(actual, expected, tolerance):
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("scaling", ["diagonal", "scalar", "none"])
@pytest.mark.parametrize(("size", "memory"), [(9, 1), (9, 4), (20, 1), (20, 4), (40_000, 3)])
@pytest.mark.parametrize("branch", ["cpu", "default"])
def test_direction_matches_the_textbook_as_the_ring_buffer_wraps(
    monkeypatch, dtype, scaling, size, memory, branch
):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *xs, **paths: paths[branch](*xs))
    rng = np.random.default_rng(0)
    g, pairs = rng.normal(size=size), []
    driver = Driver(scaling, memory, g)
    for _ in range(2 * memory + 2):
        s = rng.normal(size=size) * 10 ** rng.uniform(-1, 1)
        y = s * rng.uniform(0.5, 5, size=size)
        pairs.append((s, y))
        driver.take_step(s, g := g + y)
        expected = run_two_loop(g, pairs[-memory:], compute_initial_matrix(scaling, pairs))
        exact = dtype == "float64" and size < 100
        assert_close(driver.compute_product(), expected, 1e-11 if exact else 2e-4)


@pytest.mark.parametrize("scaling", ["diagonal", "scalar", "none"])
def test_secant_equation(scaling):
    """The last pair starts from a zero gradient, so that the model multiplies its y."""
    for seed in range(5):
        matrix, _ = make_random_quadratic(seed, 8, 100)
        steps = np.random.default_rng(seed).normal(size=(6, 8))
        g = -matrix @ steps[:-1].sum(0)
        driver = Driver(scaling, 4, g)
        for s in steps:
            driver.take_step(s, g := g + matrix @ s)
        assert_close(driver.compute_product(), steps[-1], 1e-10)


def test_change_of_gradient_that_is_tiny_beside_it(dtype):
    """The model finds Sy as a difference, which loses no more digits than y itself has lost."""
    rng = np.random.default_rng(3)
    g, pairs = rng.normal(size=20).astype(dtype), []
    driver = Driver("scalar", 5, g)
    for s in rng.normal(size=(5, 20)) * 1e-3:
        after = (g + s * rng.uniform(1, 3, size=20)).astype(dtype)
        pairs.append((s, after.astype(float) - g))
        driver.take_step(s, g := after)
    expected = run_two_loop(g.astype(float), pairs, compute_initial_matrix("scalar", pairs))
    assert_close(driver.compute_product(), expected, 3000 * np.finfo(dtype).eps)


def test_negative_curvature_is_skipped_and_failure_resets():
    s1, s2, g = np.array([1.0, 2, 0]), np.array([0.0, 1, 1]), np.array([3.0, -1, 2])
    driver, pairs = Driver("diagonal", 4, g), [(s1, s1 * [2, 3, 4])]
    driver.take_step(s1, g := g + pairs[0][1])
    driver.take_step(s2, g := g - s2)
    assert_close(
        driver.compute_product(),
        run_two_loop(g, pairs, compute_initial_matrix("diagonal", pairs)),
        1e-12,
    )
    assert not driver.compute_direction().is_steepest_descent
    driver.take_step(s2, g + s2, has_failed=True)
    assert driver.compute_direction().is_steepest_descent


@pytest.mark.parametrize("scaling", ["diagonal", "scalar", "none"])
@pytest.mark.parametrize("size", [4, 20])
def test_solver_steps_along_the_textbook_direction(scaling, size):
    solver = jqn.solver(rosenbrock, memory=3, scaling=scaling, max_steps=12)
    states = collect_states(solver, np.resize([-1.2, 1, 0.5, 2], size))
    results = [solver.result(state) for state in states]
    xs, gs = (np.array([getattr(r, name) for r in results]) for name in ("params", "grad"))
    pairs = list(zip(np.diff(xs, axis=0), np.diff(gs, axis=0), strict=True))
    for k in range(1, 12):
        expected = -run_two_loop(gs[k], pairs[:k][-3:], compute_initial_matrix(scaling, pairs[:k]))
        taken = pairs[k][0]
        assert_close(taken / np.linalg.norm(taken), expected / np.linalg.norm(expected), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("scaling", [None, "scalar", "none"])
def test_exact_preconditioner_solves_a_quadratic_at_once(scaling):
    matrix, center = make_random_quadratic(0, 50, 1e6)
    inverse = np.linalg.inv(matrix)
    result = jqn.lbfgs(
        lambda p: quadratic(p["x"], matrix, center),
        {"x": np.zeros(50)},
        preconditioner=lambda v: {"x": inverse @ v["x"]},
        scaling=scaling,
        max_steps=3,
    )
    np.testing.assert_allclose(result.params["x"], center, atol=1e-7)


@pytest.mark.slow
def test_indefinite_preconditioner_gives_no_false_success():
    matrix, center = make_random_quadratic(0, 5, 10)
    for bad in (jnp.negative, jnp.zeros_like, lambda v: v * jnp.nan):
        result = jqn.lbfgs(quadratic, np.zeros(5), (matrix, center), preconditioner=bad)
        assert not result.success or compute_max_error(result, center) < 1e-5


@pytest.mark.slow
def test_large_float64_problem_reaches_float64_accuracy_from_a_float32_history():
    rng = np.random.default_rng(0)
    center, weights = rng.normal(size=70_000), 10 ** rng.uniform(0, 2, size=70_000)

    def loss(x, scale):
        return scale * jnp.sum(weights * (x - center) ** 2 + (x - center) ** 4)

    for scale in (1.0, 1e-100, 1e100):
        result = jqn.lbfgs(loss, np.zeros(70_000), (scale,))
        assert result.success
        assert compute_max_error(result, center) < 1e-7


@pytest.mark.slow
def test_conjugate_pairs_match_their_definition_as_the_ring_buffer_wraps():
    """The curvature drifts by 2%, and doubles at one step, which then fits no quadratic."""
    rng, (matrix, _) = np.random.default_rng(0), make_random_quadratic(0, 12, 10)
    g, pairs, changed = rng.normal(size=12), [], []
    driver = Driver("none", 4, g, conjugates_pairs=True)
    for step in range(11):
        s = (1 + rng.normal(size=12)) * 10 ** rng.uniform(-1, 1)
        y = matrix @ s * (2 if step == 5 else rng.uniform(0.98, 1.02))
        driver.take_step(s, g := g + y)
        new = s, y
        if pairs and 0.85 < (ratio := (s @ pairs[-1][1]) / (y @ pairs[-1][0])) < 1.15:
            last_s, last_y = pairs[-1] = ratio * pairs[-1][0], pairs[-1][1]
            weight = (s @ last_y) / (last_s @ last_y)
            new = s - weight * last_s, y - weight * last_y
            changed.append(step)
        pairs.append(new)
        assert_close(driver.compute_product(), run_two_loop(g, pairs[-4:], 1.0), 1e-11)
        factor, (image,) = driver.model.apply_inverse_hessian(driver.state, (jnp.asarray(y),))
        assert_close(factor * image, s, 1e-11)
    assert len(changed) >= 6
    assert not {5, 6} & set(changed)


@pytest.mark.parametrize("size", [5, 14, 40, 100])
def test_default_model_ends_a_dense_quadratic_of_any_condition_in_a_few_n_steps(size):
    for condition in (1e3, 1e6, 1e9):
        matrix, center = make_random_quadratic(size, size, condition)
        result = jqn.lbfgs(quadratic, np.zeros(size), (matrix, center))
        assert result.success
        assert compute_max_error(result, center) < 1e-5
        assert result.evals < 15 * size  # 20 pairs take over 10,000


@pytest.mark.slow
def test_first_trial_goes_where_a_parabola_reaches_zero():
    """So a good start of an exact fit is not thrown half its size away."""
    loss = RecordingLoss(lambda x: jnp.sum((x - 1) ** 2))
    jqn.lbfgs(loss, np.array([1.3, 0.8]), max_steps=1)
    # Later values are those of verification.
    np.testing.assert_allclose(loss.pop_values()[:2], [0.13, 0], atol=1e-15)


def test_default_memory_grows_with_the_cost_of_the_loss_and_fits_the_size():
    assert choose_memory(2, 10**6) == 6
    assert choose_memory(100, 3000) < 100 < choose_memory(100, 30_000)
    assert choose_memory(1000, 10**4) < choose_memory(1000, 10**5) < choose_memory(1000, 10**6)
    assert choose_memory(10**7, 10**12) == 10
