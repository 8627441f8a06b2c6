"""Each learner learns, and fits the shared learner."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import problems
from benchmarks.training import learned_value, learner_for, with_pictures
from pipeline.algorithms import ALGORITHMS
from pipeline.core.trajectory import StepType
from pipeline.core.transitions import Discounting
from pipeline.schema import Rows
from pipeline.training.graphs import alone, run_eagerly
from pipeline.training.learner import terms_of
from pipeline.training.samplers import sampler_for
from tests.support import close, one_episode

WORLDS = {"discrete": problems.masked(), "parametric": problems.parametric(), "continuous": problems.Steering()}
PAIRINGS = [(name, kind) for name, forms in ALGORITHMS.items() for form in forms for kind in form.kinds]
SMALL = {"hidden": [32, 32], "learning_rate": 0.003, "steps": 300, "batch_size": 128}


@functools.cache
def room(kind):
    """The logging policy's value, and how much better a good policy is."""
    world = WORLDS[kind]
    logged = world.value(world.logging) if kind != "continuous" else world.value(world.logging, 20_000)
    return logged, (world.value(world.best()) if kind != "continuous" else world.value((1.2, 0.1), 20_000)) - logged


def share_of_room(kind, algorithm, **settings):
    episodes = "episodes" in ALGORITHMS[algorithm][0].batches
    value = learned_value(WORLDS[kind], 3000, algorithm, **SMALL | {"batch_size": 32 if episodes else 128} | settings)
    return (value - room(kind)[0]) / room(kind)[1]


def logs_for(algorithm, kind, episodes=40):
    rows = WORLDS[kind].draw(episodes, 0)
    layout = WORLDS[kind].layout(rows)
    return with_pictures(rows, layout) if algorithm == "pisac" else (rows, layout)


def make(algorithm, kind, episodes=40, **settings):
    rows, layout = logs_for(algorithm, kind, episodes)
    return learner_for(algorithm, rows, layout, 0.9, **{"steps": 20, "batch_size": 8, "hidden": [8]} | settings)


@pytest.mark.parametrize(("algorithm", "kind"), [pair for pair in PAIRINGS if pair[0] != "pisac"])
def test_it_learns(algorithm, kind):
    share = share_of_room(kind, algorithm)
    assert abs(share) < 0.1 if algorithm == "bc" else share > 0.3


@pytest.mark.parametrize(
    "settings",
    [
        *({"returns": name} for name in ("sum", "discount", "normalize", "nstep")),
        {"returns": "beta", "beta": 0.5, "critic": None},
        {"correction": "step"},
    ],
    ids=str,
)
def test_every_return_transform_learns(settings):
    """On a bandit with a positive mean reward, where each of them should."""
    assert share_of_room("parametric", "policy_gradient", **settings) > 0.3


@pytest.mark.parametrize("source", ["batch", "dataset"])
@pytest.mark.parametrize(("method", "of"), [("td", "state"), ("mc", "state"), ("nstep", "state"), ("td", "action")])
def test_every_critic_method_learns_the_values(method, of, source):
    """Three steps that each pay 1: at a gamma of 0.9, the states are worth 2.71, 1.9 and 1."""
    rows = Rows.join([one_episode(range(3), [1] * 3, "terminal")] * 10)
    rows = replace(rows, action=np.arange(30) % 2)
    settings = {
        "critic": method,
        "critic_from": source,
        "critic_of": of,
        "n": 2,
        "correction": "none",
        "hidden": [16],
        "learning_rate": 0.03,
    }
    steps = 20 if (method, source) == ("mc", "dataset") else 80 if source == "batch" else 200
    learner, pool = learner_for(
        "policy_gradient", rows, problems.layout_for(rows), 0.9, steps=steps, batch_size=3, **settings
    )
    learner.advance(steps)
    value = learner.algorithm.state_value(pool.observe(torch.arange(3)), torch.zeros(3, 0))
    close(value * pool.problem.scale[0], [2.71, 1.9, 1], atol=0.08)


def test_pisac_learns_from_pixels_alone():
    world = replace(WORLDS["continuous"], gamma=0.7)
    rows = world.draw(1500, 0)
    rows, layout = with_pictures(rows, world.layout(rows))
    learner, pool = learner_for(
        "pisac", rows, replace(layout, state_features=()), 0.7, **SMALL | {"steps": 400, "batch_size": 64, "shift": 0}
    )
    learner.advance(10)
    at_first = learner.take_losses()["bottleneck"]
    learner.advance(400)
    push = learner.algorithm.policy(pool.observe(torch.arange(500)))[:, 0, 0].detach()
    assert np.corrcoef(push, rows.state[:500, 0])[0, 1] < -0.7  # Towards 0.
    assert learner.take_losses()["bottleneck"] < at_first - 0.5


@pytest.mark.parametrize(
    ("settings", "moved"),
    [
        ({"bottleneck": False, "augmented_q": True}, {"encoder", "encoder_target", "actor", "critics"}),
        ({"pretrain_steps": 20}, {"encoder", "backward_encoder"}),
    ],
)
def test_what_trains_each_part_of_pisac(settings, moved):
    learner, _ = make("pisac", "continuous", **settings)
    parts = {
        name: part
        for name, part in learner.algorithm.named_children()
        if name in ("encoder", "encoder_target", "backward_encoder", "actor", "critics")
    }
    before = {name: torch.nn.utils.parameters_to_vector(part.parameters()) for name, part in parts.items()}
    learner.advance(10)
    assert {
        name
        for name, part in parts.items()
        if not torch.equal(before[name], torch.nn.utils.parameters_to_vector(part.parameters()))
    } == moved


