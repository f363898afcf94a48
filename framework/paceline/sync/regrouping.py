"""Resuming from the model that a closing sync of the saved ranks would have left."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paceline.checkpoint.tree import Stored
from paceline.sync.asynchronous import AsyncController
from paceline.sync.controller import Controller
from paceline.sync.mixer import Shares
from paceline.sync.overlap import OverlappedController
from paceline.sync.stored import blend, runs_of

# Something that each saved rank has stored.
States = Sequence[Mapping[str, Any]]
# It gets a tensor's name, and returns each saved rank's copy, or none.
StoredWeights = Callable[[str], list[Stored]]


def regroup(controller: Controller, states: States, weights: StoredWeights) -> None:
    """After `restore_sync`. All ranks call it together."""
    replica, lockstep, work = controller.replica, controller.lockstep, [state["work"] for state in states]
    # Until the sync that ends the warm-up has run, the centre is still where the run began.
    is_gradient_phase = controller.is_gradient_phase(controller.clock.position - any(work))
    is_weighted = any(work) and (controller.rule.weighs_work() or is_gradient_phase)
    shares = [float(own) if is_weighted else 1.0 for own in work]
    shares = [0.0 if rank in controller.meetings.behind else share for rank, share in enumerate(shares)]
    shares = shares if any(shares) else [1.0] * len(shares)
    with controller.together():
        for name, tensor in (replica.trained | replica.averaged).items() if controller.syncs_at_all else ():
            if stored := weights(name):
                blend(tensor, stored, shares)
        if isinstance(controller, AsyncController):
            controller.go_on_from_centre()
        else:
            owed: Shares | None = [[1.0] * controller.world.size] if any(work) else None
            if isinstance(controller, OverlappedController):
                owed = _blend_fragments(controller, states, shares, weights)
            _go_on_from_mean(controller, owed, is_gradient_phase, len(states))
    controller.work, controller.meetings.behind, lockstep.has_synced = 0, set(), False


def _go_on_from_mean(
    controller: Controller, owed: Shares | None, is_gradient_phase: bool, ranks: int
) -> None:
    """`owed` is for the step of the rule that the mean of that many ranks has yet to take."""
    if is_gradient_phase:
        controller.anchor()
    elif controller.shards.has_bases:
        controller.shards.rebase()
    if owed and controller.syncs_at_all and not is_gradient_phase:
        size = controller.world.size
        controller.mixer.apply_rule([1.0] * size, owed, [controller.clock.steps] * size, ranks)
    if controller.centre_is_consensus():
        controller.adopt_centre()


def _blend_fragments(
    controller: OverlappedController, states: States, shares: Sequence[float], weights: StoredWeights
) -> Shares | None:
    """Each fragment has work of its own since it last left. The result says which are owed a step."""
    size, steps, owed = controller.world.size, [state["clock"]["steps"] for state in states], []
    for fragment in range(controller.fragments):
        work = controller.work_on(fragment, steps)
        owed.append([1.0] * size if any(work) else None)
        # Until a fragment has left, the mean of the whole model holds for each.
        if controller.is_apart:
            own = work if any(work) and controller.rule.weighs_work() else shares
            _blend_fragment(controller, fragment, [state["overlap"] for state in states], own, weights)
    controller.start_afresh([controller.clock.steps] * size)
    return owed if any(owed) else None


def _blend_fragment(
    controller: OverlappedController,
    fragment: int,
    saved: States,
    shares: Sequence[float],
    weights: StoredWeights,
) -> None:
    """Take the mean of what the ranks would hold after their merges. Some may have merged already."""
    rule, replica, flight = controller.rule, controller.replica, controller.flight
    portions, pull = controller.shards.portions(fragment), rule.pull(len(saved))
    waiting = [rank for rank, own in enumerate(saved) if own["away"] and own["away"][0] == fragment]
    kept = [share * (flight.kept_share(pull) if rank in waiting else 1) for rank, share in enumerate(shares)]
    for runs in runs_of(flight.contents(fragment, portions)[0], replica) if any(kept) else ():
        for name, first, count in runs:
            if stored := weights(name):
                blend(replica.trained[name], stored, kept, range(first, first + count))
    # Each rank has a move of its own, but all hold the same goal.
    for ranks in [[rank] for rank in waiting] if rule.merge_share() is None else [waiting]:
        if ranks:
            controller.read_flight(fragment, saved[ranks[0]]["contents"])
            flight.merge(fragment, portions, pull * sum(shares[rank] for rank in ranks) / sum(shares))
