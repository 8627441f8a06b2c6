"""RLlib's home: a served policy as an `RLModule`, and rollouts on RLlib's env runners, written as logs."""

import logging
import re
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from ray.rllib.algorithms import AlgorithmConfig
from ray.rllib.core import Columns
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.tune.registry import register_env

from pipeline.errors import InputError, require
from pipeline.export.model import Model
from pipeline.locations import locate
from pipeline.schema import Array, Layout
from pipeline.serving.decider import Decider
from pipeline.serving.pictures import png
from pipeline.storage import Location, atomically

# RLlib warns of its own use of a deprecated argument each time it builds a module.
logging.getLogger("ray._common.deprecation").setLevel(logging.ERROR)


class PolicyModule(TorchRLModule):
    """`model_config` holds `model` (a folder, or None for a uniform policy) and perhaps a `seed`.

    An observation's numbers are the model's state fields, in order. A model of pictures takes a stack of
    them, [frames, H, W, C]. Inference and exploration both draw from the policy as it is served.
    """

    model_config: dict[str, Any]
    observation_space: Any
    action_space: Any

    def setup(self) -> None:
        folder, seed = self.model_config.get("model"), self.model_config.get("seed")
        self.random, space = np.random.default_rng(seed), self.action_space
        require(
            isinstance(space, gym.spaces.Discrete) or (isinstance(space, gym.spaces.Box) and space.is_bounded()),
            f"the simulator's actions must be Discrete or a bounded Box, not {space}.",
        )
        model = Model(locate(folder)) if folder else None
        self.decider = model and Decider(model.folder, seed, threads=1)
        if model:
            self.layout = model.layout
            _check_fit(self.layout, self.observation_space, space)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        observation = np.asarray(batch[Columns.OBS])
        action, propensity = (
            self._served(self.decider, observation) if self.decider else self._uniform(len(observation))
        )
        shaped = action.reshape(-1, *self.action_space.shape).astype(self.action_space.dtype)
        return {Columns.ACTIONS: torch.from_numpy(shaped), Columns.ACTION_LOGP: torch.from_numpy(np.log(propensity))}

    def _served(self, decider: Decider, observation: Array) -> tuple[Array, Array]:
        layout, count = self.layout, len(observation)
        inputs = {"allowed": np.ones((count, layout.choices), bool)}
        if layout.pictures:
            frames = observation.reshape(*observation.shape[:4], -1).transpose(0, 1, 4, 2, 3)
            inputs["pixels"] = frames.reshape(count, *layout.pixels).astype(np.uint8)
        else:
            inputs["state"] = observation.reshape(count, -1).astype(np.float32)
        action, propensity = decider.draw(decider.run(**inputs)[0])
        return np.array(layout.actions, int)[action] if layout.actions else action, propensity

    def _uniform(self, count: int) -> tuple[Array, Array]:
        space = self.action_space
        if isinstance(space, gym.spaces.Discrete):
            return space.start + self.random.integers(space.n, size=count), np.full(count, 1 / space.n)
        density = 1 / np.prod(space.high.astype(float) - space.low)
        return self.random.uniform(space.low, space.high, (count, *space.shape)), np.full(count, density)


class _RunnerConfig(AlgorithmConfig):
    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(PolicyModule)


