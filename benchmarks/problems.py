"""Problems whose true policy values are known, drawn straight into `Rows`."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy.special import softmax
from scipy.stats import poisson

from pipeline.core.feature_fit import fit_feature
from pipeline.core.policies import Gaussian
from pipeline.core.transitions import Discounting
from pipeline.demo import simulator
from pipeline.evaluation.sample import Sample
from pipeline.schema import Ending, Field, Layout, Rows

# Public data sets, which the repository does not carry. docs/development.md says what goes there.
DATA = Path(os.environ.get("POLICYLOOP_DATA", Path(__file__).parents[2] / "shared" / "data"))


def layout_for(rows, kind="discrete", **more):
    def describe(values):
        values = values.reshape(-1, values.shape[-1])[:20_000]
        fields = tuple(Field(("x", i)) for i in range(values.shape[1]))
        return fields, tuple(fit_feature(i, column) for i, column in enumerate(values.T))

    state, state_features = describe(rows.state)
    if kind == "parametric":
        more["action_fields"], more["action_features"] = describe(rows.candidates)
    choices = rows.allowed.shape[1]
    names = tuple(map(str, range(choices))) if kind == "discrete" else ()
    return Layout(kind=kind, state=state, state_features=state_features, choices=choices, actions=names, **more)


def in_episode_order(steps):
    rows = Rows.join(steps)
    return rows[np.argsort(rows.extra["episode"], kind="stable")]


def pick(random, probabilities):
    edges = probabilities.cumsum(1)
    return (edges <= random.random((len(edges), 1)) * edges[:, -1:]).sum(1)


@dataclass(frozen=True, kw_only=True)
class Tabular:
    """A policy is a table [S, A]. Learners and estimators see only `features`."""

    features: np.ndarray  # [S, F]
    start: np.ndarray  # [S]
    logging: np.ndarray  # [S, A]
    reward: np.ndarray  # [S, A] expected
    moves: np.ndarray | None = None  # [S, A, S]; what a row lacks of 1 is the chance of terminating
    allowed: np.ndarray | None = None
    candidates: np.ndarray | None = None  # [S, A, G]
    noise: float | None = None  # Of a Gaussian reward. None: the reward is 0 or 1.
    paid_at_end: bool = False  # The reward comes only on termination.
    gamma: float = 1.0
    cut: tuple[int, int] | None = None  # Recording stops after this many rows, at random.

    @property
    def mask(self):
        return np.ones(self.reward.shape, bool) if self.allowed is None else self.allowed

    def q(self, policy):
        if self.moves is None:
            return self.reward
        flow = np.eye(len(self.start)) - self.gamma * np.einsum("sa,san->sn", policy, self.moves)
        return self.reward + self.gamma * self.moves @ np.linalg.solve(flow, (policy * self.reward).sum(1))

    def value(self, policy):
        return float(self.start @ (policy * self.q(policy)).sum(1))

    def greedy(self, values):
        return np.eye(values.shape[1])[np.where(self.mask, values, -np.inf).argmax(1)]

    def best(self):
        policy = self.logging
        for _ in range(12):
            policy = self.greedy(self.q(policy))
        return policy

    def policies(self):
        """Fixed stand-ins for learned policies, at several distances from the logs."""
        better = self.greedy(np.where(self.logging > 0.02, self.q(self.logging), -1e9))
        uniform = self.mask / self.mask.sum(1, keepdims=True)
        return {
            "near": 0.7 * self.logging + 0.3 * better,
            "half": (self.logging + better) / 2,
            "greedy": better,
            "uniform": uniform,
        }

    def states(self, index):
        """Rows in the given states, where nothing has happened."""
        n = len(index)
        described = np.zeros((n, self.reward.shape[1], 0)) if self.candidates is None else self.candidates[index]
        return Rows(
            state=self.features[index].astype(np.float32),
            action=np.zeros(n, int),
            acted=np.ones(n, bool),
            allowed=self.mask[index],
            candidates=described.astype(np.float32),
            propensity=np.ones(n),
            outcome=np.zeros((n, 1)),
            time=np.zeros(n),
            ending=np.full(n, Ending.TERMINAL, np.int8),
        )

    def draw(self, episodes, seed):
        random = np.random.default_rng(seed)
        episode, state = np.arange(episodes), random.choice(len(self.start), episodes, p=self.start)
        limit = random.integers(*self.cut, episodes, endpoint=True) if self.cut else np.full(episodes, np.inf)
        steps = []
        while len(episode):
            action = pick(random, self.logging[state])
            onward = np.zeros((len(state), 1)) if self.moves is None else self.moves[state, action]
            stopping = np.maximum(1 - onward.sum(1), 0)
            after = pick(random, np.column_stack([onward, stopping]))
            done, mean = after == onward.shape[1], self.reward[state, action]
            if self.paid_at_end:
                mean = done * mean / np.maximum(stopping, 1e-12)
            reward = random.random(len(mean)) < mean if self.noise is None else random.normal(mean, self.noise)
            ending = np.where(done, Ending.TERMINAL, np.where(len(steps) + 1 >= limit[episode], Ending.TRUNCATED, 0))
            steps.append(
                replace(
                    self.states(state),
                    action=action,
                    propensity=self.logging[state, action],
                    outcome=reward.astype(float)[:, None],
                    time=np.full(len(state), float(len(steps))),
                    ending=ending.astype(np.int8),
                    extra={"episode": episode, "state": state},
                )
            )
            episode, state = episode[ending == 0], after[ending == 0]
        return in_episode_order(steps)

    def layout(self, rows):
        return layout_for(rows, "discrete" if self.candidates is None else "parametric")

    def outputs(self, policy, rows):
        return policy[rows.extra["state"]].astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Steering:
    """Continuous: push a drifting point towards 0. A policy is (gain, spread), for a Gaussian at -gain * x."""

    gamma: float = 0.95
    logging: tuple[float, float] = (0.2, 0.5)

    def policies(self):
        return {"near": (0.35, 0.45), "half": (0.5, 0.35), "greedy": (0.8, 0.2), "uniform": (0.0, 1e3)}

    def gaussians(self, policy, state):
        mean = np.clip(-policy[0] * state[:, :1], -1, 1)
        return np.stack(np.broadcast_arrays(mean, policy[1], -1, 1), 1).astype(np.float32)

    def draw(self, episodes, seed, policy=None):
        """`policy` may also be a function from states to Gaussians."""
        policy = policy or self.logging
        random = np.random.default_rng(seed)
        episode, x, steps = np.arange(episodes), random.normal(0, 1, episodes), []
        while n := len(episode):
            state = np.column_stack([x, random.normal(size=n)]).astype(np.float32)
            gaussian = Gaussian.of(torch.tensor(policy(state) if callable(policy) else self.gaussians(policy, state)))
            action = gaussian.sample(torch.tensor(random.normal(size=(n, 1)), dtype=torch.float32))
            push, done = action.numpy()[:, 0], random.random(n) < 0.2
            steps.append(
                Rows(
                    state=state,
                    action=action.double().numpy(),
                    acted=np.ones(n, bool),
                    allowed=np.zeros((n, 0), bool),
                    candidates=np.zeros((n, 0, 0), np.float32),
                    propensity=gaussian.log_prob(action).exp().double().numpy(),
                    outcome=(-np.abs(x) - 0.1 * push**2 + random.normal(0, 0.3, n))[:, None],
                    time=np.full(n, float(len(steps))),
                    ending=(done * Ending.TERMINAL).astype(np.int8),
                    extra={"episode": episode},
                )
            )
            episode, x = episode[~done], (0.9 * x + 0.6 * push + random.normal(0, 0.3, n))[~done]
        return in_episode_order(steps)

    def value(self, policy, episodes=400_000):
        """By simulation, with a standard error of about 0.004."""
        rows = self.draw(episodes, 987, policy)
        return float(self.gamma**rows.time @ rows.outcome[:, 0] / episodes)

    def layout(self, rows):
        return layout_for(rows, "continuous", action_fields=(Field(("push",)),), low=(-1.0,), high=(1.0,))

    def outputs(self, policy, rows):
        return self.gaussians(policy, rows.state)


def sample_of(problem, episodes, seed, policies):
    rows = problem.draw(episodes, seed)
    outputs = {name: problem.outputs(policy, rows) for name, policy in policies.items()}
    return Sample(rows, problem.layout(rows), Discounting(problem.gamma), outputs, seed)


def bandit(states=400, actions=8, sharpness=1.0, rarity=2.5):
    """Clicks, at a rate of about one in ten; or, with a `rarity` of 5.5, of one in a hundred and fifty."""
    random = np.random.default_rng(1)
    features = random.normal(size=(states, 5))
    appeal, habit = (features @ random.normal(size=(5, actions)) / 2 for _ in range(2))
    logging = softmax(sharpness * habit, 1)
    return Tabular(
        features=features, start=np.full(states, 1 / states), logging=logging, reward=1 / (1 + np.exp(rarity - appeal))
    )


def parametric():
    """Each context offers two to six candidates, whose worth depends on how they match it."""
    random = np.random.default_rng(2)
    features, candidates = random.normal(size=(600, 3)), random.normal(size=(600, 6, 3))
    allowed = np.arange(6) < random.integers(2, 7, (600, 1))
    logging = softmax(np.where(allowed, candidates[..., 0], -np.inf), 1)
    reward = np.tanh(np.einsum("sf,saf->sa", features, candidates))
    return Tabular(
        features=features,
        candidates=candidates,
        allowed=allowed,
        start=np.full(600, 1 / 600),
        logging=logging,
        reward=reward,
        noise=1.0,
    )


def masked():
    """The demo's notification problem."""
    states = simulator.STATES
    features = np.column_stack([states.segment.factorize()[0], states.fatigue, states.night]).astype(float)
    moves = simulator.MOVES * simulator.STAY[:, :, None]
    return Tabular(
        features=features,
        start=simulator.START,
        logging=simulator.LOGGING_POLICY,
        reward=simulator.CLICK,
        moves=moves,
        allowed=simulator.ALLOWED,
        gamma=0.99,
    )


