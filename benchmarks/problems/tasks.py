"""Unconstrained problems. All data ships with scikit-learn."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets, preprocessing

from benchmarks.problems import Task, index_by_name


def _init_linear_model(input_count: int, *output_shape: int) -> dict[str, np.ndarray]:
    return {"w": np.zeros((input_count, *output_shape)), "b": np.zeros(output_shape)}


def _compute_logistic_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.sum(jnp.logaddexp(0, logits) - labels * logits)


def _compute_cross_entropy(logits: jax.Array, one_hot: jax.Array) -> jax.Array:
    return -jnp.sum(one_hot * jax.nn.log_softmax(logits))


def init_network(*widths: int, seed: int = 0) -> list[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(seed)
    shapes = itertools.pairwise(widths)
    return [(rng.normal(size=(a, b)) / np.sqrt(a), np.zeros(b)) for a, b in shapes]


def apply_network(layers: list[tuple[jax.Array, jax.Array]], x: jax.Array) -> jax.Array:
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def _load_photo(side: int) -> np.ndarray:
    return datasets.load_sample_image("china.jpg")[100 : 100 + side, :side].mean(-1) / 255


def compute_total_variation(image: jax.Array, smoothing: float | jax.Array = 1e-4) -> jax.Array:
    down, right = jnp.diff(image, axis=0)[:, :-1], jnp.diff(image, axis=1)[:-1]
    return jnp.sum(jnp.sqrt(down**2 + right**2 + smoothing))


def make_poisson_diabetes() -> Task:
    def loss(p, x, y):
        eta = x @ p["w"] + p["b"]
        return jnp.sum(jnp.exp(eta) - y * eta) + 0.5 * p["w"] @ p["w"]

    return Task(loss, _init_linear_model(10), datasets.load_diabetes(return_X_y=True, scaled=False))


def make_gaussian_process() -> Task:
    def loss(p, x, y):
        squared_distances = (x[:, None] - x[None]) ** 2 @ jnp.exp(-2 * p[2:])
        kernel = jnp.exp(p[0] - 0.5 * squared_distances) + jnp.exp(p[1]) * jnp.eye(len(x))
        factor = jnp.linalg.cholesky(kernel)
        whitened = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return 0.5 * whitened @ whitened + jnp.log(jnp.diag(factor)).sum() + 0.05 * p @ p

    x, y = datasets.load_diabetes(return_X_y=True)
    return Task(loss, np.zeros(12), (preprocessing.scale(x)[:150], preprocessing.scale(y)[:150]))


def make_logistic_cancer() -> Task:
    def loss(p, x, y):
        return _compute_logistic_loss(x @ p["w"] + p["b"], y) + 0.5 * p["w"] @ p["w"]

    x, y = datasets.load_breast_cancer(return_X_y=True)
    return Task(loss, _init_linear_model(30), (x, y.astype(float)))


def make_softmax_regression(x: np.ndarray, y: np.ndarray) -> Task:
    def loss(p, x, one_hot):
        return _compute_cross_entropy(x @ p["w"] + p["b"], one_hot) + 0.5 * jnp.sum(p["w"] ** 2)

    class_count = y.max() + 1
    return Task(loss, _init_linear_model(x.shape[1], class_count), (x, np.eye(class_count)[y]))


def make_softmax_wine() -> Task:
    return make_softmax_regression(*datasets.load_wine(return_X_y=True))


def make_softmax_digits() -> Task:
    return make_softmax_regression(*datasets.load_digits(return_X_y=True))


def make_pendulum_control() -> Task:
    """Torques that bring a pendulum upright from the horizontal."""

    def loss(torques):
        def integrate_step(state, torque):
            angle, speed = state
            speed += 0.02 * (torque + 2 * jnp.sin(angle) - 0.1 * speed)
            angle += 0.02 * speed
            return (angle, speed), angle**2 + 0.1 * speed**2 + 0.01 * torque**2

        return jax.lax.scan(integrate_step, tuple(jnp.array([1.5, 0.0])), torques)[1].sum()

    return Task(loss, np.zeros(200))


def make_smooth_lasso() -> Task:
    """A sparse model of all terms up to degree three."""

    def loss(w, x, y):
        return 0.5 * jnp.mean((x @ w - y) ** 2) + 0.02 * jnp.sum(jnp.sqrt(w**2 + 1e-6))

    x, y = datasets.load_diabetes(return_X_y=True)
    terms = preprocessing.PolynomialFeatures(3).fit_transform(preprocessing.scale(x))
    return Task(loss, np.zeros(terms.shape[1]), (terms, preprocessing.scale(y)))


def make_physics_network(seed: int = 0) -> Task:
    """A network that solves u'' = -π² sin(πx) on [-1, 1], with u = 0 at both ends."""

    def loss(layers, points):
        def u(x):
            return apply_network(layers, x[None])[0]

        residual = jax.vmap(jax.grad(jax.grad(u)))(points) + jnp.pi**2 * jnp.sin(jnp.pi * points)
        return jnp.mean(residual**2) + u(points[0]) ** 2 + u(points[-1]) ** 2

    return Task(
        loss, init_network(1, 16, 16, 1, seed=seed), (np.linspace(-1, 1, 64),), min_value=0.0
    )


def make_digits_network() -> Task:
    x, y = datasets.load_digits(return_X_y=True)
    return Task(
        lambda layers, x, one_hot: _compute_cross_entropy(apply_network(layers, x), one_hot),
        init_network(64, 32, 10),
        (x / 16, np.eye(10)[y]),
        min_value=0.0,
    )


def make_wide_network() -> Task:
    """About 300,000 parameters and 128 data rows."""
    task = make_digits_network()
    args = tuple(array[:128] for array in task.args)
    return task._replace(initial_params=init_network(64, 512, 512, 10), args=args)


def make_factorise_digits() -> Task:
    def loss(p, x):
        left, right = p
        return jnp.sum((left @ right - x) ** 2) + jnp.sum(left**2) + jnp.sum(right**2)

    x, rng = datasets.load_digits().data / 16, np.random.default_rng(0)
    return Task(loss, (0.1 * rng.normal(size=(len(x), 6)), 0.1 * rng.normal(size=(6, 64))), (x,))


def make_sparse_logistic() -> Task:
    """Odd or even digit, from one-hot codes of the values of neighbouring pixels."""

    def loss(w, columns, y):
        return _compute_logistic_loss(w[columns].sum(1), y) + 0.05 * w @ w

    x, y = datasets.load_digits(return_X_y=True)
    columns = (np.arange(63) * 17 + x[:, :-1]) * 17 + x[:, 1:]
    return Task(loss, np.zeros(63 * 17 * 17), (columns.astype(np.int32), y % 2.0))


def make_denoise_photo(side: int = 256, zoom: int = 1) -> Task:
    def loss(image, noisy):
        return 0.5 * jnp.sum((image - noisy) ** 2) + 0.1 * compute_total_variation(image)

    photo = _load_photo(side).repeat(zoom, 0).repeat(zoom, 1)
    noisy = photo + 0.1 * np.random.default_rng(0).normal(size=photo.shape)
    return Task(loss, noisy, (noisy,))


def make_deblur_photo() -> Task:
    def blur(image):
        image = (image[:-2] + image[1:-1] + image[2:]) / 3
        return (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) / 3

    def loss(image, blurred):
        return 0.5 * jnp.sum((blur(image) - blurred) ** 2) + 0.002 * compute_total_variation(image)

    blurred = blur(_load_photo(316)) + 0.01 * np.random.default_rng(0).normal(size=(314, 314))
    return Task(loss, np.pad(blurred, 1, "edge"), (blurred,))


REAL_TASKS = index_by_name(
    make_poisson_diabetes,
    make_gaussian_process,
    make_logistic_cancer,
    make_softmax_wine,
    make_pendulum_control,
    make_smooth_lasso,
    make_physics_network,
    make_softmax_digits,
    make_digits_network,
    make_factorise_digits,
    make_sparse_logistic,
    make_denoise_photo,
    make_deblur_photo,
)


def make_rosenbrock(size: int) -> Task:
    def loss(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return Task(loss, np.resize([-1.2, 1.0], size))


def make_decay_fit(term_count: int) -> Task:
    """A sum of exponentials, fitted to 32 noisy samples."""

    def predict(p, t, namespace=jnp):
        return namespace.exp(-t[:, None] * p[term_count:]) @ p[:term_count]

    t, true_params = (
        np.linspace(0, 4, 32),
        np.r_[np.ones(term_count), 0.5 * 6.0 ** np.arange(term_count)],
    )
    y = predict(true_params, t, np) + 0.01 * np.random.default_rng(0).normal(size=32)
    return Task(lambda p, t, y: jnp.sum((predict(p, t) - y) ** 2), 1.7 * true_params, (t, y))


def make_logistic_iris() -> Task:
    def loss(w, x, y):
        return _compute_logistic_loss(x @ w[1:] + w[0], y) + 0.5 * w[1:] @ w[1:]

    x, y = datasets.load_iris(return_X_y=True)
    return Task(loss, np.zeros(5), (x[y > 0], y[y > 0] - 1.0))


SMALL_TASKS = {
    **{f"rosenbrock_{size}": partial(make_rosenbrock, size) for size in (2, 3, 8)},
    **{f"decay_fit_{2 * count}": partial(make_decay_fit, count) for count in (1, 2, 3)},
    "logistic_iris": make_logistic_iris,
}


def make_separable_quartic(size: int) -> Task:
    """A loss of minimal cost. Its Hessian is zero at the minimum, so convergence is linear."""
    center = np.random.default_rng(0).normal(size=size)
    return Task(lambda x, center: jnp.sum((x - center) ** 4), np.zeros(size), (center,))


def make_spring_chain(size: int) -> Task:
    """An ill-conditioned tridiagonal quadratic of minimal cost that needs over 100 steps."""

    def loss(x, load):
        return 0.5 * jnp.sum(jnp.diff(x) ** 2) + jnp.sum(x * (1e-6 * x - load))

    return Task(loss, np.zeros(size), (np.random.default_rng(0).normal(size=size),))


def make_deep_network(layer_count: int) -> Task:
    """A parameter tree of `2 * layer_count` leaves."""
    x = np.random.default_rng(0).normal(size=(32, 4))
    return Task(
        lambda p, x: jnp.mean((apply_network(p, x) - jnp.sin(x)) ** 2),
        init_network(*[4] * (layer_count + 1)),
        (x,),
    )
