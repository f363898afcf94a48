"""Runs transfers: blocking the caller, or beside training on a thread or a side stream."""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist

from paceline.distributed.worker import Worker

Transfer = Callable[[], None]


@contextlib.contextmanager
def transferring(worker: Worker) -> Iterator[None]:
    """Enter the context for every use of a transport: no autograd, no autocast, and no second chance.

    A transfer cannot go on from halfway, so an error in one ends the run even if the script catches it.
    """
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(worker.device.type, enabled=False):
            yield
    except dist.DistBackendError as error:
        cause = worker.heartbeat.explain(error)
        worker.fail(cause)
        raise cause from None
    except BaseException as error:
        worker.fail(error)
        raise


class CommExecutor(ABC):
    """Runs transfers beside training, in order, each after all that the caller has done so far.

    Until `wait` returns, the caller keeps their tensors alive, and leaves them and the transport alone.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    @abstractmethod
    def submit(self, transfer: Transfer) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """Order what the caller does from here on after the transfers."""

    @abstractmethod
    def close(self) -> None: ...


class ThreadExecutor(CommExecutor):
    """Runs host transfers on a thread. One that fails ends the run at once, so that no rank waits for it."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._pool = ThreadPoolExecutor(1, "paceline-sync")
        self._transfers: deque[Future[None]] = deque()

    def submit(self, transfer: Transfer) -> None:
        self._transfers.append(self._pool.submit(self._run, transfer))

    def wait(self) -> None:
        while self._transfers:
            self._transfers.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _run(self, transfer: Transfer) -> None:
        with transferring(self._worker):
            self._worker.check()
            transfer()


class StreamExecutor(CommExecutor):
    """Queues GPU transfers on a side stream. The host never waits for them.

    No tensor needs `record_stream`. The allocator reuses a block only on the stream that made it, and each
    stream waits for the other before it next allocates after such a block is freed: the caller's in `wait`,
    and this one in `submit`. A collective is ordered after the current stream, and `Work.wait` orders that
    stream after it. NCCL runs one communicator's collectives in the order of their calls on any streams,
    so a user's own call queues behind a transfer's.
    """

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        # With priority, a transfer's small kernels do not queue behind all of a step's.
        self._stream = torch.cuda.Stream(worker.device, priority=-1)
        self._is_busy = False

    def submit(self, transfer: Transfer) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._worker.device))
        self._is_busy = True
        with transferring(self._worker), torch.cuda.stream(self._stream):
            transfer()

    def wait(self) -> None:
        if self._is_busy:
            torch.cuda.current_stream(self._worker.device).wait_stream(self._stream)
            self._is_busy = False

    def close(self) -> None:
        # The device may be broken, and nothing here may hide the first error.
        with contextlib.suppress(RuntimeError):
            self.wait()


def open_executor(worker: Worker, device: torch.device) -> CommExecutor:
    return StreamExecutor(worker) if device.type == "cuda" else ThreadExecutor(worker)
