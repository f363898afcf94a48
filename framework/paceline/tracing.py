"""Watches torch's ops, and counts the bytes that tensors hold on a device whose allocator keeps no count."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

F = TypeVar("F", bound=Callable[..., Any])
# Takes the op, its args, its kwargs and its result.
OpCallback = Callable[[object, object, dict[str, Any], object], None]


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The dense tensors in nested lists, tuples and dicts. A sparse tensor gives its parts."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.sparse_coo:
            yield from _sparse_parts(value)
        elif value.layout == torch.strided and not torch.nn.parameter.is_lazy(value):
            yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def allocator_changes(profile: torch.profiler.profile) -> list[int]:
    """The bytes of each allocation, and negated of each release, that a memory profile saw, in order."""
    profiler: Any = profile.profiler
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def hidden_from_dynamo(function: F) -> F:
    """torch.compile leaves it and all that it calls alone. Unlike torch's decorator, this costs no time."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class OpWatcher:
    """Calls back after each op of the thread that starts it, and of that thread's backward passes."""

    def __init__(self) -> None:
        self._mode = _Observer()

    @property
    def running(self) -> bool:
        return self._mode.callback is not None

    def start(self, callback: OpCallback, before: Callable[[object], None] | None = None) -> None:
        # At the bottom of the stack, the watcher may start and stop out of step with a user's own modes.
        edit_mode_stack(lambda modes: [self._mode, *(mode for mode in modes if mode is not self._mode)])
        self._mode.callback, self._mode.before = callback, before

    def stop(self) -> None:
        self._mode.callback = self._mode.before = None
        remove_mode(self._mode)


class TensorMeter:
    """Follows each storage that an op creates between `start` and `stop`, until it is freed.

    It sees the calling thread's ops, backward passes included. It does not see scratch space inside an op,
    nor the buffers of compiled code that no op writes to. A failure in counting is kept in `error`, and the
    op's result is returned all the same.
    """

    def __init__(self, device: torch.device) -> None:
        self.live_bytes = 0
        self.peak_bytes = 0
        self.error: Exception | None = None
        self._device_type = device.type
        self._storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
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

    def _count(self, op: object, args: object, kwargs: dict[str, Any], result: object) -> None:
        try:
            # torch.tensor() shows its new storage as an input, and compiled code shows its buffers as `out`.
            inputs = [args, [value for key, value in kwargs.items() if key != "out"]]
            fresh = op is torch.ops.aten.lift_fresh.default
            older = set() if fresh else {id(storage) for storage in self._storages_of(inputs)}
            for storage in self._storages_of(result):
                if id(storage) in self._storages or id(storage) not in older:
                    self._follow(storage)
        except Exception as error:
            self.error = error

    def _storages_of(self, value: object) -> Iterator[torch.UntypedStorage]:
        for tensor in tensors_in(value):
            if _has_own_storage(tensor):
                storage = tensor.untyped_storage()
                if storage.device.type == self._device_type:
                    yield storage

    def _follow(self, storage: torch.UntypedStorage) -> None:
        # torch keeps one Python object for as long as the storage lives, so its id can be the key.
        key, size = id(storage), storage.nbytes()
        watcher, counted = self._storages.get(key) or (weakref.ref(storage, lambda _: self._forget(key)), 0)
        self._storages[key] = (watcher, size)
        self.live_bytes += size - counted
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._storages.pop(key)[1]


class _Observer(TorchDispatchMode):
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
    return isinstance(mode, _Observer)


def edit_mode_stack(edit: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Replace this thread's dispatch modes, from the bottom up, with `edit` of them. Returns the old ones."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    modes.reverse()
    for mode in edit(modes):
        torch._C._push_on_torch_dispatch_stack(mode)
    return modes


def remove_mode(unwanted: object) -> list[Any]:
    """Wherever it lies in the stack. Returns the modes as they were."""
    return edit_mode_stack(lambda modes: [mode for mode in modes if mode is not unwanted])


def _has_own_storage(tensor: torch.Tensor) -> bool:
    """False for the wrappers of torch.func, and for subclasses that keep their data elsewhere."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and torch._C._has_storage(tensor)


def _sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # The public accessors refuse a tensor that is not coalesced, such as an embedding's gradient.
    return tensor._indices(), tensor._values()