@pytest.mark.parametrize("switch", [True, False])
def test_the_critic_gradient_switch(switch):
    learner, _ = make("pisac", "continuous", critic_gradient=switch)
    trained = set(learner.algorithm.phases[0].trains.parameters())
    assert (set(learner.algorithm.encoder.parameters()) <= trained) == switch


def first_batch(learner, pool, index):
    sampler = sampler_for(learner.algorithm, pool, Discounting(0.9))
    noise = torch.zeros(1, len(index), *sampler.noise_shape, learner.algorithm.noise_width, device=pool.device)
    return next(sampler.batches(torch.tensor([index], device=pool.device), noise))


def test_td3_moves_its_actor_and_targets_every_second_step():
    learner, pool = make("td3", "continuous")
    td3, batch, moved = learner.algorithm, first_batch(learner, pool, [0, 1, 2]), []
    for step in range(1, 5):
        watched = (td3.critics.first.net[-1].bias, td3.actor[-2].bias, td3.critics_target.first.net[-1].bias)
        before = [tensor.clone() for tensor in watched]
        run_eagerly(functools.partial(learner.update, batch, step))
        moved.append([not torch.equal(*pair) for pair in zip(before, watched, strict=True)])
    assert moved == [[True, False, False], [True, True, True]] * 2
    close(td3.actor_loss(batch), -td3.critics.at(batch.now, td3.actor(batch.now.state))[0].mean().item())


def test_batches_of_episodes_are_padded_with_boundaries_and_leave_unfinished_ones_out():
    parts = [
        one_episode([0, 1], [1, 2], "terminal"),
        one_episode([0, 1], [9, 9], "running"),
        one_episode([0], [3], "truncated", 1),
    ]
    rows = Rows.join(parts * 7)
    learner, pool = learner_for("reinforce", rows, problems.layout_for(rows), 0.9, steps=1, batch_size=2)
    trajectory = first_batch(learner, pool, [0, 1]).trajectory
    first, mid, last = StepType
    assert trajectory.step_type.tolist() == [[first, mid, last], [first, last, last]]
    assert trajectory.is_last.tolist() == [[False, True, False], [True, False, False]]
    close(trajectory.reward * pool.problem.scale[0], [[1, 2, 0], [3, 0, 0]])
    close(trajectory.discount, [[0.9, 0, 0], [0.9, 0, 0]])
    assert torch.equal(trajectory.observation.state[1, 1], pool.observe(torch.tensor([5])).state[0])


def test_reinforce_logs_each_term():
    learner, _ = make("reinforce", "discrete", entropy_coefficient=0.1, actor_penalty=0.01, value_penalty=0.02)
    learner.advance(10)
    logged = learner.take_losses()
    terms = [logged[f"total/{name}"] for name in ("policy", "value", "entropy", "actor_penalty", "value_penalty")]
    assert all(terms)
    close(sum(terms), logged["total"], rtol=1e-4)
    assert 0 < logged["total/effective_share"] < 1


@pytest.mark.parametrize(("algorithm", "kind"), PAIRINGS)
def test_a_step_never_reads_a_value_so_it_can_be_captured(algorithm, kind):
    """Tensors on the meta device have shapes but no values: `.item()`, or indexing by a mask, would raise."""
    learner, pool = make(algorithm, kind)
    learner.algorithm.to("meta")
    pool = type(pool)(logs_for(algorithm, kind)[0], pool.layout, pool.problem, torch.device("meta"))
    batch = first_batch(learner, pool, [0, 1, 2])
    for phase in learner.algorithm.phases:
        for piece in phase.split(batch) if phase.split else [batch]:
            assert torch.autograd.grad(alone(terms_of(phase, piece))["loss"], list(phase.trains.parameters()))[
                0
            ].is_meta


@pytest.mark.parametrize("hidden", [[8], [256, 256]], ids=str)
@pytest.mark.parametrize(("algorithm", "kind"), PAIRINGS)
def test_replayed_and_eager_steps_agree_to_the_last_bit(algorithm, kind, hidden):
    settings = {"steps": 16, "hidden": hidden, "batch_size": 8 if algorithm == "pisac" else 48}
    replayed, eager = (make(algorithm, kind, **settings, options={"capture": mode})[0] for mode in (True, False))
    replayed.advance(16)
    eager.advance(16)
    assert replayed.take_losses() == eager.take_losses()
    torch.testing.assert_close(replayed.algorithm.state_dict(), eager.algorithm.state_dict(), rtol=0, atol=0)


def through_numpy(returns, value):
    return torch.from_numpy(returns.detach().numpy() - value.mean().item())


def test_a_step_that_calls_the_users_code_is_not_replayed():
    settings = {"advantage": f"{__name__}:through_numpy"}
    usual, eager = (make("reinforce", "discrete", **settings, options={"capture": mode})[0] for mode in (True, False))
    usual.advance(20)
    eager.advance(20)
    torch.testing.assert_close(usual.algorithm.state_dict(), eager.algorithm.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("algorithm", "kind"), PAIRINGS)
def test_captured_and_eager_steps_agree(algorithm, kind):
    captured, eager = (
        make(algorithm, kind, steps=35, device="cuda", options={"capture": capture})[0] for capture in (True, False)
    )
    captured.advance(35)
    eager.advance(35)
    torch.testing.assert_close(captured.algorithm.state_dict(), eager.algorithm.state_dict(), rtol=1e-3, atol=1e-4)
