"""REINFORCE (Williams, 1992), with the terms and the masks of TF-Agents' version."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pipeline.algorithms.base import Algorithm, Frames, GradientSettings, Phase, SharedLoss
from pipeline.core.networks import Actor, StateValue
from pipeline.core.returns import Ratios, importance_ratios, mean_and_std, moments, weight_diagnostics
from pipeline.core.trajectory import Trajectory, discounted_return, map_leaves
from pipeline.errors import imported, require
from pipeline.schema import Observation, Problem


@dataclass(frozen=True, kw_only=True)
class ReinforceSettings(GradientSettings):
    value_network: bool = True
    baseline: bool = True  # Subtract the value network's estimate from the return.
    advantage: str | None = None  # "module:function" of (returns, values), in place of that.
    normalize: bool = True
    bootstrap: bool = False  # End a truncated episode on its final state's value, not on 0.
    value_coefficient: float = 0.2
    entropy_coefficient: float = 0.0
    actor_penalty: float = 0.0  # Times the sum of the squared weights.
    value_penalty: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, torch.inf, "value_coefficient", "entropy_coefficient", "actor_penalty", "value_penalty")
        require(
            self.value_network or not (self.baseline or self.bootstrap), "baseline and bootstrap need value_network"
        )
        self.advantage_function()

    @property
    def stops_at_truncation(self) -> bool:
        return not self.bootstrap

    def advantage_function(self) -> Callable[[Tensor, Tensor], Tensor]:
        if self.advantage:
            function: Callable[[Tensor, Tensor], Tensor] = imported(self.advantage)
            return function
        return lambda returns, values: returns - values if self.baseline else returns


def finished(trajectory: Trajectory) -> Tensor:
    """[B, T] The frames that count: not boundaries, and of an episode that ends within the row."""
    return ~trajectory.is_boundary & (trajectory.is_last.flip(1).cumsum(1).flip(1) > 0)


def reinforce_terms(
    trajectory: Trajectory,  # Its discounts hold gamma. A row may hold several episodes.
    log_prob: Tensor,  # [B, T], like the rest
    entropy: Tensor,
    value: Tensor,
    ratios: Ratios,
    settings: ReinforceSettings,
) -> Generator[Tensor, None, dict[str, Tensor]]:
    mask, last, discount = finished(trajectory), trajectory.is_last, trajectory.discount
    # Whatever weight the logged future does not get goes to the value network (arXiv:1511.03722). That adds
    # no bias, and keeps capped ratios from hiding costs. On the policy's own episodes it is 0.
    onward = ~last * ratios.within.roll(-1, 1)
    modelled = torch.where(last, float(settings.bootstrap), 1 - onward) * value.roll(-1, 1)
    returns = discounted_return((trajectory.reward + discount * modelled) * mask, discount * onward)
    advantage = settings.advantage_function()(returns, value).detach()
    weight = mask * ratios.reaching  # Also in the moments, or frames that count for nothing would sway them.
    totals = torch.cat([moments(advantage, weight), torch.stack([mask.sum(), last.sum()]).double()])
    yield totals  # Of the batch over all workers.
    frames, episodes = totals[3:].float()
    if settings.normalize:
        mean, std = mean_and_std(totals)
        advantage = (advantage - mean) / (std + torch.finfo(torch.float32).eps)
    return {
        "policy": -(weight * advantage * log_prob).sum() / episodes,
        "value": settings.value_network
        * settings.value_coefficient
        * (weight * (returns - value).square()).sum()
        / episodes,
        "entropy": -settings.entropy_coefficient * (weight * entropy).sum() / frames,
    }


class Reinforce(Algorithm):
    Settings = ReinforceSettings
    batches = "finished episodes"

    def __init__(self, settings: ReinforceSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.actor = Actor(problem, settings.hidden, least_std=settings.bandwidth)
        self.value = StateValue(problem, settings.hidden) if settings.value_network else None
        networks = nn.ModuleList(network for network in (self.actor, self.value) if network)
        self.phases = (Phase("total", self.loss, trains=networks),)

    @property
    def is_built_in(self) -> bool:
        return super().is_built_in and not self.settings.advantage

    def loss(self, batch: Frames) -> SharedLoss:
        trajectory, settings = batch.trajectory, self.settings
        seen, action = map_leaves(lambda leaf: leaf.flatten(0, 1), (trajectory.observation, trajectory.action))
        log_prob, entropy = (x.view_as(trajectory.reward) for x in self.actor.log_prob_and_entropy(seen, action))
        value = self.value(seen).view_as(log_prob) if self.value else torch.zeros_like(log_prob)
        mask = finished(trajectory)
        log_prob = torch.where(mask, log_prob, 0.0)
        log_ratio = torch.where(mask, log_prob - trajectory.policy_info.log(), 0.0)
        ratios = importance_ratios(log_ratio, settings.correction, settings.max_ratio)
        terms = yield from reinforce_terms(trajectory, log_prob, entropy, value, ratios, settings)
        for name, network in (("actor_penalty", self.actor), ("value_penalty", self.value)):
            weights = [p for p in network.parameters() if p.dim() > 1] if network and getattr(settings, name) else []
            terms[name] = getattr(settings, name) * sum((p.square().sum() for p in weights), log_prob.new_zeros(()))
        return {"loss": torch.stack(list(terms.values())).sum(), **terms, **weight_diagnostics(ratios, mask)}

    def policy(self, seen: Observation) -> Tensor:
        return self.actor.forward(seen)
