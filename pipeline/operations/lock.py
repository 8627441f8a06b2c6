"""One run at a time on an output. A dead run's lock does not hold."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from botocore.exceptions import BotoCoreError
from filelock import FileLock, Timeout
from upath import UPath

from pipeline.console import console
from pipeline.errors import InputError, PipelineError, is_full_disk
from pipeline.storage import Location, read_bytes

BEAT_SECONDS, LEASE_SECONDS = 2.0, 30.0


class Busy(PipelineError):
    def __init__(self, output: object) -> None:
        super().__init__(f"another run is using {output}. Wait for it to end.")


@contextmanager
def locked(output: Location) -> Iterator[Callable[[], None]]:
    """Yields a function that raises if the lock has been lost."""
    with ExitStack() as held:
        try:
            if isinstance(output, Path):
                output.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(output / ".lock").acquire(timeout=0))  # The system frees it if we die.
                confirm: Callable[[], None] = lambda: None  # noqa: E731
            else:
                confirm = held.enter_context(_Lease(output)).confirm
        except Timeout:
            raise Busy(output) from None
        except (OSError, BotoCoreError) as error:
            if is_full_disk(error):
                raise
            raise InputError(f"output: cannot write to {output}: {getattr(error, 'strerror', None) or error}") from None
        yield confirm


class _Lease:
    """In an object store, the holder keeps rewriting a numbered object, and empties it when done.

    To take over is to create the next number, which the store lets only one run do. No clocks need agree.
    """

    def __init__(self, output: UPath) -> None:
        self.output, self.folder, self._done = output, output / ".lock", threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> "_Lease":
        earlier = self._numbers()
        self.number = max(earlier, default=0) + 1
        try:
            if earlier:
                self._outlast(self.folder / str(max(earlier)))
            self._write(uuid.uuid4().hex, mode="create")
        except OSError:
            if self._numbers() == earlier:
                raise
            raise Busy(self.output) from None
        self.confirm()
        for number in earlier:
            (self.folder / str(number)).unlink(missing_ok=True)
        self._beating.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._beating.join()
        self._try("")

    def confirm(self) -> None:
        if max(self._numbers()) != self.number:
            raise Busy(self.output)

    def _outlast(self, other: UPath) -> None:
        """Returns if its holder has finished or died."""
        if not (first := read_bytes(other)):
            return
        console.print(f"The output is locked. Waiting up to {LEASE_SECONDS:.0f} s to see whether that run is alive.")
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline and (now := read_bytes(other)):
            if now != first:
                raise Busy(self.output)
            time.sleep(BEAT_SECONDS / 2)

    def _beat(self) -> None:
        while not self._done.wait(BEAT_SECONDS):
            self._try(uuid.uuid4().hex)

    def _try(self, text: str) -> None:
        with suppress(OSError, BotoCoreError):  # The next beat may get through, and otherwise the lease runs out.
            self._write(text)

    def _write(self, text: str, mode: str = "overwrite") -> None:
        self.folder.fs.pipe_file(f"{self.folder.path}/{self.number}", text.encode(), mode=mode)

    def _numbers(self) -> list[int]:
        return [int(name.rpartition("/")[2]) for name in self.folder.fs.find(self.folder.path)]
