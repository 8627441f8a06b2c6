"""TD3 (arXiv:1802.09477). Nothing in it holds the policy to the logs; `td3_bc` adds that."""

from dataclasses import dataclass

from torch import Tensor

from pipeline.algorithms.base import CONTINUOUS, Algorithm, Phase, Target, ValueSettings, exactly
from pipeline.core.actor_critic import TwinCritics, deterministic_actor, smoothed, twin_target
from pipeline.core.networks import frozen_copy
from pipeline.core.targets import twin_loss
from pipeline.schema import Batch, Observation, Problem


@dataclass(frozen=True, kw_only=True)
class TD3Settings(ValueSettings):
    noise_std: float = 0.2  # Added to the target action, whose bounds are -1 and 1.
    noise_clip: float = 0.5
    delay: int = 2  # The actor and the targets move once in this many steps.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, 2, "noise_std", "noise_clip")
        self.require_positive("delay")

    def due(self, step: int) -> bool:
        return step % self.delay == 0


class TD3(Algorithm):
    Settings = TD3Settings
    kinds = CONTINUOUS

    def __init__(self, settings: TD3Settings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.actor, self.critics = (
            deterministic_actor(problem, settings.hidden),
            TwinCritics(problem, settings.hidden),
        )
        self.actor_target, self.critics_target = frozen_copy(self.actor), frozen_copy(self.critics)
        self.noise_width = problem.action_width
        self.phases = (
            Phase("critics", self.critic_loss, trains=self.critics),
            Phase("actor", self.actor_loss, trains=self.actor, when=settings.due),
        )
        self.targets = (
            Target(self.actor_target, follows=self.actor, rate=settings.target_rate, when=settings.due),
            Target(self.critics_target, follows=self.critics, rate=settings.target_rate, when=settings.due),
        )

    def critic_loss(self, batch: Batch) -> Tensor:
        action = smoothed(
            self.actor_target(batch.next.state), batch.noise, self.settings.noise_std, self.settings.noise_clip
        )
        target = twin_target(batch.reward, batch.discount, self.critics_target.at(batch.next, action))
        return twin_loss(self.critics.at(batch.now, batch.action), target)

    def actor_loss(self, batch: Batch) -> Tensor:
        return -self.critics.first.at(batch.now, self.actor(batch.now.state)).mean()

    def policy(self, seen: Observation) -> Tensor:
        return exactly(self.actor(seen.state))
