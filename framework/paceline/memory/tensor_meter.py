"""Watches torch's ops, and counts the bytes that tensors hold on a device whose allocator keeps no count."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from paceline._torch import TorchDispatchMode, edit_mode_stack, has_own_storage, remove_mode
from paceline.tensors import tensors_in

# Takes the op, its args, its kwargs and its result.
OpCallback = Callable[[object, object, dict[str, Any], object], None]
_FSDP_COPY_OUT = "fsdp.split_with_sizes_copy.default"


def allocator_changes(profile: torch.profiler.profile) -> list[int]:
    """Return the bytes of each allocation that a memory profile saw, in order. A release is negative."""
    profiler: Any = profile.profiler
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


class OpWatcher:
    """Calls back after each op of the thread that starts it, and of that thread's backward passes."""

    def __init__(self) -> None:
        self._mode = _WatcherMode()

    @property
    def running(self) -> bool:
        return self._mode.callback is not None

    def start(self, callback: OpCallback, before: Callable[[object], None] | None = None) -> None:
        """Call `callback` after each op, and `before` ahead of it."""
        # At the bottom of the stack, the watcher may start and stop out of step with a user's own modes.
        edit_mode_stack(lambda modes: [self._mode, *(mode for mode in modes if mode is not self._mode)])
        self._mode.callback, self._mode.before = callback, before

    def stop(self) -> None:
        self._mode.callback = self._mode.before = None
        remove_mode(self._mode)


class TensorMeter:
    """Counts each storage that an op creates between `start` and `stop`, until it is freed.

    The meter sees the calling thread's ops, backward passes included. It does not see scratch space inside an
    op, nor the buffers of compiled code that no op writes to. A failure in counting is kept in `error`, and
    the op's result is returned all the same.
    """

    def __init__(self, device: torch.device) -> None:
        self.live_bytes = 0
        self.peak_bytes = 0
        self.error: Exception | None = None
        self._device_type = device.type
        self._storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        # The ids of the storages that FSDP has gathered parameters into. It empties them with no op.
        self._gathered: set[int] = set()
        self._ops = OpWatcher()

    @property
    def running(self) -> bool:
        return self._ops.running

    def start(self) -> None:
        self._ops.start(self._count)

    def stop(self) -> None:
        """Stop seeing ops. Storages that are freed later still leave `live_bytes`."""
        self._ops.stop()

    def include(self, tensors: Iterable[torch.Tensor]) -> None:
        """Count tensors that were made while the meter was not running."""
        for storage in self._storages_of(list(tensors)):
            self._follow(storage)

    def live_bytes_beside(self, others: Iterable["TensorMeter"]) -> int:
        """Return `live_bytes` without the storages that `others` count too, such as a reused `out` buffer."""
        shared = set().union(*(other._storages.copy() for other in others))
        return sum(size for key, (_, size) in self._storages.copy().items() if key not in shared)

    def _count(self, op: object, args: object, kwargs: dict[str, Any], result: object) -> None:
        try:
            if self._gathered or "out" in kwargs:
                self._follow_gathered(op, kwargs)
            older: set[int] | None = None
            for storage in self._storages_of(result):
                if id(storage) not in self._storages:
                    older = self._older_storages(op, args, kwargs) if older is None else older
                    if id(storage) in older:
                        continue
                self._follow(storage)
        except Exception as error:
            self.error = error

    def _follow_gathered(self, op: object, kwargs: dict[str, Any]) -> None:
        for key in list(self._gathered):
            storage = self._storages[key][0]() if key in self._storages else None
            if storage is None or not storage.nbytes():
                self._gathered.remove(key)
                if storage is not None:
                    self._forget(key)
        for storage in self._storages_of(kwargs["out"]) if str(op) == _FSDP_COPY_OUT else ():
            self._follow(storage)
            self._gathered.add(id(storage))

    def _older_storages(self, op: object, args: object, kwargs: dict[str, Any]) -> set[int]:
        """Return the ids of the storages that an op was given, and so has not made."""
        # torch.tensor() shows its new storage as an input, and compiled code shows its buffers as `out`.
        if op is torch.ops.aten.lift_fresh.default:
            return set()
        inputs = [args, [value for key, value in kwargs.items() if key != "out"]] if kwargs else args
        return set(map(id, self._storages_of(inputs)))

    def _storages_of(self, value: object) -> Iterator[torch.UntypedStorage]:
        for tensor in tensors_in(value):
            if has_own_storage(tensor):
                storage = tensor.untyped_storage()
                if storage.device.type == self._device_type:
                    yield storage

    def _follow(self, storage: torch.UntypedStorage) -> None:
        # torch keeps one Python object for as long as the storage lives, so its id can be the key.
        key, size = id(storage), storage.nbytes()
        reference, counted = self._storages.get(key) or (weakref.ref(storage, lambda _: self._forget(key)), 0)
        self._storages[key] = (reference, size)
        self.live_bytes += size - counted
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._storages.pop(key)[1]


class _WatcherMode(TorchDispatchMode):
    """Runs each op unchanged, and then shows it to `callback`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.callback: OpCallback | None = None
        self.before: Callable[[object], None] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise torch.compile gives up on every function that it first meets under this mode.
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.before is not None:
            self.before(func)
        result = func(*args, **kwargs)
        if self.callback is not None:
            self.callback(func, args, kwargs, result)
        return result


def is_watcher(mode: object) -> bool:
    """Return whether a dispatch mode belongs to an `OpWatcher`."""
    return isinstance(mode, _WatcherMode)
