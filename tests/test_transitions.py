import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.transitions import Discounting, returns_to_go, transitions
from pipeline.schema import Rows
from tests.support import case, close, one_episode


def check(given, expected):
    unit = given.get("time_unit") if given["discount_by_time"] else None
    found = transitions(one_episode(**given), Discounting(given["gamma"], unit, given["n"]))
    columns = {**found._asdict(), "reward": found.outcome[:, 0], "metric": found.outcome[:, -1]}
    for name, values in expected.items():
        close(columns[name], values)


@pytest.mark.parametrize(
    "name", ["n_step_terminal_episode", "n_step_running_episode_with_metrics", "n_step_with_elapsed_time"]
)
def test_n_step_reference_values(name):
    check(*case(name))


def test_each_way_of_ending():
    given, expected = case("episode_endings")
    for variant, answer in zip(given["variants"], expected["variants"], strict=True):
        check(given | variant, answer)


def test_discount_modes():
    given, expected = case("discount_modes")
    rows = one_episode(np.arange(5) * given["time_diff"], [0] * 5, "truncated")
    for mode, options in {
        "constant": {},
        "elapsed_time": {"time_unit": 1},
        "multi_step": {"n_step": given["step"]},
    }.items():
        close(transitions(rows, Discounting(given["gamma"], **options)).discount[0], expected[mode])


episodes = st.tuples(
    st.lists(st.integers(-3, 3), min_size=1, max_size=5),
    st.sampled_from(["terminal", "truncated", "running"]),
    st.booleans(),
)


@given(st.lists(episodes, min_size=1, max_size=4), st.integers(1, 6))
def test_transitions_follow_the_definition_and_never_cross_episodes(drawn, n):
    parts, expected = [], []
    for rewards, ending, marker in drawn:
        parts.append(one_episode(range(len(rewards)), rewards, ending, len(rewards) if marker else None))
        length = len(rewards) - (ending != "terminal" and not marker)
        for t in range(length):
            k = min(n, length - t)
            ends = ending == "terminal" and t + k == length
            expected.append(
                (sum(0.5**j * rewards[t + j] for j in range(k)), 0 if ends else 0.5**k, t + k < len(rewards))
            )
    rows = Rows.join(parts)
    found = transitions(rows, Discounting(0.5, n_step=n))
    assert list(zip(found.outcome[:, 0], found.discount, found.has_next_action, strict=True)) == expected
    assert (rows.episode[found.row] == rows.episode[found.next_row]).all()


def test_returns_stop_at_the_end_of_a_truncated_episode():
    returns = returns_to_go(np.array([[1.0], [2], [4]]), np.array([0.5, 0.5, 0]), np.array([False, True, True]))
    close(returns[:, 0], [2, 2, 4])
