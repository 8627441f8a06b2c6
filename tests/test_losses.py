"""The reference values of every learner but DQN."""

import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from pipeline.algorithms.pisac import augmented_q_loss
from pipeline.algorithms.reinforce import ReinforceSettings, finished, reinforce_terms
from pipeline.core import actor_critic, bottleneck, targets
from pipeline.core.pixels import frame_stacks, random_shift, shifted
from pipeline.core.policies import Gaussian
from pipeline.core.returns import Steps, importance_ratios, mean_and_std, moments, step_weights
from pipeline.schema import Problem, Rows
from pipeline.training.graphs import alone
from tests.support import case, close, floats, one_episode, trajectory_of


def tensors(name):
    given, expected = case(name)
    return {key: floats(value) for key, value in given.items()}, expected


def test_bcq_filter_within_mask():
    given, expected = tensors("bcq_filter_within_mask")
    kept = targets.supported(given["behavior_probability"].log()[None], given["next_allowed"].bool()[None], 0.3)
    close(kept[0], expected["supported"])
    value = targets.greedy_value(given["next_q_online"][None], given["next_q_target"][None], kept)
    close(given["reward"] + given["discount"] * value, expected["target"])


def test_cql_penalty():
    given, expected = tensors("cql_penalty")
    close(targets.cql_penalty(given["q"], given["allowed"].bool(), given["action"].long()), expected["penalty"])


def test_iql_value_and_actor():
    given, expected = tensors("iql_value_and_actor")
    advantage = given["q_target_min"] - given["value"]
    weight = targets.capped_exp(given["beta"] * advantage, given["cap"])
    close(targets.expectile_loss(advantage, given["expectile"]), expected["value_loss"])
    close(weight, expected["weight"])
    close(targets.weighted_cloning_loss(weight, given["log_prob"]), expected["actor_loss"])


def test_sac_losses():
    given, expected = tensors("sac_critic_loss")
    target = actor_critic.soft_target(
        *(given[k] for k in ("reward", "discount", "next_q_target", "next_log_prob", "alpha"))
    )
    close(target, expected["target"])
    close(targets.twin_loss(given["q"], target), expected["loss"])
    given, expected = tensors("sac_actor_and_alpha_loss")
    twins = torch.stack([given["q_min"] + 1, given["q_min"]])
    close(actor_critic.soft_actor_loss(twins, given["log_prob"], given["alpha_for_actor"]), expected["actor_loss"])
    temperature = actor_critic.Temperature(given["log_alpha_for_alpha_loss"].exp(), given["target_entropy"])
    close(temperature.loss(given["log_prob"]), expected["alpha_loss"])


def test_squashed_and_truncated_densities():
    problem = Problem(kind="continuous", state_width=1, choices=0, action_width=3, scale=(1,), level=(0,), horizon=1)
    actor, state = actor_critic.SquashedActor(problem, []), torch.zeros(50, 1)
    action, log_prob = actor.sample(state, torch.randn(50, 3, generator=torch.Generator().manual_seed(0)))
    mean, log_std = actor(state)
    close(
        log_prob,
        TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(action).sum(1).detach(),
        atol=1e-3,
    )

    gaussian, grid = Gaussian(floats([0.7]), floats([0.5])), torch.linspace(-1, 1, 20_001)[:, None]
    log_density = gaussian.log_prob(grid)
    close(
        [log_density.exp().mean() * 2, -(log_density.exp() * log_density).mean() * 2],
        [1, gaussian.entropy()],
        atol=1e-3,
    )


def test_td3_smoothing_and_bc():
    given, expected = tensors("td3_smoothing_and_bc")
    action = actor_critic.smoothed(
        *(given[k] for k in ("next_target_action", "standard_noise", "noise_std", "noise_clip"))
    )
    close(action, expected["smoothed_action"])
    close(actor_critic.twin_target(given["reward"], given["discount"], given["next_q_target"]), expected["target"])
    loss = actor_critic.cloning_actor_loss(
        *(given[k] for k in ("q1_at_policy", "policy_action", "logged_action", "alpha"))
    )
    close(loss, expected["td3_bc_actor_loss"])


def terms(given, log_prob, **settings):
    trajectory = trajectory_of({key: [value] for key, value in given.items() if isinstance(value, list)})
    zeros = torch.zeros_like(trajectory.reward)
    entropy, value = (floats([given[key]]).requires_grad_() if key in given else zeros for key in ("entropy", "value"))
    found = alone(
        reinforce_terms(
            trajectory,
            log_prob[None],
            entropy,
            value,
            importance_ratios(zeros, "none", 1),
            ReinforceSettings(**settings),
        )
    )
    return found, finished(trajectory)[0], value


def gaussian_log_prob(given):
    return Normal(floats(given["mean"]), floats(given["std"])).log_prob(floats(given["action"]))


def as_episodes(returns, boundary):
    """Frames with these returns: a discount of 0 makes each its own reward."""
    types = ["LAST" if flag else "MID" for flag in boundary]
    return {
        "step_type": types,
        "next_step_type": [*types[1:], "FIRST" if boundary[-1] else "LAST"],
        "reward": returns,
        "discount": [0] * len(returns),
    }


@pytest.mark.parametrize("name", ["policy_gradient_term", "policy_gradient_term_two_episodes"])
def test_policy_gradient_term(name):
    given, expected = case(name)
    close(
        terms(as_episodes(given["advantage"], given["boundary"]), gaussian_log_prob(given), normalize=False)[0][
            "policy"
        ],
        expected["loss"],
    )


def test_reinforce_ignores_an_unfinished_episode():
    given, expected = case("reinforce_ignores_unfinished_episode")
    close(
        sum(terms(given, gaussian_log_prob(given), normalize=False, value_network=False, baseline=False)[0].values()),
        expected["total"],
    )


