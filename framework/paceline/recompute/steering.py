"""What a tape asks and tells whatever decides for it."""

from collections.abc import Callable, Sequence
from typing import Any

from paceline.recompute.ops import Kind
from paceline.recompute.values import Recipe, Value


class Steering:
    """What decides for a tape, and is told what happens on it. This one keeps everything."""

    # Whether each tensor's bits are compared at every use, which finds writes that bypass torch.
    checks = False

    def may_replay(self, number: int, kind: Kind, args: Any) -> bool:
        """Asked once for each op on the allow-list, in order."""
        return True

    def recorded(self, recipe: Recipe) -> Sequence[int]:
        """The positions of the outputs to drop."""
        return ()

    def run(self, op: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def replay(self, recipe: Recipe, call: Callable[[], Any]) -> Any:
        return call()

    def varied(self, recipe: Recipe) -> None:
        """Its replay has given another result from the same inputs, and backward goes on with that."""

    def saved(self, value: Value) -> None:
        pass

    def asked_for(self, value: Value) -> None:
        pass

    def released(self, value: Value) -> None:
        pass

    def overwritten(self, value: Value, is_seen: bool) -> None:
        pass