def hidden_fatigue():
    """The same, with fatigue left out of the logs, so that the state is not Markov."""
    return replace(masked(), features=masked().features[:, [0, 2]])


def cut_off():
    """A process that never ends, of which the logs see 3 to 15 steps. Half of its value lies beyond them."""
    random = np.random.default_rng(3)
    features = random.normal(size=(40, 4))
    aim = 0.8 * features[:, None] + 0.7 * random.normal(size=(4, 4))
    moves = softmax(-((aim[:, :, None] - features) ** 2).sum(-1), -1)
    reward = np.tanh(features[:, :1] + features[:, 1:2] * features[:, 2:3]) + 0.3 * random.normal(size=4)
    logging = softmax(features @ random.normal(size=(4, 4)) / 3, 1)
    return Tabular(
        features=features,
        start=np.full(40, 1 / 40),
        logging=logging,
        reward=reward,
        moves=moves,
        noise=0.5,
        gamma=0.92,
        cut=(3, 15),
    )


def corridor(length=30):
    """A long horizon: the prize lies at the far end of a slippery corridor, and resting pays a little at once."""
    place, random = np.arange(length), np.random.default_rng(4)
    forward = place // 5 % 2  # Which of two doors leads on. The third action rests.
    moves, reward = np.zeros((length, 3, length)), np.zeros((length, 3))
    for action, step in ((forward, 1), (1 - forward, -1), (2, 0)):
        np.add.at(moves, (place, action, np.clip(place + step, 0, length - 1)), 0.8 * 0.99)
        np.add.at(moves, (place, action, place), 0.2 * 0.99)
    moves[-1], reward[-1], reward[:-1, 2] = 0, 1.0, 0.004
    return Tabular(
        features=np.column_stack([place, np.sin(place), random.normal(size=length)]),
        start=(place < 5) / 5,
        logging=0.25 + 0.25 * np.eye(3)[forward],
        reward=reward,
        moves=moves,
        noise=0.02,
        gamma=0.99,
    )


