"""Records how each tensor of a forward pass was made, so that autograd need not hold it.

The tape works below autocast and autograd, so module code never runs twice. Any choice of tensors to drop
gives the same gradients. Where the tape is in doubt, it keeps the tensor.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from paceline._torch import (
    UnwrappedDispatchMode,
    base_of,
    edit_mode_stack,
    has_storage,
    hidden_from_dynamo,
    remove_mode,
    stream_of,
    version_of,
)
from paceline.recompute import ops
from paceline.recompute.ops import OpKind
from paceline.recompute.replay import outputs_in, recompute
from paceline.recompute.values import (
    Recipe,
    Value,
    ValueTable,
    View,
    alias_of,
    checksum_of,
    checksum_of_elements,
    empty_alias_of,
    flat_view,
    is_external,
    is_plain_dense,
    is_wrapper,
)

# An input that cannot be made again is pinned if the output is this many times larger.
_PIN_RATIO = 8


class Policy:
    """Decides what a tape drops, and is told what happens on it. This base class keeps everything."""

    # Whether each tensor's checksum is compared at every use, which finds writes that bypass torch.
    checks = False

    def may_replay(self, number: int, kind: OpKind, args: Any) -> bool:
        """Return whether an op gets a recipe. The tape asks once for each op on the allow-list, in order."""
        return True

    def on_record(self, recipe: Recipe) -> Sequence[int]:
        """Return the positions of the outputs to drop, for an op that has just run and has a recipe."""
        return ()

    def run(self, op: Any, kind: OpKind, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op for the first time. Every op but a view comes through here."""
        return op(*args, **kwargs)

    def replay(self, recipe: Recipe, call: Callable[[], Any]) -> Any:
        """Run a recipe again, by calling `call`."""
        return call()

    def on_mismatch(self, recipe: Recipe) -> None:
        """Called when a replay gives another result from the same inputs. Backward goes on with that."""

    def on_save(self, value: Value) -> None:
        """Called when autograd saves the value."""

    def on_unpack(self, value: Value) -> None:
        """Called when backward asks for the value, before any replay."""

    def on_release(self, value: Value) -> None:
        """Called when autograd lets go of one save of the value."""

    def on_overwrite(self, value: Value, is_seen: bool) -> None:
        """Called when a write ends the value. `is_seen` is false if the write bypassed torch's ops."""


class StatisticPlaceholder(NamedTuple):
    """Stands for BatchNorm's running mean or variance, which a replay must not update again."""

    shape: torch.Size
    dtype: torch.dtype


class SavedHandle:
    """What autograd holds in place of a saved tensor.

    With a `view`, the data is a value on the tape, and `alias` only shares the tensor's version counter.
    Without one, `alias` is the tensor.
    """

    __slots__ = ("__weakref__", "alias", "tape", "version", "view")

    def __init__(self, tape: "Tape", alias: Tensor, view: View | None) -> None:
        self.tape, self.alias, self.view = tape, alias, view
        self.version = None if alias.is_inference() else version_of(alias)

    @hidden_from_dynamo
    def __del__(self) -> None:
        self.release()

    def release(self) -> None:
        """End this handle's use of its value."""
        if (view := self.view) is not None:
            self.view = None
            view.value.is_stale |= version_of(self.alias) != self.version
            self.tape.release(view.value)

    def materialize(self, storage: UntypedStorage) -> None:
        """Hold the tensor itself from now on, as autograd would without a tape."""
        if self.view is not None:
            self.alias.data = self.view.on(storage)
            self.release()


class _UnsupportedArgument(Exception):
    """Raised for an argument that a recipe cannot describe."""


