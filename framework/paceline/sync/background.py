"""Where transfers run: in the caller's way, or beside training, on a thread or on a side stream."""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist

from paceline.distributed.world import World

Job = Callable[[], None]


@contextlib.contextmanager
def transferring(world: World) -> Iterator[None]:
    """A transfer cannot go on from halfway, so an error in one ends the run even if it is caught."""
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(world.device.type, enabled=False):
            yield
    except dist.DistBackendError as error:
        cause = world.watch.explain(error)
        world.fail(cause)
        raise cause from None
    except BaseException as error:
        world.fail(error)
        raise


class Background(ABC):
    """Jobs run in order, after all that the caller has done so far.

    Until `wait` returns, the caller keeps their tensors alive, and leaves them and the transport alone.
    """

    def __init__(self, world: World) -> None:
        self._world = world

    @abstractmethod
    def submit(self, job: Job) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """What the caller does from here on comes after the jobs."""

    @abstractmethod
    def close(self) -> None: ...


class Threaded(Background):
    """For tensors on the host. A job that fails ends the run at once, so that no rank waits for it."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._pool = ThreadPoolExecutor(1, "paceline-sync")
        self._jobs: deque[Future[None]] = deque()

    def submit(self, job: Job) -> None:
        self._jobs.append(self._pool.submit(self._run, job))

    def wait(self) -> None:
        while self._jobs:
            self._jobs.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _run(self, job: Job) -> None:
        with transferring(self._world):
            self._world.check()
            job()


class SideStream(Background):
    """For tensors on the GPU. The host only queues work, and never waits for it.

    No tensor needs `record_stream`. The allocator reuses a block only on the stream that made it, and each
    stream waits for the other before it next allocates after such a block is freed: the caller's in `wait`,
    and this one in `submit`. A collective is ordered after the current stream, and `Work.wait` orders that
    stream after it. NCCL runs one communicator's collectives in the order of their calls on any streams,
    so a user's own call queues behind a job's.
    """

    def __init__(self, world: World) -> None:
        super().__init__(world)
        # With priority, a transfer's small kernels do not queue behind all of a step's.
        self._stream = torch.cuda.Stream(world.device, priority=-1)
        self._is_busy = False

    def submit(self, job: Job) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._world.device))
        self._is_busy = True
        with transferring(self._world), torch.cuda.stream(self._stream):
            job()

    def wait(self) -> None:
        if self._is_busy:
            torch.cuda.current_stream(self._world.device).wait_stream(self._stream)
            self._is_busy = False

    def close(self) -> None:
        # The device may be broken, and nothing here may hide the first error.
        with contextlib.suppress(RuntimeError):
            self.wait()


def open_background(world: World, device: torch.device) -> Background:
    return SideStream(world) if device.type == "cuda" else Threaded(world)
