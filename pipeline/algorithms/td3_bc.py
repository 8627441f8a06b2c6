"""TD3+BC (arXiv:2106.06860): TD3, with an actor that is also pulled towards the logged action."""

from dataclasses import dataclass

from torch import Tensor

from pipeline.algorithms.base import CONTINUOUS, Algorithm, Phase, exactly
from pipeline.algorithms.td3 import TD3, TD3Settings
from pipeline.core.actor_critic import cloning_actor_loss
from pipeline.schema import Batch, Observation, Problem


@dataclass(frozen=True, kw_only=True)
class TD3BCSettings(TD3Settings):
    alpha: float = 2.5  # The weight of the value, relative to its mean size, against that of cloning.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("alpha")


class TD3BC(Algorithm):
    Settings = TD3BCSettings
    kinds = CONTINUOUS

    def __init__(self, settings: TD3BCSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.td3 = TD3(settings, problem)
        self.noise_width, self.targets = self.td3.noise_width, self.td3.targets
        self.phases = (
            Phase("critics", self.td3.critic_loss, trains=self.td3.critics),
            Phase("actor", self.actor_loss, trains=self.td3.actor, when=settings.due),
        )

    def actor_loss(self, batch: Batch) -> Tensor:
        action = self.td3.actor(batch.now.state)
        # A value grows with the horizon while one action's effect on it does not, so the weight grows too.
        weight = self.settings.alpha / self.problem.step_scale
        return cloning_actor_loss(self.td3.critics.first.at(batch.now, action), action, batch.action, weight)

    def policy(self, seen: Observation) -> Tensor:
        return exactly(self.td3.actor(seen.state))
