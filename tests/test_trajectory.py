from dataclasses import dataclass

import pytest
import torch

from pipeline.core.trajectory import discounted_return, slice_from, slice_to, to_n_step_transition, to_transition
from tests.support import case, close, floats, step_types, trajectory_of


def test_to_transition():
    given, expected = case("to_transition")
    trajectory = trajectory_of(given)
    for found in (to_transition(trajectory), to_transition(slice_to(trajectory, 1, -1), slice_from(trajectory, 1, 1))):
        for part, fields in expected.items():
            for name, values in fields.items():
                close(getattr(getattr(found, part), name), step_types(values) if name == "step_type" else values)
    with pytest.raises(ValueError, match="rank"):
        to_transition(trajectory._replace(discount=torch.ones(3)))


@pytest.mark.parametrize("name", ["to_n_step_transition", "to_n_step_transition_stops_at_truncation"])
def test_to_n_step_transition(name):
    given, expected = case(name)
    now, (action, _), reached = to_n_step_transition(trajectory_of(given), given["gamma"])
    found = (now.observation, action, reached.step_type, reached.observation, reached.reward, reached.discount)
    for value, wanted in zip(
        found, (expected | {"next_step_type": step_types(expected["next_step_type"])}).values(), strict=True
    ):
        close(value, wanted)
    assert now.reward.isnan().all()
    with pytest.raises(ValueError, match="T >= 2"):
        to_n_step_transition(slice_to(trajectory_of(given), 1, 1), 0.5)


def test_sparse_dense_and_nested_values_slice_alike():
    @dataclass
    class Pair:
        sparse: torch.Tensor
        rest: dict

    given, expected = case("slice_sparse_along_time")
    sparse = torch.sparse_coo_tensor(
        torch.tensor(given["indices"]).T, given["values"], given["shape"], check_invariants=True
    )
    nested = Pair(sparse, {"dense": (sparse.to_dense(), None, ())})
    for span, dense in zip(given["slices"], expected["dense"], strict=True):
        found = (slice_to if "end" in span else slice_from)(nested, given["axis"], *span.values())
        assert found.sparse.is_sparse
        assert found.sparse.to_dense().tolist() == found.rest["dense"][0].tolist() == dense
        assert found.rest["dense"][1:] == (None, ())
    assert slice_from(sparse, 1, 9).shape == (2, 0)


def test_discounted_return():
    given, expected = case("discounted_return")
    rewards, discounts = floats([given["rewards"]] * 2).requires_grad_(), floats([given["discounts"]] * 2)
    found = discounted_return(rewards, discounts, given["final_value"])
    close(found, [expected["returns"]] * 2)
    close(discounted_return(rewards.T, discounts.T, floats([8, 8]), time_major=True).T, found)
    close(discounted_return(rewards, discounts, every_step=False), [5, 5])
    assert not found.requires_grad
