"""Does the gate stay shut when no candidate is better, and open when one clearly is?

python -m benchmarks.gate null|nights|power [--runs N]
"""

import argparse
import functools
from dataclasses import replace
from multiprocessing import get_context

import numpy as np

from benchmarks import problems
from pipeline.evaluation.judge import judge
from pipeline.evaluation.verdict import Rules

NIGHTS = 30


def arms(logging, reward, noise):
    """A bandit with 50 contexts, in which the arms' worth does not depend on the context."""
    features = np.random.default_rng(0).normal(size=(50, 3))
    logging, reward = (np.broadcast_to(x, (50, len(reward))).astype(float) for x in (logging, reward))
    return problems.Tabular(features=features, start=np.full(50, 0.02), logging=logging, reward=reward, noise=noise)


def without_effect(problem):
    """Every action does what the logging policy does on average, so all policies are exactly as good."""
    reward = (problem.logging * problem.reward).sum(1, keepdims=True) + 0 * problem.reward
    return replace(
        problem,
        reward=reward,
        moves=np.einsum("sa,san->sn", problem.logging, problem.moves)[:, None] + 0 * problem.moves,
    )


@functools.cache
def null_case(name):
    """A problem, and candidates of which none is better than the logging policy."""
    if name == "equal_mdp":
        problem = problems.masked()
        return without_effect(problem), {k: v for k, v in problem.policies().items() if k != "uniform"}
    problem = {
        "equal_arms": arms([0.4, 0.3, 0.2, 0.1], [0.1] * 4, None),
        "rare_noisy_action": arms([0.94, 0.04, 0.018, 0.002], [1.0] * 4, 5.0),
        "no_exploration": arms(np.eye(4)[np.arange(50) % 2], [1.0, 1.0, 0.0, 0.5], 1.0),
    }[name]
    return problem, {f"arm {arm}": 0.5 * problem.logging + 0.5 * np.eye(4)[arm] for arm in (1, 2, 3)}


def run(problem, policies, episodes, seed, attempt=1):
    sample = problems.sample_of(problem, episodes, seed, policies)
    # Without the setting, logs with no exploration could never promote, and the test would be empty.
    rules = Rules(candidates=list(policies), attempt=attempt, allow_fitted=True)
    return judge(lambda: sample, list(policies), ["reward"], rules)


def night(case, seed, attempt=1, episodes=1000):
    return run(*null_case(case), episodes, seed, attempt)


def promotes(case, seed):
    return bool(night(case, seed)["winner"])


def ever_promotes(case, seed):
    return any(night(case, 10_000 + seed * NIGHTS + k, attempt=k + 1, episodes=500)["winner"] for k in range(NIGHTS))


@functools.cache
def power_case(name):
    problem, episodes = {"bandit": (problems.bandit, 4000), "masked": (problems.masked, 1500)}[name]
    return problem(), episodes


def diluted(name, gain):
    """The problem's half-greedy policy, mixed with a worse one until this much gain is left."""
    problem, _ = power_case(name)
    good, bad = (problem.policies()["half"], (problem.logging + problem.greedy(-problem.q(problem.logging))) / 2)
    base, mixes = problem.value(problem.logging), np.linspace(0, 1, 1001)
    # Mixing state by state keeps the policy as far from the logs as it was.
    order = np.random.default_rng(0).random(len(good))[:, None]
    options = [good + np.clip(3 * mix - 2 * order, 0, 1) * (bad - good) for mix in mixes]
    return min(options, key=lambda policy: abs(problem.value(policy) - base - gain))


def power_run(name, policy, seed):
    """Whether it is promoted, with two rivals in the running, and each estimator's gain."""
    problem, episodes = power_case(name)
    result = run(
        problem, {"new": policy, "same": problem.logging, "uniform": problem.policies()["uniform"]}, episodes, seed
    )
    new, logged = result["policies"]["new"], result["policies"]["logged"]
    gains = {k: e["value"] - logged["estimates"][k]["value"] for k, e in new["estimates"].items() if e}
    return new["verdict"] == "better", gains


def power(pool, name, runs):
    """The gains are set near five errors of the best estimator. What they come to in these runs is printed."""
    problem, _ = power_case(name)
    policy = diluted(name, {"bandit": 0.05, "masked": 0.125}[name])
    opened, gains = zip(*pool.starmap(power_run, [(name, policy, seed) for seed in range(runs)]), strict=True)
    truth = problem.value(policy) - problem.value(problem.logging)
    error, best = min((np.sqrt(np.mean([(each[k] - truth) ** 2 for each in gains])), k) for k in gains[0])
    print(
        f"{name}: {sum(opened)} of {runs} promote, at a gain of {truth:.4f}: {truth / error:.1f} errors of {best}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["null", "nights", "power"])
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--processes", type=int)
    args = parser.parse_args()
    bandits = ["equal_arms", "rare_noisy_action", "no_exploration"]
    with get_context("spawn").Pool(args.processes) as pool:
        for case in {"null": [*bandits, "equal_mdp"], "nights": bandits, "power": ["bandit", "masked"]}[args.what]:
            if args.what == "power":
                power(pool, case, args.runs)
                continue
            trial = promotes if args.what == "null" else ever_promotes
            print(
                f"{case}: {sum(pool.starmap(trial, [(case, seed) for seed in range(args.runs)]))} "
                f"of {args.runs} promote",
                flush=True,
            )


if __name__ == "__main__":
    main()
