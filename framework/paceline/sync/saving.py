"""A controller's part of a checkpoint, and taking it back."""

from collections.abc import Callable, Mapping
from typing import Any

from paceline.sync.controller import Controller
from paceline.sync.stored import restore_shards, shards_state


def sync_state(controller: Controller) -> dict[str, Any]:
    """All ranks call it together. NaN ends the run here, so that it never displaces a good checkpoint."""
    world, replica, lockstep = controller.world, controller.replica, controller.lockstep
    controller.journal.flush(wait=True)
    with controller.together():
        replica.refresh()
        if controller.syncs_at_all:
            controller.require_finite()
            controller.mixer.require_finite([controller.clock.steps] * world.size)
        return {
            "clock": controller.clock.state(),
            "replica": replica.state(),
            "shards": shards_state(controller.shards, replica, world.rank),
            "period": controller.period.state(),
            "turns": controller.compressor.turns if controller.compressor else 0,
            "buckets": controller.gradients.state(),
            "syncs": controller.syncs,
            "sync_seconds": controller.journal.seconds,
            "work": controller.work,
            "is_settled": controller.is_settled,
            "behind": controller.meetings.behind,
            "steady": controller.meetings.steady.state(),
            "lender": controller.lender.state(),
            "owes_buffers": controller.owes_buffers,
            "has_synced_gradients": lockstep.has_synced,
            **controller.own_state(),
        }


def restore_sync(
    controller: Controller, state: Mapping[str, Any], saved_by: Callable[[int], Any], ranks: int
) -> None:
    """After the model's own state. `saved_by(rank)` is the `sync_state` of each of `ranks` ranks."""
    replica, lockstep = controller.replica, controller.lockstep
    controller.clock.restore(state["clock"])
    replica.restore(state["replica"])
    controller.syncs, controller.journal.seconds = state["syncs"], state["sync_seconds"]
    controller.work, controller.is_settled = state["work"], state["is_settled"]
    controller.meetings.behind, lockstep.has_synced = set(state["behind"]), state["has_synced_gradients"]
    # The first release saved none of these three.
    controller.owes_buffers = state.get("owes_buffers", False)
    controller.meetings.steady.forget()
    if "steady" in state and ranks == controller.world.size:
        controller.meetings.steady.restore(state["steady"])
        controller.lender.restore(state["lender"])
    with controller.together():
        # The earliest checkpoints have neither buckets nor a period.
        controller.gradients.restore(state.get("buckets", ()))
        controller.period.restore(state.get("period", controller.period.state()))
        if controller.compressor:
            controller.compressor.turns = state["turns"]
        if controller.shards.is_needed:
            order = sorted(range(ranks), key=lambda rank: rank != controller.world.rank)
            restore_shards(controller.shards, replica, lambda rank: saved_by(rank)["shards"], order)
    controller.restore_own(state)
