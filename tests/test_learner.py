from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import problems
from pipeline.algorithms.dqn import DQN, DQNSettings
from pipeline.core.transitions import Discounting
from pipeline.errors import PipelineError
from pipeline.schema import Part, Rows
from pipeline.training import checkpoint
from pipeline.training.graphs import run_eagerly
from pipeline.training.learner import Learner, Schedule, build
from pipeline.training.pool import Pool, describe
from pipeline.training.shard import Shard
from tests.support import one_episode

CPU, DISCOUNTING = torch.device("cpu"), Discounting(0.9)


def make(device=CPU, steps=40, settings=None, **options):
    world = problems.masked()
    rows = world.draw(50, seed=0)
    layout = world.layout(rows)
    problem = describe(layout, rows, DISCOUNTING)
    algorithm = build(DQN, settings or DQNSettings(hidden=(16,), reward_model=True), problem, seed=0)
    learner = Learner(algorithm, Schedule(steps=steps, batch_size=32, discounting=DISCOUNTING), device, **options)
    pool = Pool(rows, layout, problem, device)
    learner.use(pool)
    return learner, pool


def weights(learner):
    return {name: tensor.cpu() for name, tensor in learner.algorithm.state_dict().items()}


def update_on(learner, pool, index):
    for batch in pool.batches(index, torch.zeros(*index.shape, 0), DISCOUNTING):
        run_eagerly(lambda batch=batch: learner.update(batch))


JOINED = torch.arange(5 * 64).view(5, 64)


def in_group(rank, size, backend, folder, work):
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size)
    torch.save(work(rank), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")

    def run(work, size, backend):
        torch.multiprocessing.spawn(in_group, (size, backend, tmp_path, work), size)
        return [torch.load(tmp_path / f"{rank}.pt") for rank in range(size)]

    return run


def half_of_each_batch(rank):
    learner, pool = make(parallel=True)
    update_on(learner, pool, JOINED.chunk(2, 1)[rank])
    return weights(learner), [p.grad for p in learner.algorithm.q.parameters()]


def test_two_workers_update_as_one_does_on_the_joined_batch(group):
    learner, pool = make()
    update_on(learner, pool, JOINED)
    first, second = group(half_of_each_batch, 2, "gloo")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    # Adam hides a gradient's scale, so compare the gradients too.
    torch.testing.assert_close(first, (weights(learner), [p.grad for p in learner.algorithm.q.parameters()]))


def captured_and_eager(rank):
    torch.cuda.set_device(rank)
    results = []
    for capture in (True, False):
        learner, _ = make(torch.device("cuda", rank), steps=45, capture=capture, parallel=dist.is_initialized())
        learner.advance(45)
        results.append(weights(learner))
    return results


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_captured_and_eager_steps_agree():
    torch.testing.assert_close(*captured_and_eager(0))


@pytest.mark.parametrize("gpus", [1, 2])
def test_captured_steps_with_nccl(group, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    results = group(captured_and_eager, gpus, "nccl")
    for captured, eager in results:
        torch.testing.assert_close(captured, eager)
        torch.testing.assert_close(captured, results[0][0], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["discrete", "parametric"])
def test_a_step_never_reads_a_value_so_it_can_be_captured(kind):
    """Tensors on the meta device have shapes but no values: `.item()` or a mask index would raise."""
    world = problems.masked() if kind == "discrete" else problems.parametric()
    rows = world.draw(50, seed=0)
    layout = world.layout(rows)
    problem = describe(layout, rows, DISCOUNTING)
    pool = Pool(rows, layout, problem, torch.device("meta"))
    algorithm = DQN(DQNSettings(reward_model=True), problem).to("meta")
    index = torch.zeros(1, 8, dtype=torch.long, device="meta")
    (batch,) = pool.batches(index, torch.zeros(1, 8, 0, device="meta"), DISCOUNTING)
    for phase in algorithm.phases:
        assert torch.autograd.grad(phase.loss(batch), list(phase.trains.parameters()))[0].is_meta


def test_targets_start_as_copies_and_close_a_share_of_the_gap():
    learner, pool = make(settings=DQNSettings(hidden=(16,), target_rate=0.25))
    before = {name: tensor.clone() for name, tensor in learner.algorithm.q.state_dict().items()}
    update_on(learner, pool, JOINED[:1])
    wanted = {name: 0.75 * before[name] + 0.25 * tensor for name, tensor in learner.algorithm.q.state_dict().items()}
    torch.testing.assert_close(dict(learner.algorithm.q_target.state_dict()), wanted)
    assert not torch.equal(wanted["net.3.bias"], before["net.3.bias"])


def test_resuming_gives_the_same_weights_and_a_damaged_checkpoint_is_ignored(tmp_path):
    path = tmp_path / "checkpoint.npz"
    whole, pool = make()
    whole.advance(20)
    checkpoint.save(path, whole, {"note": 1})
    whole.losses_on(pool)  # Held-out curves must not disturb training.
    whole.advance(40)
    resumed, _ = make()
    assert checkpoint.restore(path, resumed) == {"note": 1}
    resumed.advance(40)
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)

    damaged = bytearray(path.read_bytes())
    damaged[200] ^= 0xFF
    path.write_bytes(damaged)
    fresh, _ = make()
    assert checkpoint.restore(path, fresh) is None
    assert fresh.step == 0


def test_a_loss_that_is_not_finite_is_an_error():
    learner, _ = make(settings=DQNSettings(hidden=(), learning_rate=1e30))
    learner.advance(10)
    with pytest.raises(PipelineError, match="the q loss is not finite"):
        learner.take_losses()


@given(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=4), min_size=1, max_size=4), st.integers(1, 5), st.integers(2, 60))
def test_shards_cover_every_transition_equally_whatever_the_files(files, workers, pool_rows):
    files[0][0] += 1  # At least one transition.
    stored, parts, count = {}, [], 0
    for name, lengths in enumerate(files):
        rows = Rows.join([one_episode(range(n), [0] * n, "truncated") for n in lengths])
        stored[name] = replace(rows, state=count + np.arange(len(rows)))
        parts.append(Part(name, False, len(rows), len(lengths), len(rows) - len(lengths), 0))
        count += len(rows)
    everything = Rows.join(list(stored.values()))
    seen, rotations = [], set()
    for rank in range(workers):
        shard = Shard(parts, lambda part: stored[part.name], rank=rank, workers=workers, pool_rows=pool_rows, seed=0)
        rotations.add(shard.rotations(100))
        for rows, use in shard.stream(range(shard.rotations(100))):
            assert 0 < len(use) <= pool_rows
            starts = np.flatnonzero(rows.starts_transition)[use]
            assert (rows.state[starts + 1] == rows.state[starts] + 1).all()
            seen += list(rows.state[starts])
    wanted = list(everything.state[everything.starts_transition])
    assert len(rotations) == 1
    assert sorted(set(seen)) == wanted
    assert len(seen) == len(wanted) or len(wanted) < workers * rotations.pop()
