"""Problems for the survey. No default or threshold of jqn was chosen on them."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.problems import Batch, Task, index_by_name


def make_survival_times(seed: int = 0) -> Task:
    """Weibull regression on 80 censored lifetimes."""

    def loss(p, x, log_time, is_observed):
        z = (log_time - x @ p[1:]) * jnp.exp(-p[0])
        return jnp.sum(jnp.exp(z) - is_observed * (z - p[0]))

    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(80), rng.normal(size=(80, 4)) * [1, 3, 0.3, 1] + [0, 2, 0, -1]]
    log_time = x @ [1, 0.4, -0.2, 1, 0.1] - 0.7 * rng.gumbel(size=80)
    return Task(loss, np.zeros(6), (x, np.minimum(log_time, 1.5), (log_time < 1.5) * 1.0))


def make_player_ranks(player_count: int = 150) -> Task:
    """A Bradley-Terry model with very unequal game counts per player."""

    def loss(strength, winners, losers):
        game_losses = jnp.logaddexp(0, strength[losers] - strength[winners])
        return jnp.sum(game_losses) + 0.05 * strength @ strength

    rng = np.random.default_rng(0)
    true_strength = rng.normal(size=player_count)
    a, b = (player_count * rng.uniform(size=(2, 20 * player_count)) ** 3).astype(np.int32)
    won = true_strength[a] - true_strength[b] > rng.logistic(size=len(a))
    return Task(loss, np.zeros(player_count), (np.where(won, a, b), np.where(won, b, a)))


def make_soap_film(side: int = 250) -> Task:
    """A minimal surface with a quadratic penalty and a random load."""

    def loss(height, load):
        down, right = jnp.diff(height, axis=0)[:, 1:], jnp.diff(height, axis=1)[1:]
        area = jnp.sum(jnp.sqrt(1 + down**2 + right**2))
        return area - down.size + jnp.sum(height * (0.005 * height - load))

    load = 0.2 * np.random.default_rng(0).normal(size=(side, side))
    return Task(loss, np.zeros((side, side)), (load,))


def make_many_groups(group_count: int = 12) -> Task:
    """A regression for each group, shrunk to common slopes. Each has two leaves."""

    def loss(p, x, y):
        slopes = jnp.stack([group["slopes"] for group in p["groups"]])
        offsets = jnp.stack([group["offset"] for group in p["groups"]])
        errors = (x * slopes[:, None]).sum(-1) + offsets[:, None] - y
        return jnp.sum(jnp.sqrt(1 + errors**2)) + jnp.sum((slopes - p["common"]) ** 2)

    rng = np.random.default_rng(0)
    x = rng.normal(1, [1, 5, 0.2], size=(group_count, 25, 3))
    y = (
        x @ [1, -0.5, 2]
        + rng.standard_t(3, size=(group_count, 25))
        + rng.normal(size=(group_count, 1))
    )
    group_params = [{"slopes": np.zeros(3), "offset": np.zeros(())} for _ in range(group_count)]
    return Task(loss, {"common": np.zeros(3), "groups": group_params}, (x, y))


def make_closed_data(row_count: int = 50_000) -> Task:
    """Regression on counts. The loss closes over its data."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(row_count, 24)) @ (np.eye(24) + 0.1 * rng.normal(size=(24, 24)))
    x, counts = (
        jnp.asarray(features),
        jnp.asarray(1.0 * rng.poisson(np.exp(0.2 * features[:, :6].sum(1)))),
    )
    return Task(lambda w: jnp.mean(jnp.exp(x @ w) - counts * (x @ w)), np.zeros(24))


def make_survival_batch(batch_size: int) -> Batch:
    tasks = [make_survival_times(seed) for seed in range(batch_size)]
    data = jax.tree.map(lambda *arrays: np.stack(arrays), *(task.args for task in tasks))
    return Batch(lambda p, data, _: tasks[0].loss(p, *data), np.zeros((batch_size, 6)), data)


def make_soap_film_batch(batch_size: int, side: int) -> Batch:
    """Each element has its own load."""
    loss = make_soap_film(side).loss
    loads = 0.2 * np.random.default_rng(0).normal(size=(batch_size, side, side))
    return Batch(
        lambda x, load, _: loss(x.reshape(side, side), load), np.zeros((batch_size, side**2)), loads
    )


SURVEY_TASKS = index_by_name(
    make_survival_times, make_player_ranks, make_many_groups, make_closed_data, make_soap_film
)
