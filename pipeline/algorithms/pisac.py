"""PI-SAC (arXiv:2007.12401): SAC on encoded pictures, with an encoding that keeps what predicts the future."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from pipeline.algorithms.base import CONTINUOUS, Algorithm, Frames, Loss, Phase, Target
from pipeline.algorithms.sac import SACSettings
from pipeline.core.actor_critic import (
    SquashedActor,
    Temperature,
    TwinCritics,
    sampled_cql_penalty,
    soft_actor_loss,
    soft_target,
)
from pipeline.core.bottleneck import GaussianHead, bottleneck_loss
from pipeline.core.networks import frozen_copy
from pipeline.core.pixels import ENCODING, PixelEncoder, random_shift
from pipeline.core.targets import twin_loss
from pipeline.core.trajectory import Transition, map_leaves, slice_to, to_n_step_transition
from pipeline.errors import require
from pipeline.schema import Observation, Problem

# Each view of a sample draws its own shift. The transition has two of each side, for augmented Q.
_NOW, _NEXT, _FUTURE, _VIEWS = 0, 2, 4, 6
_CQL_DRAWS = 4


@dataclass(frozen=True, kw_only=True)
class PISACSettings(SACSettings):
    target_entropy: float = -0.5
    shift: int | None = None  # The most pixels, each way. Default: a 21st of the picture, as 4 is of 84.
    augmented_q: bool = False  # Average the target, and add the errors, over two views.
    critic_gradient: bool = True  # The critics' loss also trains the encoder.
    bottleneck: bool = True
    beta: float = 0.01  # The weight of compression in the bottleneck.
    smoothing: float = 0.6  # That of compression towards the future one step later, relative to it.
    backward_rate: float = 0.05
    pretrain_steps: int = 0  # Of the bottleneck alone.
    conservatism: float = 0.1  # CQL's `alpha`. Online, 0 is the paper's algorithm.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, torch.inf, "beta", "smoothing", "pretrain_steps", "conservatism")
        self.require_between(0, 1, "backward_rate")
        require(self.shift is None or self.shift >= 0, "shift must not be negative")
        require(self.shift != 0 or not self.augmented_q, "augmented_q needs a shift, or its two views are the same")
        require(
            self.bottleneck or self.critic_gradient, "without bottleneck or critic_gradient, nothing trains the encoder"
        )
        require(self.bottleneck or not self.pretrain_steps, "pretrain_steps needs bottleneck")

    def pretrained(self, step: int) -> bool:
        return step >= self.pretrain_steps


def augmented_q_loss(values: list[Tensor], targets: list[Tensor]) -> Tensor:
    """One [critics, B] value and one [B] target per view."""
    return 0.5 * twin_loss(torch.cat(values), torch.stack(targets).mean(0))


class PISAC(Algorithm):
    Settings = PISACSettings
    kinds = CONTINUOUS
    batches = "windows"
    needs_pictures = True

    def __init__(self, settings: PISACSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.shift = max(1, round(min(problem.pixels[1:]) / 21)) if settings.shift is None else settings.shift
        self.window = max(problem.frames + 2, settings.n_step + 1)
        encoded = replace(problem, state_width=ENCODING + problem.vector_width)
        self.encoder = PixelEncoder(*problem.pixels)
        self.actor, self.critics = (SquashedActor(encoded, settings.hidden), TwinCritics(encoded, settings.hidden))
        self.encoder_target, self.critics_target = frozen_copy(self.encoder), frozen_copy(self.critics)
        self.temperature = Temperature(
            settings.alpha * problem.step_scale, settings.target_entropy * problem.action_width
        )
        self.noise_widths = [2 * _VIEWS, (3 + 3 * _CQL_DRAWS) * problem.action_width, ENCODING]
        self.noise_width = sum(self.noise_widths)

        sac, following = (
            partial(Phase, when=settings.pretrained),
            partial(Target, rate=settings.target_rate, when=settings.pretrained, after="actor"),
        )
        self.phases = (
            sac("critics", self.critic_loss, nn.ModuleList([self.critics, *[self.encoder] * settings.critic_gradient])),
            # One step serves the actor and alpha, which share an encoding and no weights.
            sac("actor", self.actor_loss, nn.ModuleList([self.actor, *[self.temperature] * settings.learn_alpha])),
        )
        self.targets = (following(self.critics_target, self.critics), following(self.encoder_target, self.encoder))
        if settings.bottleneck:
            self.backward_encoder = frozen_copy(self.encoder)
            self.forward_head = GaussianHead(ENCODING + problem.frames * problem.action_width)
            self.backward_head = GaussianHead(ENCODING + problem.frames)
            learned = nn.ModuleList([self.encoder, self.forward_head, self.backward_head])
            self.phases += (Phase("bottleneck", self.bottleneck_loss, trains=learned),)
            self.targets += (Target(self.backward_encoder, follows=self.encoder, rate=settings.backward_rate),)

    def critic_loss(self, batch: Frames) -> Loss:
        settings, noise, unit = self.settings, self._draws(batch), self.problem.step_scale
        now, (action, _), reached = self._transition(batch)
        values, targets = [], []
        for view in range(1 + settings.augmented_q):
            with torch.no_grad():  # The online encoder picks the next action, and the target encoder values it.
                later = self._view(batch, reached.observation, _NEXT + view)
                next_state = self.encode(self.encoder, later).state
                next_action, log_prob = self.actor.sample(next_state, noise[view])
                next_q = self.critics_target.at(self.encode(self.encoder_target, later), next_action)
                targets.append(soft_target(reached.reward, reached.discount, next_q, log_prob, self.temperature.alpha))
            with torch.set_grad_enabled(settings.critic_gradient and torch.is_grad_enabled()):
                seen = self.encode(self.encoder, self._view(batch, now.observation, _NOW + view))
            values.append(self.critics.at(seen, action))
        error = augmented_q_loss(values, targets) / unit**2
        if not settings.conservatism:
            return error
        penalty = sampled_cql_penalty(self.critics, self.actor, seen.state, next_state, values[-1], noise[3:], unit)
        return {"loss": error + settings.conservatism * penalty, "td": error, "penalty": penalty}

    def actor_loss(self, batch: Frames) -> Loss:
        with torch.no_grad():
            seen = self.encode(self.encoder, self._view(batch, self._frame(batch, 0), _NOW))
        action, log_prob = self.actor.sample(seen.state, self._draws(batch)[2])
        actor = soft_actor_loss(self.critics.at(seen, action), log_prob, self.temperature.alpha)
        alpha = self.temperature.loss(log_prob)
        return {"loss": actor + alpha, "actor": actor, "alpha": alpha}

    def bottleneck_loss(self, batch: Frames) -> Tensor:
        trajectory, k = batch.trajectory, self.problem.frames
        valid = ~trajectory.is_boundary[:, k]  # An episode's last k transitions have no whole window.
        past = self.encoder(self._view(batch, self._frame(batch, 0), _NOW).pixels)
        mean = self.forward_head(torch.cat([past, trajectory.action[:, :k].flatten(1)], 1), valid)

        def future(lag: int) -> Tensor:
            encoding = self.backward_encoder(self._view(batch, self._frame(batch, k + lag), _FUTURE + lag).pixels)
            rewards = trajectory.reward[:, lag : k + lag] / self.problem.step_scale
            return self.backward_head.forward(torch.cat([encoding, rewards], 1), valid)

        z = mean + batch.noise[:, -ENCODING:]
        return bottleneck_loss(z, mean, (future(0), future(1)), valid, self.settings.beta, self.settings.smoothing)

    def policy(self, seen: Observation) -> Tensor:
        return self.actor.served(self.encode(self.encoder, seen).state)

    def encode(self, encoder: PixelEncoder, seen: Observation) -> Observation:
        """The pictures' encoding, and any other features, as the state."""
        return seen._replace(state=torch.cat([encoder(seen.pixels), seen.state[:, : self.problem.vector_width]], 1))

    def _transition(self, batch: Frames) -> Transition:
        return to_n_step_transition(slice_to(batch.trajectory, 1, self.settings.n_step + 1), gamma=1.0)

    def _frame(self, batch: Frames, time: int) -> Observation:
        seen: Observation = batch.trajectory.observation
        return map_leaves(lambda leaf: leaf[:, time], seen)

    def _view(self, batch: Frames, seen: Observation, view: int) -> Observation:
        return seen._replace(pixels=random_shift(seen.pixels, batch.noise[:, 2 * view : 2 * view + 2], self.shift))

    def _draws(self, batch: Frames) -> Tensor:
        return self.draws(batch._replace(noise=batch.noise.split(self.noise_widths, 1)[1]))
