"""Every GPU figure, in one command that needs only torch, NumPy and SciPy. The last part installs d3rlpy.

python -m benchmarks.gpu
"""

import time
from dataclasses import replace

import numpy as np
import torch

from benchmarks.update_rate import WITH_RLLIB, beside_the_peers, learner_on, logs, rate_of
from pipeline.schema import Picture
from pipeline.training.graphs import side_by_side
from pipeline.training.learner import CHUNK


def shared_rate(count, steps=3000):
    """Total updates a second of DQN candidates on one GPU. Each captures its graph before the clock starts."""
    data, started = logs(False), []

    def turns(learner):
        yield learner.advance(CHUNK)
        torch.cuda.synchronize()
        started.append(time.perf_counter())
        for _ in range(steps // CHUNK):
            yield learner.advance(learner.step + CHUNK)

    side_by_side([turns(learner_on("dqn", *data, 256, "cuda")) for _ in range(count)])
    return count * steps / (time.perf_counter() - started[0])


def with_pictures(size=84, count=20_000):
    rows, layout = logs(True)
    picture = np.random.default_rng(0).integers(256, size=(count, 3, size, size), dtype=np.uint8)
    return replace(rows[:count], picture=picture), replace(layout, pictures=(Picture(("p",), 3, size, size),), frames=3)


def main():
    torch.set_float32_matmul_precision("high")
    print(torch.cuda.get_device_name())
    one, eight = shared_rate(1), shared_rate(8)
    print(f"one candidate: {one:,.0f} updates a second; eight: {eight:,.0f} in all, {eight / one:.1f}x")
    captured, eager = (
        rate_of(learner_on("pisac", *with_pictures(), 256, "cuda", capture=mode)) for mode in (True, False)
    )
    print(f"pisac, 84x84, batch 256: {captured:,.1f} captured, {eager:,.1f} eager, {captured / eager:.1f}x")
    for name in WITH_RLLIB:
        for size in (256, 4096):
            print(
                f"{name}, batch {size}: {rate_of(learner_on(name, *logs(name != 'dqn'), size, 'cuda')):,.0f}",
                flush=True,
            )
    beside_the_peers("cuda")


if __name__ == "__main__":
    main()
