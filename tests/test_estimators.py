from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.policies import Gaussian
from pipeline.errors import PipelineError
from pipeline.evaluation import magic
from pipeline.evaluation.bootstrap import Resamples, percentile_interval, standard_error
from pipeline.evaluation.estimators import Estimators
from pipeline.evaluation.page import Page
from pipeline.evaluation.visit_ratio import balance
from pipeline.evaluation.weights import Weights, effective_sample_size
from tests.support import case, close, floats, page_of

NAMES = {
    "direct": "direct",
    "trajectory_is": "trajectory_ips",
    "weighted_trajectory_is": "trajectory_snips",
    "per_decision_is": "ips",
    "weighted_per_decision_is": "snips",
    "sequential_dr": "dr",
    "weighted_dr": "wdr",
}


def estimators(page):
    return Estimators(Weights(page, Resamples(page.user)))


def bandit(reward, ratio, **fields):
    return page_of([{"reward": [r], "ratio": [w]} for r, w in zip(reward, ratio, strict=True)], **fields)


def test_page_sort_and_compute_values():
    given, expected = case("page_sort_and_compute_values")
    page = replace(
        bandit([0] * 4, [1] * 4),
        episode=np.unique(given["episode_id"], return_inverse=True)[1],
        user=np.arange(4),
        **{name: np.array(given[name]) for name in ("sequence_number", "reward", "discount")},
    )
    merged = Page.append([page[np.arange(1)], page[np.arange(1, 4)]]).sort().compute_values()
    assert list(merged.user) == expected["order"]
    close(merged.logged_value, expected["logged_value"])


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"sequence_number": np.array([0, 2, 0])}, "missing, repeated"),
        ({"episode": np.array([0, 1, 0])}, "not contiguous"),
        ({"propensity": np.array([0.5, 0, 0.5])}, "not positive"),
        ({"allowed_mass": np.array([1, 0.8, 1])}, "not a distribution"),
        ({"q": np.full((3, 1), np.nan)}, "q is not finite"),
        ({"v": np.zeros((3, 2))}, "lacks an outcome"),
    ],
)
def test_validation(change, problem):
    page = page_of([{"reward": [1, 1]}, {"reward": [1]}]).validate()
    with pytest.raises(PipelineError, match=problem):
        replace(page, **change).validate()


def test_empty_and_mismatched_pages_are_refused():
    page = bandit([1], [1])
    with pytest.raises(PipelineError, match="empty"):
        page[np.arange(0)].validate()
    with pytest.raises(PipelineError, match="a field is in one"):
        Page.append([page, page.compute_values()])


def test_one_step_greedy_policy():
    given, expected = case("one_step_greedy_policy")
    q, v = (np.array(given[k], float)[:, None] for k in ("model_reward_of_logged", "model_reward_under_policy"))
    ratio = np.divide(given["policy_probability_of_logged"], given["action_probability"])
    scorer = estimators(bandit(given["reward"], ratio, q=q, v=v, model_reward=q, policy_reward=v))
    for found in (scorer.per_decision(), scorer.all()):
        close([found[name][0] for name in ("direct", "ips", "dr")], [expected[name] for name in ("dm", "ips", "dr")])


def test_one_step_stochastic_policy():
    given, expected = case("one_step_stochastic_policy")
    ratio = np.divide(given["policy_probability_of_logged"], given["action_probability"])
    found = estimators(bandit(given["reward"], ratio)).per_decision()
    close([found["ips"][0], found["snips"][0], effective_sample_size(ratio)], list(expected.values()))


@pytest.mark.parametrize("name", ["sequential_estimators", "weighted_dr_unequal_lengths"])
def test_sequential_estimators(name):
    given, expected = case(name)
    scorer = estimators(page_of(given["episodes"]))
    found = scorer.all()
    for key, value in expected.items():
        close(effective_sample_size(scorer.weights.final) if key == "ess" else found[NAMES[key]][0], value)


def test_magic_blend():
    given, expected = case("magic_blend")
    terms = np.array(given["episode_terms"], float)
    partial, bias = terms.sum(1), magic.bias(terms.sum(1), given["wdr_interval"])
    (covariance,) = magic.covariances(terms.T, np.ones((2, 1)))
    blend = magic.blend(covariance, bias)
    for found, value in zip((partial, bias, covariance, blend, blend @ partial), expected.values(), strict=True):
        close(found, value)
    assert list(magic.horizons(3)) == [0, 1, 2, 3]
    assert len(magic.horizons(1000)) == 25


