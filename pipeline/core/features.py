"""Raw values to network inputs. Training, evaluation and the exported graph all run these modules."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline.core.feature_fit import BOXCOX_FLOOR
from pipeline.schema import Feature, Layout, Observation

LIMIT = 11.513  # The logit of 1 - 1e-5.
_THUMBNAIL = 8  # At most this many cells a side.
ACTION_EDGE = 1 - 1e-6  # Scaled actions stay within what tanh can reach.


class _Columns(nn.Module):
    """All the output columns of one type, computed at once."""

    source: Tensor
    mean: Tensor
    std: Tensor
    shift: Tensor
    power: Tensor
    edges: Tensor
    widths: Tensor
    bins: Tensor

    def __init__(self, kind: str, features: Sequence[Feature]) -> None:
        super().__init__()
        self.kind = kind
        self.leading = len(features) if all(f.source == i for i, f in enumerate(features)) else None
        for name in ("source", "mean", "std", "shift", "power"):
            self.register_buffer(name, torch.tensor([getattr(feature, name) for feature in features]))
        self.mean, self.std, self.shift = self.mean.float(), self.std.float(), self.shift.float()
        most = max(2, *(len(feature.values) for feature in features))
        padded = torch.tensor([[*f.values, *[torch.inf] * (most - len(f.values))] for f in features])
        self.register_buffer("edges", padded[:, :-1].nan_to_num(posinf=0))
        self.register_buffer("widths", padded.diff().nan_to_num(nan=torch.inf, posinf=torch.inf))
        self.register_buffer("bins", self.widths.isfinite().sum(1).clamp(min=1).float())

    def forward(self, raw: Tensor) -> Tensor:
        x = raw if self.leading == raw.shape[-1] else raw.index_select(-1, self.source)
        y = self._transform(x)
        if self.kind == "continuous":  # The commonest, and this is several times faster than `where`.
            return y.nan_to_num_(0.0).clamp_(-LIMIT, LIMIT)
        return torch.where(x.isnan(), 0.0, y if self.kind == "passthrough" else y.clamp(-LIMIT, LIMIT))

    def _transform(self, x: Tensor) -> Tensor:
        match self.kind:
            case "binary":
                return (x != 0).float()
            case "presence":
                return torch.ones_like(x)
            case "enum":
                return (x == self.edges[:, 0]).float()
            case "probability":  # Each side is floored, since float32 cannot hold 1 - 1e-5 closely.
                return x.clamp(1e-5, 1 - 1e-5).log() - (1 - x).clamp(1e-5, 1 - 1e-5).log()
            case "continuous":
                return (x - self.mean) / self.std
            case "boxcox":  # Near a power of 0, the quotient cancels in float32 and its series does not.
                log = (x + self.shift).clamp(min=BOXCOX_FLOOR).log()
                u = self.power * log
                y = torch.where(u.abs() < 0.02, log * (1 + u / 2 + u * u / 6), (u.exp() - 1) / self.power)
                return (y - self.mean) / self.std
            case "quantile":  # Each bin adds the share of it that lies below x.
                return ((x.unsqueeze(-1) - self.edges) / self.widths).clamp(0, 1).sum(-1) / self.bins
        return x


class Normalizer(nn.Module):
    """[..., F] raw values, NaN where missing, to [..., width] inputs in the order of `features`."""

    order: Tensor

    def __init__(self, features: Sequence[Feature]) -> None:
        super().__init__()
        columns: list[tuple[str, Feature]] = []
        for feature in features:
            if feature.type == "enum":
                columns += [("enum", Feature(feature.source, "enum", values=(v,))) for v in feature.values]
            else:
                columns.append((feature.type, feature))
            if feature.presence:
                columns.append(("presence", Feature(feature.source, "binary")))
        kinds = sorted({kind for kind, _ in columns})
        self.width = max(1, len(columns))
        self.groups = nn.ModuleList(_Columns(kind, [f for k, f in columns if k == kind]) for kind in kinds)
        grouped = torch.tensor([kinds.index(kind) for kind, _ in columns]).argsort(stable=True)
        self.register_buffer("order", grouped.argsort())

    def forward(self, raw: Tensor) -> Tensor:
        if not self.groups:  # A network needs an input even when there is no feature.
            return raw.new_zeros(*raw.shape[:-1], 1)
        columns = [group.forward(raw) for group in self.groups]
        return columns[0] if len(columns) == 1 else torch.cat(columns, -1).index_select(-1, self.order)


class ActionScaler(nn.Module):
    """Continuous actions in their own units, to (-1, 1) and back."""

    low: Tensor
    slope: Tensor

    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("low", torch.tensor(low, dtype=torch.float64))
        self.register_buffer("slope", 2 * ACTION_EDGE / (torch.tensor(high, dtype=torch.float64) - self.low))

    def forward(self, action: Tensor) -> Tensor:
        return self.unclipped(action).clamp(-ACTION_EDGE, ACTION_EDGE)

    def unclipped(self, action: Tensor) -> Tensor:
        return ((action - self.low) * self.slope - ACTION_EDGE).float()

    def restore(self, scaled: Tensor) -> Tensor:
        return (scaled.double().clamp(-ACTION_EDGE, ACTION_EDGE) + ACTION_EDGE) / self.slope + self.low

    @property
    def density_factor(self) -> float:
        """Turns a density over actions into one over scaled actions."""
        return float(1 / self.slope.prod())


class Encoder(nn.Module):
    """All of a layout's preprocessing."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.kind = layout.kind
        self.state = Normalizer(layout.state_features)
        self.candidate = Normalizer(layout.action_features)
        self.action = ActionScaler(layout.low, layout.high)
        self.action_width = self.candidate.width if layout.kind == "parametric" else len(layout.low)
        channels, height, width = layout.pixels
        self.cell = (-(-height // _THUMBNAIL), -(-width // _THUMBNAIL)) if layout.pictures else None
        self.state_width = self.state.width + (
            channels * (height // self.cell[0]) * (width // self.cell[1]) if self.cell else 0
        )

    def forward(self, state: Tensor, allowed: Tensor, candidates: Tensor, pixels: Tensor) -> Observation:
        described = self.candidate(candidates) if self.kind == "parametric" else candidates
        state = self.state(state)
        if self.cell:  # With a thumbnail in the state, networks that have no convolutions see the pictures too.
            state = torch.cat([state, nn.functional.avg_pool2d(pixels.float(), self.cell).flatten(1) / 64 - 1], 1)
        return Observation(state, allowed, described, pixels)
