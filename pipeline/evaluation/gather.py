"""One fold's evaluation pages, from models fitted on the other folds. A worker does this."""

from typing import NamedTuple

import numpy as np
import torch

from pipeline.core.transitions import is_last, transitions
from pipeline.evaluation.fitted_q import fit_q
from pipeline.evaluation.page import Page, largest_segments
from pipeline.evaluation.sample import LOGGED, Sample
from pipeline.evaluation.visit_ratio import visit_ratios, whitened, with_history
from pipeline.schema import Array


class Gathered(NamedTuple):
    page: Page
    converged: bool
    action_totals: Array | None  # Expected count of each action, or the sum of a continuous action's means.


def gather(sample: Sample, fold: int, propensity: Array) -> dict[str, Gathered]:
    """`propensity` has an entry for each of the sample's transitions."""
    rows, pool, steps = sample.rows, sample.pool(), transitions(sample.rows, sample.discounting)
    probabilities = {name: sample.probability_of_logged(p)[steps.row] for name, p in sample.policies.items()}
    probabilities[LOGGED] = propensity
    known = {name: policy for name, policy in sample.policies.items() if policy.ndim > 1}
    blind = [name for name in probabilities if name not in known]
    ratios = torch.ones(len(rows), len(blind))
    ratios[steps.row] = torch.tensor(np.column_stack([probabilities[name] / propensity for name in blind])).float()
    each = (4, len(sample.layout.low)) if sample.layout.kind == "continuous" else (sample.layout.choices,)
    policies = torch.from_numpy(np.stack([*known.values()], 1)) if known else torch.zeros(len(rows), 0, *each)

    mine = sample.fold_of_transitions() == fold
    model, converged = fit_q(sample, pool, np.flatnonzero(~mine), policies, ratios)
    row, discount = steps.row[mine], steps.discount[mine]
    seen, place = np.unique(np.append(row, steps.next_row[mine]), return_inverse=True)
    now, following = np.split(place, 2)
    *scaled, features = (tensor.numpy() for tensor in model.values(pool, seen))
    q, v, model_reward, policy_reward = (values * np.array(pool.problem.scale, np.float32) for values in scaled)

    episode = rows.episode[row]
    last = is_last(episode)
    first = np.roll(last, 1)
    sequence_number = np.arange(len(row)) - np.flatnonzero(first)[np.cumsum(first) - 1]
    basis = whitened(features) if discount.any() else None
    segment = rows.extra["segment"][row] if "segment" in rows.extra else None
    gathered = {}
    for index, name in enumerate([*known, *blind]):
        probability, policy = probabilities[name][mine], known.get(name)
        ratio = probability / propensity[mine]
        visits = history_visits = segment_visits = np.ones(len(row))
        if basis is not None:
            flow = (basis[now], basis[following], ratio, discount, first)
            visits = visit_ratios(*flow)
            history_visits = visit_ratios(*with_history(*flow[:3], first), *flow[2:])
            segment_visits = visits.copy()
            for _, inside in () if segment is None else largest_segments(segment, first):
                segment_visits[inside] = visit_ratios(*(column[inside] for column in flow))
        page = Page(
            episode=episode,
            sequence_number=sequence_number,
            user=sample.user[row],
            propensity=propensity[mine],
            probability=probability,
            allowed_mass=_allowed_mass(policy, rows.allowed)[row],
            reward=steps.outcome[mine],
            discount=discount,
            q=q[now, index],
            v=v[now, index],
            tail_value=v[following, index] * (last & (discount > 0))[:, None],
            model_reward=model_reward[now, index],
            policy_reward=policy_reward[now, index],
            visit_ratio=visits,
            history_visit_ratio=history_visits,
            other_bandwidths=_other_bandwidths(sample, policy)[row]
            if policy is not None and policy.ndim == 3
            else None,
            segment=segment,
            segment_visit_ratio=None if segment is None else segment_visits,
        )
        gathered[name] = Gathered(page, bool(converged[index]), _action_totals(sample, name, row, pool.action.numpy()))
    return gathered


def _allowed_mass(policy: Array | None, allowed: Array) -> Array:
    if policy is None or policy.ndim == 3:
        return np.ones(len(allowed))
    return np.asarray(2 * policy.sum(1, where=allowed) - np.abs(policy).sum(1))


def _other_bandwidths(sample: Sample, policy: Array) -> Array:
    scalings = (np.array([1, factor, 1, 1], np.float32)[:, None] for factor in (0.5, 2.0))
    return np.column_stack([sample.probability_of_logged(policy * scaling) for scaling in scalings])


def _action_totals(sample: Sample, name: str, row: Array, action: Array) -> Array | None:
    continuous = sample.layout.kind == "continuous"
    if name == LOGGED:
        return action[row].sum(0) if continuous else np.bincount(action[row], minlength=sample.layout.choices)
    policy = sample.policies[name]
    if policy.ndim == 1:
        return None
    return np.asarray((policy[row, 0] if continuous else policy[row]).sum(0, dtype=float))
