"""Workers write their curves to files. The driver passes them on to MLflow and to the progress bars."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pipeline.stages.plan import Job
from pipeline.storage import read_json
from pipeline.tracking import Run


class Curves:
    def __init__(self, jobs: list[Job], runs: Mapping[str, Run]) -> None:
        self.jobs, self.runs = jobs, runs
        self.sent = {job.name: runs[job.name].last_step("step") for job in jobs}

    def forward(self) -> None:
        for job in (job for job in self.jobs if job.progress.exists()):
            points = read_json(job.progress)["curves"]
            if fresh := [(step, {**point, "step": step}) for step, point in points if step > self.sent[job.name]]:
                self.runs[job.name].curves(fresh)
                self.sent[job.name] = fresh[-1][0]

    @contextmanager
    def live(self, show: Callable[[str, int], None]) -> Iterator[None]:
        """Forward them every second while the block runs. A failure ends that, but not the training."""
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(1):
                self.forward()
                for name, step in self.sent.items():
                    show(name, step)

        with ThreadPoolExecutor(1) as thread:
            thread.submit(repeat)
            try:
                yield
            finally:
                done.set()
