"""A quick, seeded slice of benchmarks/calibration.py and benchmarks/gate.py, and the edge cases."""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import calibration, gate, problems
from pipeline.evaluation import fitted_q, propensities
from pipeline.evaluation.assess import assess
from pipeline.evaluation.judge import judge
from pipeline.evaluation.propensities import choose_propensities, fit_logging_policy
from pipeline.evaluation.sample import into_windows
from pipeline.evaluation.verdict import Rules, decide
from pipeline.schema import Ending, Rows
from tests.support import close, needs_data, one_episode, page_of


def judged(sample, **rules):
    names = list(sample.policies)
    result = judge(lambda: sample, names, ["reward"], Rules(candidates=names, **rules))
    json.dumps(result, allow_nan=False)
    return result


def with_propensity(sample, values):
    return replace(sample, rows=replace(sample.rows, propensity=np.broadcast_to(values, len(sample.rows))))


def test_intervals_hold_the_truth_and_are_not_idle():
    cases = ("bandit", "parametric", "masked", "cut_off", "continuous", "not_markov")
    # A draw's four intervals tend to miss together, so each has its own seed, from those of the benchmark.
    records = [record for seed, case in enumerate(cases * 2, 100) for record in calibration.draw(case, seed)]
    assert np.mean([record["covered"] for record in records]) >= 0.85
    assert np.mean([record["gain_covered"] for record in records]) >= 0.85
    for record in records:
        if record["policy"] == "near":
            truth = calibration.setup(record["problem"])[2]
            assert record["half_width"] < abs(truth["greedy"] - truth["logged"]) / 3
            assert not record["fitted"]
            assert record["by_mdr"] == (record["problem"] in ("masked", "cut_off")) or record["problem"] == "continuous"


@needs_data
def test_intervals_on_sepsis():
    records = calibration.draw("sepsis", seed=1)
    assert all(record["covered"] and record["half_width"] < 0.08 for record in records)


@pytest.mark.parametrize("case", ["equal_arms", "rare_noisy_action", "no_exploration"])
def test_the_gate_stays_shut_when_nothing_is_better(case):
    assert not any(gate.night(case, seed)["winner"] for seed in range(6))


@pytest.mark.parametrize("case", ["bandit", "masked"])
def test_the_gate_opens_for_a_clear_gain(case):
    problem = getattr(problems, case)()
    policies = {"same": problem.logging, "half": problem.policies()["half"]}
    result = judged(problems.sample_of(problem, 3000, 0, policies))
    assert (result["winner"], result["chosen"], result["outcome"]) == ("half", "half", "promoted")
    assert result["policies"]["same"]["verdict"] == "cannot_tell"


def test_all_attempts_and_candidates_share_one_error_rate():
    spent = sum(3 * Rules(candidates="abc", attempt=k).tail("a") for k in range(1, 100_000))
    assert 0.049 < spent < 0.05


