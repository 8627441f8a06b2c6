import pytest
import torch

from pipeline.algorithms.dqn import DQN, DQNSettings
from pipeline.core import linear
from pipeline.core.networks import ActionValues
from pipeline.core.policies import best_allowed
from pipeline.core.targets import greedy_value
from pipeline.schema import Observation, Problem
from tests.support import batch_of, case, close, floats


def problem(**changes):
    return Problem(
        **{
            "kind": "discrete",
            "state_width": 4,
            "choices": 2,
            "action_width": 0,
            "scale": (1.0,),
            "level": (0.0,),
            "horizon": 10,
        }
        | changes
    )


def tabulate(network, table):
    """Make a network without hidden layers give these rows for the one-hot states."""
    network.net[0].weight.data[1:] = floats(table).T


def dqn(online, target, /, **settings):
    algorithm = DQN(DQNSettings(hidden=(), **settings), problem())
    tabulate(algorithm.q, online)
    tabulate(algorithm.q_target, target)
    return algorithm


def test_masked_next_value():
    given, expected = case("masked_next_value")
    target = floats([given["next_q_target"]])
    for variant, action, value in zip(given["variants"], expected["action"], expected["value"], strict=True):
        chooser = floats([given["next_q_online"]]) if variant["double_q"] else target
        allowed = torch.tensor([variant["next_allowed"]]).bool()
        assert (best_allowed(chooser, allowed), greedy_value(chooser, target, allowed)) == (action, value)


def test_huber_loss_with_mask():
    given, expected = case("dqn_huber_loss_with_mask")
    algorithm = dqn(
        [[q, 99] for q in given["q_logged"]] + [[0, 0]] * 2,
        [[0, 0]] * 2 + given["next_q_target"],
        target="max",
        loss="huber",
    )
    batch = batch_of(
        2, next_allowed=given["next_allowed"], reward=floats(given["reward"]), discount=floats(given["discount"])
    )
    close(batch.reward + batch.discount * algorithm.next_value(batch), expected["target"])
    close(algorithm.q_loss(batch), expected["loss"])


@pytest.mark.parametrize(("target", "value"), [("double", 10), ("max", 20), ("sarsa", 10)])
def test_each_target_and_a_terminal_row_that_allows_nothing(target, value):
    algorithm = dqn([[0, 0], [0, 0], [2, 1], [0, 0]], [[0, 0], [0, 0], [10, 20], [7, 7]], target=target)
    batch = batch_of(
        2,
        next_allowed=[[1, 1], [0, 0]],
        reward=floats([1, 2]),
        discount=floats([0.5, 0]),
        next_action=torch.tensor([0, 0]),
        has_next_action=torch.tensor([True, False]),
    )
    close(algorithm.q_loss(batch), ((1 + value / 2) ** 2 + 2**2) / 2)


def test_sarsa_skips_rows_that_bootstrap_without_a_next_action():
    algorithm = dqn([[0, 0]] * 4, [[5, 5]] * 4, target="sarsa")
    batch = batch_of(
        2,
        reward=floats([3, 3]),
        discount=floats([1, 1]),
        next_action=torch.tensor([0, 0]),
        has_next_action=torch.tensor([False, False]),
    )
    assert algorithm.q_loss(batch) == 0


def test_a_parametric_network_scores_each_candidate_with_its_own_state():
    network = ActionValues(problem(kind="parametric", choices=3, action_width=2), [8], start=[0.0, 1.0])
    torch.nn.init.normal_(network.net[-1].weight)
    seen = Observation(torch.randn(5, 4), torch.ones(5, 3, dtype=torch.bool), torch.randn(5, 3, 2), None)
    for j in range(3):
        alone = network.net(torch.cat([seen.state, seen.candidates[:, j]], 1)).detach()
        close(network(seen)[:, :, j], alone)
        close(network.at(seen, torch.full((5,), j)), alone)


@pytest.mark.parametrize("shape", [(256, 128), (32, 8, 128)])
def test_the_fast_linear_layer_agrees_with_torch(shape):
    fast, plain = linear.Linear(128, 128), torch.nn.Linear(128, 128)
    plain.load_state_dict(fast.state_dict())
    x = torch.randn(shape, requires_grad=True)
    found, wanted = (torch.autograd.grad(layer(x).sin().sum(), [x, *layer.parameters()]) for layer in (fast, plain))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