def inventory(room=16, orders=8):
    """Order stock for a demand that has seasons. The logs keep too little, and explore one time in ten."""
    stock, season = (grid.ravel() for grid in np.meshgrid(np.arange(room + 1), np.arange(4), indexing="ij"))
    order, demand = np.arange(orders), np.arange(25)
    held = np.minimum(stock[:, None] + order, room)
    chance = poisson.pmf(demand, np.array([2, 4, 7, 3])[season, None])[:, None]  # [S, 1, demand]
    left = np.maximum(held[..., None] - demand, 0)
    reward = (chance * (5 * (held[..., None] - left) - 0.2 * left)).sum(-1) - 2 * order - 3 * (order > 0)
    seasons = 0.6 * (season[:, None] == season) + 0.4 * ((season[:, None] + 1) % 4 == season)
    moves = np.einsum("sd,sadn->san", chance[:, 0], left[..., None] == stock) * seasons[:, None]
    allowed = stock[:, None] + order <= room
    return Tabular(
        features=np.column_stack([stock, season]).astype(float),
        start=(stock < 4) / 16,
        logging=0.9 * (order == np.clip(3 - stock, 0, None)[:, None]) + 0.1 * allowed / allowed.sum(1, keepdims=True),
        reward=reward,
        moves=moves,
        allowed=allowed,
        noise=6.0,
        gamma=0.95,
        cut=(20, 60),
    )


def upkeep(levels=25):
    """A long horizon: a machine earns less as it wears, over tens of steps. The logs push it until it is spent."""
    wear, random = np.arange(levels), np.random.default_rng(5)
    moves = np.zeros((levels, 3, levels))
    for action, chance in enumerate((0.1, 0.6)):  # Run gently, or hard. The third action is to repair.
        np.add.at(moves, (wear, action, np.minimum(wear + 1, levels - 1)), chance)
        np.add.at(moves, (wear, action, wear), 1 - chance)
    moves[:, 2, 0], output = 1, 1 - (wear / levels) ** 2
    return Tabular(
        features=np.column_stack([np.log1p(wear), random.normal(size=levels)]),
        start=np.full(levels, 1 / levels),
        logging=np.where(wear[:, None] < 22, [0.2, 0.78, 0.02], [0.2, 0.5, 0.3]),
        reward=np.column_stack([output, 1.2 * output, np.full(levels, -12.0)]),
        moves=moves,
        noise=0.5,
        gamma=0.99,
        cut=(100, 200),
    )


def sepsis():
    """ICU-Sepsis (arXiv:2406.05646), logged by its clinicians with 10% exploration."""
    with np.load(DATA / "icu_sepsis" / "dynamics.npz") as tables:
        moves, start, expert, features = (
            tables[k][:713] for k in ("tx_mat", "d_0", "expert_policy", "state_cluster_centers")
        )
    return Tabular(
        features=features,
        start=start / start.sum(),
        logging=0.9 * expert + 0.1 / 25,
        reward=moves[:, :, 714],
        moves=moves[:, :, :713],
        paid_at_end=True,
    )