def test_marginalised_dr():
    given, expected = case("marginalised_dr")
    page = page_of(given["episodes"])
    features = np.eye(2)[np.concatenate([episode["state"] for episode in given["episodes"]])]
    outflow = features - (page.ratio * page.discount)[:, None] * np.roll(features, -1, 0)
    visits = balance(features, outflow, features[page.first].sum(0))
    close(visits[:2], expected["state_ratio"])
    close(estimators(page).marginalised(visits)[0], expected["marginalised_dr"])


def test_kernel_smoothed_ratio():
    given, expected = case("kernel_smoothed_ratio")
    kernel = Gaussian(floats(given["policy_action"])[:, None], floats(given["bandwidth"]))
    ratio = kernel.log_prob(floats(given["logged_action"])[:, None]).exp().numpy() / given["action_density"]
    found = estimators(bandit(given["reward"], ratio)).all()
    close([*ratio, found["ips"][0], found["snips"][0]], [*expected["ratio"], expected["ips"], expected["snips"]])


def test_episode_bootstrap():
    given, expected = case("episode_bootstrap")
    a, b = (estimators(bandit(given[name], [1] * 4)).all()["ips"] for name in ("policy_a", "policy_b"))
    close([standard_error(a), (a - b)[0], standard_error(a - b)], list(expected.values()), rtol=0.1)


def test_grouping_many_episodes_keeps_the_standard_error():
    values = np.random.default_rng(0).normal(100, 1, 30_000)
    resamples = Resamples(np.arange(30_000))
    close(standard_error(resamples.total(values) / resamples.total(np.ones(30_000))), 30_000**-0.5, rtol=0.1)


def by_definition(episodes):
    """Pad every episode to the longest, and apply the textbook formulas."""
    steps = max(len(episode["reward"]) for episode in episodes)

    def padded(key, filler):
        return np.array([[*e[key], *[filler] * (steps - len(e[key]))] for e in episodes], float)

    reward, q, v = (padded(key, 0) for key in ("reward", "q_logged", "state_value"))
    weight, gamma = padded("ratio", 1).cumprod(1), 0.9 ** np.arange(steps)
    normal = weight / np.maximum(weight.sum(0), 1e-300)
    before, normal_before = (
        np.column_stack([np.full(len(w), w0), w[:, :-1]]) for w, w0 in ((weight, 1), (normal, 1 / len(q)))
    )
    return {
        "ips": (gamma * weight * reward).sum(1).mean(),
        "snips": (gamma * normal * reward).sum(),
        "trajectory_ips": (weight[:, -1] * (reward @ gamma)).mean(),
        "trajectory_snips": normal[:, -1] @ reward @ gamma,
        "dr": (gamma * (weight * (reward - q) + before * v)).sum(1).mean(),
        "wdr": (gamma * (normal * (reward - q) + normal_before * v)).sum(),
    }


row = st.tuples(st.sampled_from([0, 0.5, 1, 3]), *[st.integers(-3, 3)] * 3)


@given(st.lists(st.lists(row, min_size=1, max_size=4), min_size=2, max_size=5))
def test_every_replicate_is_the_textbook_estimate_of_its_resample(drawn):
    keys = ("ratio", "reward", "q_logged", "state_value")
    episodes = [
        dict(zip(keys, zip(*rows, strict=True), strict=True), discount=[0.9] * (len(rows) - 1) + [0]) for rows in drawn
    ]
    scorer = estimators(page_of(episodes))
    scorer.magic = scorer.wdr  # Slow, and has its own test.
    found = scorer.all()
    for replicate in range(4):
        counts = scorer.resamples.counts[:, replicate].astype(int)
        for name, value in by_definition([e for e, n in zip(episodes, counts, strict=True) for _ in range(n)]).items():
            if found[name] is not None:
                close(found[name][replicate], value)


def test_a_truncated_episode_adds_its_discounted_tail():
    page = page_of(
        [{"reward": [1, 2], "discount": [0.5, 0.5], "ratio": [1, 1]}] * 2, tail_value=np.array([[0], [8.0]] * 2)
    )
    close(estimators(page).wdr[0], 1 + 0.5 * 2 + 0.25 * 8)


def test_long_episodes_overflow_only_the_unweighted_estimators():
    found = estimators(page_of([{"reward": [1] * 2000, "discount": [1] * 1999 + [0], "ratio": [2] * 2000}] * 2)).all()
    assert percentile_interval(found["ips"], 0.95) is None
    close([found["snips"][0], found["wdr"][0], found["trajectory_snips"][0]], [2000] * 3)