def paired_pages(gain, n=2000, rate=0.1):
    """Two equally likely actions. The policy takes the first, which earns `gain` more and has no events."""
    first = np.arange(n) % 2 == 0
    noise = np.tile([1, 1, -1, -1], n // 4)
    reward = np.column_stack([gain * first + noise, ~first * (np.arange(n) < rate * n)])
    models = dict.fromkeys(("q", "v", "tail_value", "model_reward", "policy_reward"), np.zeros((n, 2)))
    logged = page_of([{"reward": [0], "ratio": [1]}] * n, reward=reward, **models)
    return {"new": replace(logged, probability=2 * first * logged.propensity), "logged": logged}


def outcome(pages, **settings):
    rules = Rules(candidates=["new"], **settings)
    reports = assess(pages, ["reward", "events"], rules)
    return decide(reports, rules), reports["new"]


def test_a_later_attempt_needs_more_evidence_and_says_how_much():
    assert outcome(paired_pages(0.15))[0]["winner"] == "new"
    decision, report = outcome(paired_pages(0.15), attempt=200)
    assert (decision["outcome"], decision["chosen"]) == ("no_gain", "new")
    assert "attempts (200)" in report["reason"]
    assert "more held-out episodes" in report["reason"]


def test_a_worse_candidate_is_not_chosen():
    decision, report = outcome(paired_pages(-0.5))
    assert (report["verdict"], decision["chosen"]) == ("worse", None)


@pytest.mark.parametrize(
    ("limits", "status"),
    [
        ({"max": 0.02}, "passed"),
        ({"max": 0.001}, "unproven"),  # No event in 1,000 episodes does not show a rate below 1 in 1,000.
        ({"min": 0.01}, "broken"),
        ({"max_increase": 0}, "passed"),
        ({"max_decrease": 0.1}, "passed"),
        ({"max_decrease": 0.055}, "unproven"),
        ({"max_decrease": 0.01}, "broken"),
    ],
)
def test_guardrails_go_by_the_bound(limits, status):
    decision, report = outcome(paired_pages(0.5), guardrails={"events": limits})
    assert report["guardrails"]["events"]["checks"][0]["status"] == status
    assert decision["outcome"] == ("promoted" if status == "passed" else "guardrail_failed")
    assert decision["chosen"] == (None if status == "broken" else "new")


@pytest.mark.parametrize(
    ("episodes", "cause"), [(1, "Fewer than two episodes"), (2, "Only 2 episodes"), (12, "Only 12 episodes")]
)
def test_a_tiny_held_out_set_cannot_tell(episodes, cause):
    problem = problems.masked()
    report = judged(problems.sample_of(problem, episodes, 0, {"new": problem.policies()["half"]}))["policies"]["new"]
    assert report["verdict"] == "cannot_tell"
    assert cause in report["reason"]
    assert report["estimate"] is None or report["estimate"]["low"] < report["estimate"]["high"]


def test_an_empty_held_out_set_cannot_tell():
    result = judge(lambda: None, ["new"], ["reward"], Rules(candidates=["new"]))
    assert (result["policies"]["new"]["verdict"], result["policies"]["new"]["estimate"]) == ("cannot_tell", None)
    assert result["outcome"] == "no_gain"


def test_actions_that_the_logs_never_take():
    problem = replace(problems.bandit(actions=3), logging=np.tile([0.5, 0.5, 0], (400, 1)))
    policies = {"alien": np.tile([0, 0, 1.0], (400, 1)), "partly": np.tile([0.25, 0.25, 0.5], (400, 1))}
    alien, partly, _ = judged(problems.sample_of(problem, 1000, 0, policies))["policies"].values()
    assert (alien["verdict"], alien["estimate"], alien["gain"], alien["estimates"]["ips"]) == (
        "cannot_tell",
        None,
        None,
        None,
    )
    assert "shares no action" in alien["reason"]
    assert partly["verdict"] == "cannot_tell"
    assert "About 50% of its decisions" in partly["reason"]
    assert partly["estimate"]["high"] > 0.5


@pytest.mark.parametrize(
    ("spoil", "note"),
    [
        (lambda p: p, None),
        (lambda p: p.round(3).clip(0.001), None),
        (lambda p: np.nan, "no propensities"),
        (lambda p: 1.0, "Every propensity is 1"),
        (lambda p: 0.5, "claim about"),
        (lambda p: 1 / 8, "times as often"),
        (lambda p: p[::-1], "times as often"),
    ],
)
def test_propensities_that_cannot_be_right_are_replaced(spoil, note):
    sample = problems.sample_of(problems.bandit(), 4000, 0, {})
    spoiled = with_propensity(sample, spoil(sample.rows.propensity))
    chosen = choose_propensities([fit_logging_policy(spoiled, fold) for fold in (0, 1)])
    assert chosen.source == ("fitted" if note else "logged")
    assert note is None or note in chosen.note
    assert np.corrcoef(chosen.values, sample.rows.propensity)[0, 1] > 0.85


def test_a_logging_policy_that_must_stand_in_is_fitted_in_full(monkeypatch):
    """So false propensities give the estimates that none do."""
    monkeypatch.setattr(propensities, "_ROUGH_STEPS", 50)
    sample = problems.sample_of(problems.bandit(), 2000, 0, {"uniform": problems.bandit().policies()["uniform"]})
    false, absent = (judged(with_propensity(sample, value)) for value in (0.9, np.nan))
    assert "contradict" in false["heldout"]["propensity_note"]
    assert false["policies"]["uniform"]["estimates"] == absent["policies"]["uniform"]["estimates"]


def test_actions_beyond_clipped_bounds_do_not_discredit_true_densities():
    sample = problems.sample_of(problems.Steering(logging=(0, 1e3)), 1000, 0, {})
    narrow = replace(sample, layout=replace(sample.layout, low=(-0.6,), high=(0.6,)))
    assert choose_propensities([fit_logging_policy(narrow, fold) for fold in (0, 1)]).source == "logged"


def test_promotion_on_fitted_propensities_needs_the_setting():
    problem = problems.parametric()
    sample = with_propensity(problems.sample_of(problem, 2000, 0, {"new": problem.policies()["half"]}), np.nan)
    refused, allowed = judged(sample), judged(sample, allow_fitted=True)
    assert refused["winner"] is None
    assert "allow_fitted_propensities" in refused["reason"]
    assert allowed["winner"] == "new"
    assert "rests on fitted propensities" in allowed["reason"]


def test_a_policy_known_only_by_its_probability_of_the_logged_action():
    problem = problems.masked()
    policy = problem.policies()["half"]
    sample = problems.sample_of(problem, 2000, 0, {})
    sample.policies["column"] = policy[sample.rows.extra["state"], sample.rows.action]
    estimate = judged(sample)["policies"]["column"]["estimate"]
    assert problem.value(problem.logging) < estimate["low"] < problem.value(policy) < estimate["high"]


def test_fitted_q_says_when_it_has_not_converged(monkeypatch):
    problem = replace(problems.cut_off(), gamma=0.999)
    monkeypatch.setattr(fitted_q, "steps_for", lambda *args, **kwargs: 30)
    report = judged(problems.sample_of(problem, 100, 0, {"new": problem.policies()["greedy"]}))["policies"]["new"]
    assert not report["converged"]
    assert "not converged" in report["reason"]


def test_windows_of_steps_keep_whole_and_terminated_ones():
    rows = Rows.join(
        [
            one_episode(range(n), list(range(1, n + 1)), ending)
            for n, ending in ((7, "running"), (2, "truncated"), (4, "terminal"))
        ]
    )
    windows, _ = into_windows(rows, problems.layout_for(rows), 3)
    assert list(np.bincount(windows.episode, windows.outcome[:, 0])) == [6, 15, 6, 4]
    assert list(windows.extra["user"][windows.ending == Ending.TERMINAL]) == [0, 0, 2, 2]
    close(windows.state[:3, -1], [1, 2 / 3, 1 / 3])


def test_windows_of_time_start_at_a_decision_and_must_be_watched_to_their_end():
    rows = one_episode([0, 4, 13, 20, 24, 40], [1, 2, 4, 8, 16, 32], "running")
    windows, _ = into_windows(rows, problems.layout_for(rows), 10, observed_until=np.full(6, 45))
    assert list(np.bincount(windows.episode, windows.outcome[:, 0])) == [3, 12, 16]
