"""State-visit ratios for marginalised importance sampling (arXiv:1810.12429), linear in fixed features."""

import numpy as np

from pipeline.core.transitions import returns_to_go
from pipeline.schema import Array

_ROWS_PER_FEATURE = 100
_RIDGE = 4.0
_MEMORIES = (0.5, 0.9)
_BLOCK = 2048  # Rows that are summed in float32.


def balance(features: Array, outflow: Array, inflow: Array, ridge: float = 0.0) -> Array:
    """The `w = features @ theta` [n] for which `w @ outflow = inflow`, clipped at 0.

    `outflow` [n, H] is what each row's visit removes from each test function, net of what it passes on.
    `inflow` [H] is their sum over the start states. Each equation counts in proportion to its precision,
    against a `ridge` on all of `theta` but the first entry.
    """
    blocks = [slice(at, at + _BLOCK) for at in range(0, len(features), _BLOCK)]
    system = sum((outflow[block].T @ features[block]).astype(float) for block in blocks)
    noise = np.sqrt(np.einsum("nh,nh->h", outflow, outflow, dtype=float)) + 1e-12
    equations = np.vstack([system / noise[:, None], np.sqrt(ridge) * np.eye(len(inflow))[1:]])
    theta = np.linalg.lstsq(equations, np.append(inflow / noise, np.zeros(len(inflow) - 1)), rcond=None)[0]
    return np.asarray(np.maximum(features @ theta.astype(features.dtype), 0), float)


def whitened(features: Array) -> Array:
    """A constant, and as many principal components, of unit variance, as the rows can support."""
    centred = features - features.mean(0)
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(float) / len(centred))
    kept = np.flatnonzero(variances > 1e-5 * max(variances[-1], 1e-6))[::-1]
    kept = kept[: len(centred) // _ROWS_PER_FEATURE]
    components = centred @ (axes[:, kept] / np.sqrt(variances[kept])).astype(np.float32)
    return np.column_stack([np.ones(len(centred), np.float32), components])


def visit_ratios(now: Array, following: Array, ratio: Array, discount: Array, first: Array) -> Array:
    """Discounted visits under the policy over visits in the logs, for each transition's state.

    The features [n, H] come from `whitened`. The ratio weighs the whole flow, `rho * (phi - d * phi')`.
    That has the same mean as `phi - rho * d * phi'`, but noise in `rho` cannot change its sign, and an
    error of the value model that is linear in the features cancels. A truncated episode's last row keeps
    its discount, so the ratios also cover the steps after the logs end.
    """
    outflow = ratio.astype(np.float32)[:, None] * (now - discount.astype(np.float32)[:, None] * following)
    visits = balance(now, outflow, now[first].sum(0, dtype=float), _RIDGE)
    ending = visits @ (ratio * (1 - discount))  # Clipping adds mass: each episode must still end once.
    return np.asarray(visits * first.sum() / ending) if ending > 0 else visits


def with_history(now: Array, following: Array, ratio: Array, first: Array) -> tuple[Array, Array]:
    """The features, and fading memories of how well the episode has agreed with the policy.

    If the state is Markov, these say nothing more about the future.
    """
    agreement = ratio / (1 + ratio)
    agreement = ((agreement - agreement.mean()) / max(agreement.std(), 1e-6))[::-1, None]
    after = np.column_stack(
        [
            np.sqrt(1 - memory**2) * returns_to_go(agreement, np.full(len(ratio), memory), first[::-1])[::-1]
            for memory in _MEMORIES
        ]
    ).astype(np.float32)
    return np.column_stack([now, np.roll(after, 1, 0) * ~first[:, None]]), np.column_stack([following, after])