class Tape(UnwrappedDispatchMode):
    """A dispatch mode that stores a recipe for each replayable op, and replaces saved tensors by handles.

    From `install` until `close` it follows every write. It stores recipes only inside `recording`.
    """

    def __init__(self, device: torch.device, policy: Policy) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.policy, self.table = device, policy, ValueTable()
        self.saves = 0
        self.has_gone_backward = False
        self._recordings = self._ops = 0
        self._stream = stream_of(device)
        self._dropped: list[Value] = []
        # Each device has a thread of its own in backward.
        self._lock = threading.RLock()

    def install(self, above: Callable[[Any], bool]) -> None:
        """Insert the tape above the modes for which `above` is true, and below those that may end first."""

        def inserted(modes: list[Any]) -> list[Any]:
            depth = max((index + 1 for index, mode in enumerate(modes) if above(mode)), default=0)
            return [*modes[:depth], self, *modes[depth:]]

        edit_mode_stack(inserted)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Store recipes, and take over autograd's saved tensors, for a forward pass."""
        self._recordings += 1
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._recordings -= 1
            dropped, self._dropped = self._dropped, []
            self.table.release(*dropped)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Let ops run at full speed. A write then goes unseen, but its version makes a replay fail."""
        modes = remove_mode(self)
        try:
            yield
        finally:
            edit_mode_stack(lambda _: modes)

    @property
    def is_recording(self) -> bool:
        return self._recordings > 0

    def saved_bytes(self) -> int:
        """Return the bytes of the values that autograd still needs, whether held or absent."""
        return sum(value.nbytes for value in self.table.values if _saves_of(value)) if self.saves else 0

    def close(self, has_failed: bool = False) -> None:
        """Remove the tape. A graph that is still alive gets its tensors back, as later writes go unseen."""
        try:
            for value in list(self.table.values) if self.saves and not has_failed else ():
                if saves := _saves_of(value):
                    storage = self._storage_of(value)
                    for saved in saves:
                        saved.materialize(storage)
        finally:
            remove_mode(self)
            self.table.clear()
            # Handles may outlive the pass, and must not keep its policy alive or call it.
            self.policy = Policy()

    def release(self, value: Value) -> None:
        """Note that autograd has let go of one handle of the value."""
        with self._lock:
            self.saves -= 1
            self.policy.on_release(value)
            self.table.release(value)

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(is_wrapper, types)):
            return NotImplemented  # The subclass runs the op, and the tape sees what that does.
        kind, kwargs = ops.kind_of(func), kwargs or {}
        if kind.is_view:
            return kind.call(*args, **kwargs)
        # Gradients are off inside a custom autograd function, where raw kernels are likely.
        is_noted = self._recordings and kind.is_replayable and torch.is_grad_enabled()
        recipe = self._recipe_for(func, kind, args, kwargs) if is_noted else None
        if kind.written or kind.is_batch_norm:
            for tensor in ops.written_by(kind, args, kwargs):
                if has_storage(tensor):
                    self._retire(tensor.untyped_storage(), is_seen=True)
        result = self.policy.run(func, kind, args, kwargs)
        if recipe is not None:
            self._record(recipe, outputs_in(result))
        elif kind.written and kind.name.startswith("_foreach_"):
            # These count their writes inside the kernel, where a dispatch mode has switched that off.
            torch.autograd.graph.increment_version(ops.written_by(kind, args, kwargs))
        return result

    def _recipe_for(self, op: Any, kind: OpKind, args: Any, kwargs: dict[str, Any]) -> Recipe | None:
        """Return a recipe for a call that is about to run, or None if it could not be replayed exactly."""
        recipe = Recipe(self._ops, op, kind)
        self._ops += 1
        if not self.policy.may_replay(recipe.number, kind, args) or not self._is_on_own_stream():
            return None
        if kind.is_tunable:
            if not ops.is_repeatable(kind, args):
                return None
            recipe.settings = ops.backend_settings(self.device)
        if ops.updates_statistics(kind, args):
            statistics = [
                None if each is None else StatisticPlaceholder(each.shape, each.dtype) for each in args[3:5]
            ]
            args = (*args[:3], *statistics, *args[5:])
        try:
            recipe.args = [self._describe(each, recipe.inputs) for each in args]
            recipe.kwargs = {name: self._describe(each, recipe.inputs) for name, each in kwargs.items()}
        except _UnsupportedArgument:
            return None
        if kind.is_fill and args[0].nbytes == recipe.inputs[0].nbytes and 0 not in args[0].stride():
            del recipe.inputs[0]
        elif kind.written:
            recipe.reads_target = True
            if recipe.inputs[0].recipe is None:
                return None
        if kind.is_random:
            generator = ops.generator_of(kwargs, self.device)
            recipe.generator = (generator, generator.get_state())
        return recipe

    def _describe(self, argument: Any, inputs: list[Value]) -> Any:
        """Return the argument with a view in place of each tensor, and add their values to `inputs`."""
        if type(argument) in (list, tuple):
            return [each if type(each) is int else self._describe(each, inputs) for each in argument]
        if not isinstance(argument, Tensor):
            return argument
        is_here = argument.device == self.device or (argument.dim() == 0 and argument.is_cpu)
        if not (is_here and is_plain_dense(argument)):
            raise _UnsupportedArgument
        storage = argument.untyped_storage()
        inputs.append(value := self._value_in(argument, storage))
        # NumPy may refill its buffer before backward. Weights that are mapped from a file look the same.
        if value.recipe is None and is_external(storage) and not value.is_parameter():
            raise _UnsupportedArgument
        # If a replay differs, this shows whether the input is to blame.
        if self.policy.checks and value.checksum is None:
            value.checksum = checksum_of(storage, value.device)
        return View(value, argument)

    def _value_in(self, tensor: Tensor, storage: UntypedStorage) -> Value:
        """Return the tensor's present value, which is new if the storage is unknown or has changed."""
        value = self.table.find(storage)
        if value is not None and self._may_have_changed(value, tensor, storage):
            self._retire(storage, is_seen=False)
            value = None
        if value is None:
            value = self.table.add(storage, tensor.device, version_of(tensor))
        if value.version_source is None and version_of(tensor) == value.version:
            value.version_source = weakref.ref(tensor if (base := base_of(tensor)) is None else base)
        return value

    def _may_have_changed(self, value: Value, tensor: Tensor, storage: UntypedStorage) -> bool:
        if value.recipe is None:
            if value.was_written_unseen():
                return True
        elif version_of(tensor) != value.version or is_external(storage):
            return True
        return value.checksum is not None and value.checksum != checksum_of(storage, value.device)

    def _retire(self, storage: UntypedStorage, is_seen: bool) -> None:
        """End the value in a storage that is written to. What autograd saved of it shows the new content.

        That is as without a tape. `is_seen` is false if the write has happened already, outside torch's ops.
        """
        if (value := self.table.find(storage)) is None:
            return
        with self._lock:
            self.policy.on_overwrite(value, is_seen)
            for saved in _saves_of(value):
                saved.materialize(storage)
            self.table.vacate(value, storage)

    def _record(self, recipe: Recipe, outputs: Sequence[Any]) -> None:
        """Add a recipe's outputs to the table, and drop those that the policy names."""
        table, checks = self.table, self.policy.checks
        for tensor in outputs:
            value = None
            if isinstance(tensor, Tensor) and tensor.layout is torch.strided and tensor.device == self.device:
                storage = tensor.untyped_storage()
                # A known storage is an input's, of which the op has given a view without saying so.
                if table.find(storage) is None:
                    # Autograd counts a write after the op has returned.
                    value = table.add(storage, self.device, version_of(tensor) + bool(recipe.kind.written))
                    value.recipe = recipe
                    value.checksum = checksum_of(storage, self.device) if checks else None
            recipe.outputs.append(value)
        if recipe.outputs[0] is not None:
            self._pin_small_inputs(recipe, recipe.outputs[0].nbytes)
            if checks and not recipe.kind.written:
                recipe.result_checksum = checksum_of_elements(outputs[0])
        for position in self.policy.on_record(recipe):
            if position < len(recipe.outputs) and (value := recipe.outputs[position]) is not None:
                # This use keeps the inputs available until the value has been saved.
                table.acquire(value)
                if table.evict(value):
                    self._dropped.append(value)
                else:
                    table.release(value)

    def _pin_small_inputs(self, recipe: Recipe, output_bytes: int) -> None:
        """Keep alive the small inputs that cannot be recomputed, so that the output can be evicted later."""
        for value in recipe.inputs:
            is_small = value.recipe is None and value.nbytes * _PIN_RATIO <= output_bytes
            if is_small and not value.is_parameter() and (storage := value.live_storage()) is not None:
                recipe.pins.append(flat_view(storage, value.device))

    def _release_saved_drops(self) -> None:
        """Release the tape's own use of each dropped value that has been saved since.

        A backward pass inside the forward pass has to be able to free what it replays.
        """
        in_use = [value for value in self._dropped if value.uses > 1]
        self._dropped = [value for value in self._dropped if value.uses == 1]
        self.table.release(*in_use)

    def _is_on_own_stream(self) -> bool:
        """Return whether the current CUDA stream is the one on which the tape began.

        Autograd orders streams for the tensors that it holds, and would not for a replay.
        """
        return stream_of(self.device) == self._stream

    @hidden_from_dynamo
    def _pack(self, tensor: Tensor) -> SavedHandle:
        """Turn a tensor that autograd saves into a handle."""
        value = self.table.find(tensor.untyped_storage()) if is_plain_dense(tensor) else None
        if (
            value
            and value.recipe
            and self._is_on_own_stream()
            and self._value_in(tensor, tensor.untyped_storage()) is value
        ):
            saved = SavedHandle(self, empty_alias_of(tensor), View(value, tensor))
            value.saves.append(weakref.ref(saved))
            self.saves += 1
            self.table.acquire(value)
            self.policy.on_save(value)
            return saved
        # An op's own output would keep its graph alive for ever.
        return SavedHandle(self, tensor if tensor.grad_fn is None else alias_of(tensor), None)

    @hidden_from_dynamo
    def _unpack(self, saved: SavedHandle) -> Tensor:
        """Turn a handle back into its tensor, recomputing the value if it is absent."""
        self.has_gone_backward = True
        if saved.version is not None and version_of(saved.alias) != saved.version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace "
                f"operation: it is at version {version_of(saved.alias)}, and was saved at {saved.version}. "
                "Use torch.autograd.set_detect_anomaly(True) to find the op that saved it."
            )
        with self._lock:
            if (view := saved.view) is None:
                return saved.alias
            if self._dropped:
                self._release_saved_drops()
            self.policy.on_unpack(view.value)
            tensor = alias_of(saved.alias)
            tensor.data = view.on(self._storage_of(view.value))
            return tensor

    def _storage_of(self, value: Value) -> UntypedStorage:
        if value.storage is None:
            with self.suspended():
                recompute(value, self.table, self.policy)
        assert value.storage is not None
        return value.storage


def _saves_of(value: Value) -> list[SavedHandle]:
    """Return the live handles that use the value."""
    return [saved for each in value.saves if (saved := each()) is not None and saved.view is not None]
