"""Behaviour cloning: the policy under which the logged actions are likeliest."""

from torch import Tensor

from pipeline.algorithms.base import Algorithm, Phase, Settings
from pipeline.core.networks import Actor
from pipeline.schema import Batch, Observation, Problem


class BC(Algorithm):
    def __init__(self, settings: Settings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.actor = Actor(problem, settings.hidden)
        self.phases = (Phase("actor", self.actor_loss, trains=self.actor),)

    def actor_loss(self, batch: Batch) -> Tensor:
        return -self.actor.log_prob(batch.now, batch.action).mean()

    def policy(self, seen: Observation) -> Tensor:
        return self.actor.forward(seen)
