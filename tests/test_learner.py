from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import problems
from benchmarks.training import learner_for
from pipeline.core.networks import mlp
from pipeline.errors import PipelineError
from pipeline.schema import Part, Rows
from pipeline.training import checkpoint
from pipeline.training.adam import AdamW
from pipeline.training.graphs import run_eagerly, side_by_side
from pipeline.training.samplers import sampler_for
from pipeline.training.shard import Shard
from pipeline.training.tape import Tape
from tests.support import one_episode


def make(algorithm="dqn", steps=40, device="cpu", settings=None, **options):
    world = problems.masked()
    rows = world.draw(80, seed=0)
    settings = {"hidden": [16], **({"reward_model": True} if algorithm == "dqn" else {}), **(settings or {})}
    return learner_for(
        algorithm, rows, world.layout(rows), 0.9, steps=steps, batch_size=32, device=device, options=options, **settings
    )


def weights(learner):
    return {name: tensor.cpu() for name, tensor in learner.algorithm.state_dict().items()}


def update_on(learner, pool, index):
    sampler = sampler_for(learner.algorithm, pool, learner.schedule.discounting)
    noise = torch.zeros(*index.shape, *sampler.noise_shape, learner.algorithm.noise_width)
    for step, batch in enumerate(sampler.batches(index, noise)):
        run_eagerly(partial(learner.update, batch, step))


JOINED = torch.arange(5 * 16).view(5, 16)
# The last two standardise over the batch, and REINFORCE has a penalty that must count once.
JOINED_CASES = {
    "dqn": {},
    "reinforce": {"actor_penalty": 0.1},
    "policy_gradient": {"returns": "normalize", "critic": None},
}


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


def on_a_share(rank, workers=2):
    results = {}
    for algorithm, settings in JOINED_CASES.items():
        learner, pool = make(algorithm, settings=settings, parallel=workers > 1)
        update_on(learner, pool, JOINED.chunk(workers, 1)[rank])
        # Adam hides a gradient's scale, so compare their running means too.
        results[algorithm] = (weights(learner), learner.optimizers[0].means)
    return results


def test_two_workers_update_as_one_does_on_the_joined_batch(group):
    first, second = group(on_a_share, 2, "gloo")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, on_a_share(0, workers=1))


def replayed_and_eager(rank):
    learners = [make("reinforce", steps=15, capture=capture, parallel=True)[0] for capture in (True, False)]
    for learner in learners:
        learner.advance(15)
    return [weights(learner) for learner in learners]


def test_a_replayed_step_still_averages_over_the_workers(group):
    (replayed, eager), (other, _) = group(replayed_and_eager, 2, "gloo")
    torch.testing.assert_close([replayed, other], [eager, eager], rtol=0, atol=0)


@pytest.mark.parametrize(("width", "runs"), [(3, 2), (40_000_000, 4)])
def test_a_tape_runs_no_python_after_recording_unless_the_step_is_large(width, runs):
    total, seen = torch.zeros(()), []

    def step(batch):
        seen.append(total.add_((batch["x"].expand(width) * 2).max()))
        yield from ()

    tape = Tape({"x": torch.zeros(1)})
    for x in (1.0, 2.0, 3.0, 4.0):
        tape.play(step, {"x": torch.tensor([x])})
    assert (float(total), len(seen)) == (20, runs)


def captured_and_eager(rank):
    torch.cuda.set_device(rank)
    results = []
    for capture in (True, False):
        learner, _ = make(steps=45, device=f"cuda:{rank}", capture=capture, parallel=True)
        learner.advance(45)
        results.append(weights(learner))
    return results


@pytest.mark.parametrize("gpus", [1, 2])
def test_captured_steps_with_nccl(group, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    results = group(captured_and_eager, gpus, "nccl")
    for captured, eager in results:
        torch.testing.assert_close(captured, eager)
        torch.testing.assert_close(captured, results[0][0], rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_learners_side_by_side_on_a_gpu_end_as_they_do_alone():
    def learners():
        return [make(name, steps=200, device="cuda")[0] for name in ("dqn", "cql", "iql", "pessimistic")]

    apart, together = learners(), learners()
    for learner in apart:
        learner.advance(200)
    side_by_side([map(learner.advance, range(10, 201, 10)) for learner in together])
    torch.testing.assert_close([*map(weights, together)], [*map(weights, apart)], rtol=1e-2, atol=1e-3)


def test_a_shard_that_does_not_fit_is_passed_once_for_each_time_that_a_row_is_drawn():
    shard = Shard([Part("a", False, 8000, 1, 8000, 0)], None, rank=0, workers=2, pool_rows=1000, seed=0)
    assert [shard.rotations(steps, 10) for steps in (1, 1200, 10**6)] == [4, 4 * 3, 4 * 16]


def test_the_optimiser_steps_as_torchs_own_does():
    ours, theirs = (torch.tensor([1.0, -2.0], requires_grad=True) for _ in range(2))
    adam, reference = AdamW([ours], torch.tensor(0.1), 0.05), torch.optim.AdamW([theirs], 0.1, weight_decay=0.05)
    for theirs.grad in torch.tensor([[1.0, 0.5], [-3.0, 0.25], [0.0, 2.0]]):
        adam.step([theirs.grad])
        reference.step()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(adam.state(), {f"0/{name}": value for name, value in reference.state[theirs].items()})


def test_a_wide_network_keeps_a_small_advantage_on_top_of_a_large_value():
    network, state = mlp(3, (256, 256), 256), torch.randn(8, 3)
    network[-1].bias.data = 1000 + torch.arange(256) / 100
    assert (network(state).diff() > 0).all()
    torch.nn.init.normal_(network[-1].weight, std=0.01)
    torch.testing.assert_close(network.train()(state), network.eval()(state), rtol=0, atol=0.01)


def test_targets_start_as_copies_and_close_a_share_of_the_gap():
    learner, pool = make(settings={"target_rate": 0.25})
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
    whole.losses_on(whole.probe(pool, 32))  # Held-out curves must not disturb training.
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
    learner, _ = make(settings={"hidden": [], "learning_rate": 1e30})
    learner.advance(10)
    with pytest.raises(PipelineError, match="the q loss is not finite"):
        learner.take_losses()


@given(
    st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=4), min_size=1, max_size=4),
    st.integers(1, 5),
    st.integers(2, 60),
)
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
        rotations.add(shard.rotations(10, 1))
        for pieces, use in shard.stream(range(shard.rotations(10, 1))):
            rows = Rows.join(pieces)
            assert 0 < len(use) <= pool_rows
            starts = np.flatnonzero(rows.starts_transition)[use]
            assert (rows.state[starts + 1] == rows.state[starts] + 1).all()
            seen += list(rows.state[starts])
    wanted = list(everything.state[everything.starts_transition])
    assert len(rotations) == 1
    assert sorted(set(seen)) == wanted
    assert len(seen) == len(wanted) or len(wanted) < workers * rotations.pop()