def test_value_term():
    given, expected = case("value_term")
    frames = as_episodes(given["returns"], [0, 0]) | {"value": given["value"]}
    close(terms(frames, torch.zeros(2), value_coefficient=given["value_coefficient"])[0]["value"], expected["loss"])


def test_reinforce_total_loss():
    given, expected = case("reinforce_total_loss")
    log_prob = floats(given["log_prob"]).requires_grad_()
    found, mask, value = terms(given, log_prob, entropy_coefficient=given["entropy_coefficient"])
    close(mask, expected["mask"])
    close([term.item() for term in (*found.values(), sum(found.values()))], [expected[k] for k in (*found, "total")])
    by_log_prob, by_value = torch.autograd.grad(found["policy"], [log_prob, value], allow_unused=True)
    close(-2 * by_log_prob[mask], expected["valid_advantage"])
    assert by_value is None


def test_a_custom_advantage():
    frames = as_episodes([1, 2], [0, 0]) | {"value": [10, 20]}
    close(terms(frames, floats([1, 1]), normalize=False, advantage="operator:mul")[0]["policy"], -50)


def episode(given, terminated=True):
    """With a step of padding."""
    ratios = importance_ratios(floats([[*given.get("ratio", [1, 1, 1]), 1]]).log(), "product", cap=10)
    value, discount = floats([[*given["value"], given.get("final_state_value", 99), 99]]), given["gamma"]
    steps = Steps(
        floats([[*given["reward"], 0]]),
        floats([[discount, discount, discount * (not terminated), 0]]),
        torch.tensor([[0, 0, 1, 0]]).bool(),
        value[:, 1:],
        ratios.within,
    )
    return steps, ratios.reaching, value[:, :-1]


@pytest.mark.parametrize("name", ["return_transforms", "importance_corrected_weights"])
def test_return_transforms(name):
    given, expected = case(name)
    steps, reaching, value = episode(given)
    for kind, wanted in expected.items():
        found = (
            steps.full_return()
            if kind == "per_decision_return"
            else step_weights(kind, steps, reaching, value, n=given["n"], beta=given.get("beta"), cap=100)
        )
        close(found[0, :3], wanted)


def test_beta_and_products_of_ratios_are_capped():
    steps, reaching, value = episode({"reward": [1e6, 0, 0], "gamma": 1, "value": [0] * 3, "ratio": [5, 5, 5]})
    close(step_weights("beta", steps, reaching, value, n=1, beta=0.1, cap=100)[0, :2], [100, 1])
    close(reaching[0], [5, 10, 10, 10])


def test_normalize_transform():
    given, expected = case("normalize_transform")
    valid = torch.tensor([[1, 1, 1], [1, 1, 0]]).bool()
    last, ones = valid & ~valid.roll(-1, 1) | torch.tensor([[0, 0, 1], [0, 0, 0]]).bool(), torch.ones(2, 3)
    returns = Steps(
        floats([[*e, 0][:3] for e in given["episodes"]]), given["gamma"] * (valid & ~last), last, ones, ones
    ).full_return()
    mean, std = mean_and_std(moments(returns, valid))
    close(((returns - mean) / std)[valid], [w for weights in expected["weights"] for w in weights])


def test_critic_targets_of_a_truncated_episode():
    given, expected = case("critic_targets_truncated")
    steps = episode(given, terminated=False)[0]
    for found, wanted in zip(
        (steps.n_step_return(1), steps.full_return(), steps.n_step_return(given["n"])), expected.values(), strict=True
    ):
        close(found[0, :3], wanted)


def test_random_shift():
    given, expected = case("random_shift")
    images = torch.tensor(given["image"]).expand(3, 2, 3, 3)
    assert shifted(images, torch.tensor(given["offsets"]), given["pad"]).tolist() == [
        [crop, crop] for crop in expected["crops"]
    ]
    noise = torch.randn(9000, 2, generator=torch.Generator().manual_seed(0))
    centres = random_shift(images[:1].expand(9000, 2, 3, 3), noise, pad=1)[:, 0, 1, 1]
    close(centres.bincount()[1:], [1000] * 9, rtol=0.15)


def test_frame_stacks_stay_in_their_episode():
    rows = Rows.join([one_episode(range(n), [0] * n, "terminal") for n in (3, 2)])
    assert frame_stacks(rows, 3).tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [3, 3, 3], [3, 3, 4]]


def test_augmented_q_loss():
    given, expected = tensors("augmented_q_loss")
    views = zip(given["next_q_target"], given["next_log_prob"], strict=True)
    each = [
        actor_critic.soft_target(given["reward"], given["discount"], q[:, None], log_prob, given["alpha"])
        for q, log_prob in views
    ]
    close(torch.stack(each).mean(), expected["target"])
    close(augmented_q_loss(list(given["q"].unsqueeze(-1)), each), expected["loss"])


def test_bottleneck_loss_ignores_rows_without_a_window():
    given, expected = tensors("bottleneck_loss")
    z, mean, near, far = (
        torch.cat([given[k], torch.ones(1, 1)]) for k in ("z", "forward_mean", "backward_mean_0", "backward_mean_1")
    )
    valid = torch.tensor([True, True, False])
    close(bottleneck.residual(z, mean, near)[:2], expected["residual_0"])
    close(bottleneck.residual(z, mean, far)[:2], expected["residual_1"])
    close(bottleneck.contrastive(z, near, valid)[:2], expected["contrastive"])
    close(
        bottleneck.bottleneck_loss(z, mean, (near, far), valid, given["beta"], given["smoothing_weight"]),
        expected["loss"],
    )
