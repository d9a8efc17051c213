"""Tasks for reporting only. No default or threshold of jqn may be chosen on them.

They were fixed before any of them was timed. The data ships with scikit-learn or is seeded.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax, logsumexp, sigmoid, softplus
from scipy import cluster, ndimage, spatial
from sklearn import datasets, decomposition, preprocessing

from benchmarks.problems import Task, index_by_name
from benchmarks.problems.tasks import apply_network, init_network


def _sample_markov_chains(rng, transitions: np.ndarray, length: int, chain_count: int):
    states = [rng.integers(len(transitions), size=chain_count)]
    for _ in range(length - 1):
        noise = rng.gumbel(size=(chain_count, len(transitions)))
        states.append(np.argmax(np.log(transitions[states[-1]]) + noise, axis=1))
    return np.stack(states, 1)


def _compute_log_partition(unary_scores: jax.Array, transition_scores: jax.Array) -> jax.Array:
    """The forward algorithm. `unary_scores` has a row for each position in the sequence."""

    def advance_position(log_alpha, scores):
        return logsumexp(log_alpha[:, None] + transition_scores, axis=0) + scores, None

    return logsumexp(jax.lax.scan(advance_position, unary_scores[0], unary_scores[1:])[0])


def make_garch_returns() -> Task:
    """GJR-GARCH(1, 1) by maximum likelihood, on 2,000 daily returns in percent."""

    def loss(p, returns):
        omega, alpha, gamma = (jnp.exp(p[f"log_{name}"]) for name in ("omega", "alpha", "gamma"))
        beta, shocks = sigmoid(p["logit_beta"]), returns - p["mean"]

        def update_variance(variance, shock):
            return omega + (alpha + gamma * (shock < 0)) * shock**2 + beta * variance, variance

        variances = jax.lax.scan(update_variance, returns.var(), shocks)[1]
        return 0.5 * jnp.sum(jnp.log(variances) + shocks**2 / variances)

    variance, returns = 1.0, []
    for noise in np.random.default_rng(0).normal(size=2000):
        shock = variance**0.5 * noise
        variance = 0.03 + (0.05 + 0.08 * (shock < 0)) * shock**2 + 0.88 * variance
        returns.append(0.04 + shock)
    params = {"mean": 0, "log_omega": -2, "log_alpha": -2, "log_gamma": -3, "logit_beta": 1}
    return Task(loss, jax.tree.map(np.float64, params), (np.array(returns),))


def make_predator_prey() -> Task:
    """The rates and the initial state of the Lotka–Volterra equations, from 100 noisy counts."""

    def make_step(rates, stack):
        def compute_slope(z):
            return z * stack([rates[0] - rates[1] * z[1], rates[3] * z[0] - rates[2]])

        def integrate_step(z, _=None, dt=0.2):
            k1 = compute_slope(z)
            k2 = compute_slope(z + dt / 2 * k1)
            k3 = compute_slope(z + dt / 2 * k2)
            k4 = compute_slope(z + dt * k3)
            return z + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), z

        return integrate_step

    def loss(p, counts):
        step = make_step(jnp.exp(p["log_rates"]), jnp.stack)
        trajectory = jax.lax.scan(step, jnp.exp(p["log_state"]), length=len(counts))[1]
        return jnp.mean((trajectory - counts) ** 2)

    step, states = make_step([0.55, 0.028, 0.8, 0.024], np.stack), [np.array([33.0, 6.0])]
    while len(states) < 100:
        states.append(step(states[-1])[0])
    counts = np.array(states) * np.random.default_rng(0).lognormal(0, 0.1, (100, 2))
    params = {"log_rates": np.log([0.6, 0.035, 0.7, 0.02]), "log_state": np.log(counts[0])}
    return Task(loss, params, (counts,))


def make_ordinal_diabetes() -> Task:
    """Proportional odds for the quintile of disease progression, on standardized features."""

    def loss(p, x, grades):
        cutpoints = p["first_cutpoint"] + jnp.cumsum(jnp.r_[0, softplus(p["increments"])])
        cumulative = sigmoid(cutpoints - (x @ p["w"])[:, None])
        probabilities = jnp.diff(cumulative, axis=1, prepend=0.0, append=1.0)
        return -jnp.sum(jnp.log(jnp.take_along_axis(probabilities, grades[:, None], 1) + 1e-12))

    x, y = datasets.load_diabetes(return_X_y=True)
    grades = np.digitize(y, np.quantile(y, [0.2, 0.4, 0.6, 0.8])).astype(np.int32)
    params = {"w": np.zeros(10), "first_cutpoint": np.float64(-1), "increments": np.zeros(3)}
    return Task(loss, params, (preprocessing.scale(x), grades))


def make_hidden_markov() -> Task:
    """A hidden Markov model with four Gaussian states, on one series of 1,000 observations."""

    def loss(p, series):
        scale = jnp.exp(p["log_scale"])
        emissions = jax.scipy.stats.norm.logpdf(series[:, None], p["mean"], scale)
        log_prior = jnp.sum(transitions := log_softmax(p["logits"]))  # Dirichlet(2) for each row
        return -_compute_log_partition(emissions, transitions) - log_prior

    rng = np.random.default_rng(0)
    transitions = 0.85 * np.eye(4) + 0.15 * rng.dirichlet(np.full(4, 3), 4)
    states = _sample_markov_chains(rng, transitions, 1000, 1)[0]
    series = rng.normal(np.array([10, 14, 19, 26])[states], np.array([1, 2, 1.5, 3])[states])
    params = {
        "logits": 2 * np.eye(4),
        "mean": np.quantile(series, [0.125, 0.375, 0.625, 0.875]),
        "log_scale": np.full(4, np.log(series.std() / 2)),
    }
    return Task(loss, params, (series,))


def make_mixture_iris() -> Task:
    """Three Gaussians with full covariance matrices, from the centers of k-means."""

    def loss(p, x):
        rows, columns = np.tril_indices(4, -1)
        factors = jax.vmap(jnp.diag)(jnp.exp(p["log_diagonal"]))  # of the precision matrices
        factors = factors.at[:, rows, columns].set(p["off_diagonal"])
        whitened = jnp.einsum("kij,nkj->nki", factors, x[:, None] - p["means"])
        log_densities = p["log_diagonal"].sum(1) - 0.5 * jnp.sum(whitened**2, -1)
        return -jnp.sum(logsumexp(log_softmax(p["logits"]) + log_densities, axis=1))

    x = datasets.load_iris().data
    params = {
        "logits": np.zeros(3),
        "means": cluster.vq.kmeans2(x, x[::50], minit="matrix")[0],
        "log_diagonal": np.zeros((3, 4)),
        "off_diagonal": np.zeros((3, 6)),
    }
    return Task(loss, params, (x,))


def make_atom_cluster() -> Task:
    """Relax a perturbed face-centered cubic block of 108 Lennard-Jones atoms."""

    def loss(positions):
        identity = jnp.eye(len(positions))
        squared_distances = jnp.sum((positions[:, None] - positions) ** 2, -1) + identity
        attraction = squared_distances**-3
        return 2 * jnp.sum((1 - identity) * (attraction**2 - attraction))

    sites = np.array([s for s in itertools.product(range(6), repeat=3) if sum(s) % 2 == 0])
    return Task(loss, 0.8 * sites + 0.05 * np.random.default_rng(0).normal(size=sites.shape))


def make_heat_network() -> Task:
    """A network that solves u_t = 0.1 u_xx on the unit square, from u = sin(πx) at t = 0."""

    def loss(layers, interior, boundary, boundary_values):
        def u(t, x):
            return apply_network(layers, jnp.stack([t, x]))[0]

        def compute_residual(t, x):
            return jax.grad(u, 0)(t, x) - 0.1 * jax.grad(jax.grad(u, 1), 1)(t, x)

        errors = jax.vmap(u)(*boundary) - boundary_values
        return jnp.mean(jax.vmap(compute_residual)(*interior) ** 2) + jnp.mean(errors**2)

    line, zeros = np.linspace(0, 1, 20), np.zeros(20)
    boundary = np.c_[[zeros, line], [line, zeros], [line, zeros + 1]]
    values = np.r_[np.sin(np.pi * line), zeros, zeros]
    args = np.random.default_rng(0).uniform(size=(2, 200)), boundary, values
    return Task(loss, init_network(2, 16, 16, 1), args, min_value=0.0)


def make_embed_wine() -> Task:
    """Metric multidimensional scaling into the plane, from the principal components."""

    def loss(points, dissimilarities):
        squared_distances = jnp.sum((points[:, None] - points) ** 2, -1)
        return 0.5 * jnp.sum((jnp.sqrt(squared_distances + 1e-9) - dissimilarities) ** 2)

    x = preprocessing.scale(datasets.load_wine().data)
    points = decomposition.PCA(2, svd_solver="full").fit_transform(x)
    return Task(loss, points, (spatial.distance.cdist(x, x),))


def make_transport_dual() -> Task:
    """The semi-dual of entropic optimal transport between 400 digits and 400 others."""

    def loss(potential, costs, epsilon=0.01):
        c_transform = -epsilon * logsumexp((potential - costs) / epsilon, axis=1)
        return -potential.mean() - c_transform.mean()

    x = datasets.load_digits().data
    costs = spatial.distance.cdist(x[:400], x[400:800], "sqeuclidean")
    return Task(loss, np.zeros(400), (costs / costs.max(),))


def make_elastic_beam() -> Task:
    """A neo-Hookean cantilever of 480 triangles that bends under its weight."""

    def loss(displacements, rest_positions, triangles, inverse_edges):
        clamped = jnp.zeros((7, 2))
        corners = (rest_positions + jnp.concatenate([clamped, displacements]))[triangles]
        f = inverse_edges @ (corners[:, 1:] - corners[:, :1])  # the deformation gradients
        volume_change = f[:, 0, 0] * f[:, 1, 1] - f[:, 0, 1] * f[:, 1, 0] - 1
        densities = 0.5 * (jnp.sum(f**2, (1, 2)) - 2) - volume_change + 2.5 * volume_change**2
        return 0.5 * densities.sum() + 5e-4 * displacements[:, 1].sum()

    positions = np.array(list(itertools.product(range(41), range(7))), float)
    nodes = np.arange(len(positions), dtype=np.int32).reshape(41, 7)[:-1, :-1].reshape(-1, 1)
    triangles = np.concatenate([nodes + np.int32([0, 7, 8]), nodes + np.int32([0, 8, 1])])
    edges = positions[triangles[:, 1:]] - positions[triangles[:, :1]]
    return Task(loss, np.zeros((280, 2)), (positions, triangles, np.linalg.inv(edges)))


def make_tomography(side: int = 64, angle_count: int = 45) -> Task:
    """Penalized weighted least squares for a parallel-beam scan of a phantom."""

    def project(image, bins, weights, ray_count):
        def accumulate(offset, fractions):
            values = (fractions * image.ravel()).ravel()
            return jax.ops.segment_sum(values, bins.ravel() + offset, ray_count)

        return accumulate(0, 1 - weights) + accumulate(1, weights)

    def loss(image, bins, weights, sinogram, precisions):
        errors = project(image, bins, weights, len(sinogram)) - sinogram
        roughness = sum(jnp.sum(jnp.sqrt(jnp.diff(image, axis=a) ** 2 + 1e-5)) for a in (0, 1))
        return 0.5 * precisions @ errors**2 + 50 * roughness

    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    phantom = 0.04 * (x**2 / 0.5 + y**2 / 0.8 < 1) + 0.03 * (np.hypot(x - 0.3, y) < 0.2)
    phantom -= 0.02 * (np.hypot(x + 0.25, y / 2 - 0.1) < 0.15)
    angles = np.linspace(0, np.pi, angle_count, endpoint=False)[:, None]
    offsets = side / 2 * (np.cos(angles) * x.ravel() + np.sin(angles) * y.ravel() + 1.5)
    detector_size = 3 * side // 2
    bins = (offsets.astype(int) + detector_size * np.arange(angle_count)[:, None]).astype(np.int32)
    weights = offsets % 1
    with jax.enable_x64(True):
        attenuation = np.asarray(project(phantom, bins, weights, angle_count * detector_size))
    counts = 1.0 * np.random.default_rng(0).poisson(1e4 * np.exp(-attenuation))
    return Task(loss, np.zeros((side, side)), (bins, weights, -np.log(counts / 1e4), counts))


def make_chain_crf(label_count: int = 8, word_count: int = 500) -> Task:
    """A linear-chain conditional random field on 150 sentences, with a window of three words."""

    def loss(p, features, labels):
        scores = p["emissions"][features].sum(2) + p["bias"]
        log_partitions = jax.vmap(_compute_log_partition, (0, None))(scores, p["transitions"])
        path_score = jnp.take_along_axis(scores, labels[..., None], 2).sum()
        path_score += p["transitions"][labels[:, :-1], labels[:, 1:]].sum()
        penalty = sum(jnp.sum(leaf**2) for leaf in p.values())
        return log_partitions.sum() - path_score + 0.1 * penalty

    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(label_count), label_count)
    labels = _sample_markov_chains(rng, transitions, 15, 150).astype(np.int32)
    zipf_logits = -np.log(np.arange(1, word_count + 1))
    logits = zipf_logits + 2 * rng.normal(size=(label_count, word_count))
    words = np.argmax(logits[labels] + rng.gumbel(size=(*labels.shape, word_count)), -1)
    features = np.stack([np.roll(words, i - 1, 1) + i * word_count for i in range(3)], -1)
    params = {
        "emissions": np.zeros((3 * word_count, label_count)),
        "transitions": np.zeros((label_count, label_count)),
        "bias": np.zeros(label_count),
    }
    return Task(loss, params, (features.astype(np.int32), labels))


def make_optical_flow(side: int = 160) -> Task:
    """Linearized optical flow between two frames, with a robust data term."""

    def loss(flow, spatial_gradients, time_difference):
        errors = jnp.sum(spatial_gradients * flow, 0) + time_difference
        roughness = sum(jnp.sum(jnp.diff(flow, axis=a) ** 2) for a in (1, 2))
        return jnp.sum(jnp.sqrt(errors**2 + 1e-4)) + 0.2 * roughness

    photo = datasets.load_sample_image("flower.jpg")[130 : 130 + side, 230 : 230 + side]
    first = ndimage.gaussian_filter(photo.mean(-1) / 255, 1)
    grid = np.mgrid[:side, :side]
    motion = np.stack([np.sin(grid[1] / 30), 0.5 + 0.5 * np.cos(grid[0] / 20)])
    second = ndimage.map_coordinates(first, grid - motion, mode="nearest")
    second += 0.005 * np.random.default_rng(0).normal(size=second.shape)
    args = np.stack(np.gradient((first + second) / 2)), second - first
    return Task(loss, np.zeros((2, side, side)), args)


def make_data_assimilation(side: int = 100) -> Task:
    """3D-Var: a temperature field of a million cells, from a forecast and 20,000 radiances."""

    def compute_radiances(temperatures):
        return 70 * (temperatures / 280) ** 4

    def loss(temperature, forecast, cells, radiances):
        increment = temperature - forecast
        roughness = sum(jnp.sum(jnp.diff(increment, axis=a) ** 2) for a in range(3))
        errors = (compute_radiances(temperature.ravel()[cells]) - radiances) / 0.2
        return 0.5 * (0.1 * jnp.sum(increment**2) + roughness + errors @ errors)

    rng = np.random.default_rng(0)
    forecast = np.broadcast_to(np.linspace(300, 230, side), (side,) * 3).copy()
    anomaly = ndimage.gaussian_filter(rng.normal(size=forecast.shape), 3, mode="wrap")
    cells = np.sort(rng.choice(forecast.size, forecast.size // 50, replace=False)).astype(np.int32)
    radiances = compute_radiances((forecast + anomaly / anomaly.std()).ravel()[cells])
    return Task(loss, forecast, (forecast, cells, radiances + 0.2 * rng.normal(size=len(cells))))


HOLDOUT_TASKS = index_by_name(
    make_garch_returns,
    make_predator_prey,
    make_ordinal_diabetes,
    make_hidden_markov,
    make_mixture_iris,
    make_atom_cluster,
    make_heat_network,
    make_embed_wine,
    make_transport_dual,
    make_elastic_beam,
    make_tomography,
    make_chain_crf,
    make_optical_flow,
    make_data_assimilation,
)