def load_rl_module(model: str | Path, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> PolicyModule:
    spaces = {"observation_space": observation_space, "action_space": action_space}
    return PolicyModule(**spaces, model_config={"model": str(model)})


def _check_fit(layout: Layout, observations: gym.Space[Any], actions: gym.Space[Any]) -> None:
    size = int(np.prod(observations.shape or ()))
    wanted = int(np.prod(layout.pixels)) if layout.pictures else len(layout.state)
    plain = not (layout.pictures and layout.state) and all(field.levels is None for field in layout.state)
    require(plain, "a model can act in a simulator only if its state is all numbers, or all pictures.")
    require(size == wanted, f"the model takes {wanted:,} numbers, but the simulator observes {size:,}.")
    if isinstance(actions, gym.spaces.Discrete):
        fits = layout.kind == "discrete" and all(a.lstrip("-").isdigit() and int(a) in actions for a in layout.actions)
    else:
        fits = layout.kind == "continuous" and len(layout.low) == np.prod(actions.shape or ())
    require(fits, f"the model's {layout.kind} actions do not fit the simulator's {actions}.")


def _make(name: str, frames: int, _: object = None) -> gym.Env[Any, Any]:
    try:
        env = gym.make(name)
    except (gym.error.Error, ImportError) as error:
        raise InputError(f"cannot make the simulator {name!r}: {error}") from None
    require(
        isinstance(env.observation_space, gym.spaces.Box | gym.spaces.Discrete),
        f"{name} must observe a Box or a Discrete.",
    )
    return gym.wrappers.FrameStackObservation(env, frames) if _shows_pictures(env) else env


def _shows_pictures(env: gym.Env[Any, Any]) -> bool:
    return bool(env.observation_space.dtype == np.uint8 and len(env.observation_space.shape or ()) > 1)


@dataclass(frozen=True)
class Rollouts:
    """Episodes of one policy, in pieces that workers can run apart. The result ignores how many there are."""

    simulator: str  # A Gymnasium id, or "module:id".
    model: Location | None  # None is a uniform policy.
    episodes: int
    seed: int

    PIECE = 50

    @property
    def pieces(self) -> range:
        return range(-(-self.episodes // self.PIECE))

    def rewards(self, piece: int) -> list[Array]:
        return [np.asarray(episode.get_rewards(), float) for episode in self._sample(piece)]

    def write(self, folder: Location, piece: int) -> list[Array]:
        """One Parquet file, in which each episode ends in a marker row. Returns the rewards."""
        label = Model(self.model).description["version"] if self.model else "uniform"
        name, rows, episodes = f"{label}-{self.seed}-{piece}", [], self._sample(piece)
        pictures = _shows_pictures(_make(self.simulator, 1))
        for number, episode in enumerate(episodes):
            actions, rewards = episode.get_actions(), episode.get_rewards()
            propensities = np.exp(episode.get_extra_model_outputs(Columns.ACTION_LOGP))
            for step, seen in enumerate(episode.get_observations()):
                acted = step < len(actions)
                rows.append(
                    {
                        "episode": f"{name}-{number}",
                        "step": step,
                        "observation": png(seen[-1]) if pictures else np.ravel(seen).astype(float).tolist(),
                        "action": _plain(actions[step]) if acted else None,
                        "propensity": float(propensities[step]) if acted else None,
                        "reward": float(rewards[step]) if acted else 0.0,
                        "terminal": not acted and bool(episode.is_terminated),
                        "truncated": not acted and not episode.is_terminated,
                        "policy": label,
                    }
                )
        with atomically(folder / (re.sub(r"[^\w-]", "_", name) + ".parquet")) as draft:
            pq.write_table(pa.Table.from_pylist(rows), draft)
        return [np.asarray(episode.get_rewards(), float) for episode in episodes]

    def mapping(self) -> dict[str, Any]:
        """The `logs` settings that read what `write` writes."""
        env = _make(self.simulator, 1)
        space, columns = (env.action_space, ("episode", "action", "reward", "propensity", "terminal", "truncated"))
        mapping: dict[str, Any] = {"order": "step", "state": ["observation"], **{name: name for name in columns}}
        if isinstance(space, gym.spaces.Discrete):
            mapping["actions"] = list(range(int(space.start), int(space.start + space.n)))
        elif isinstance(space, gym.spaces.Box):
            edges = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
            mapping["action_bounds"] = {f"action.{index}": list(pair) for index, pair in enumerate(edges)}
        return mapping | ({"images": ["observation"]} if _shows_pictures(env) else {})

    def _sample(self, piece: int) -> list[Any]:
        seed = int(np.random.SeedSequence([self.seed, piece]).generate_state(1)[0] >> 1)
        make = partial(_make, self.simulator, Model(self.model).layout.frames if self.model else 1)
        spec = RLModuleSpec(PolicyModule, model_config={"model": self.model and str(self.model), "seed": seed + 1})
        make()  # RLlib would wrap our message in its own.
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            register_env("policyloop", make)
            config = _RunnerConfig().environment("policyloop", normalize_actions=False, disable_env_checking=True)
            # One environment: of several, the first to finish would be the short episodes.
            config = config.env_runners(num_env_runners=0, num_envs_per_env_runner=1).rl_module(rl_module_spec=spec)
            runner = SingleAgentEnvRunner(config=config.debugging(seed=seed))
            try:
                return list(
                    runner.sample(num_episodes=min(self.PIECE, self.episodes - piece * self.PIECE), explore=True)
                )
            finally:
                runner.stop()


def _plain(action: Array) -> int | list[float]:
    return (
        int(action)
        if np.issubdtype(np.asarray(action).dtype, np.integer) and not np.ndim(action)
        else np.ravel(action).astype(float).tolist()
    )
