"""Settles a run's `auto` sizes: which ranks search, what they agree on, and where the answer is kept."""

import hashlib
import logging
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from paceline.autotune.calibration import Calibration
from paceline.autotune.calibrator import LARGE
from paceline.autotune.finder import BatchSearch, BudgetSearch, usable_bytes
from paceline.autotune.trial import NO_COMMAND, Trial, TrialFailed, run_trial
from paceline.checkpoint.store import Manifest
from paceline.data.sharding import DataConfig
from paceline.distributed.device import identify, total_bytes_of
from paceline.distributed.group import Group
from paceline.errors import ConfigError, PacelineError
from paceline.memory.config import MemoryConfig
from paceline.memory.nvml import Card
from paceline.records.folder import SIZES_FILE, TRIALS_LOG, write_json
from paceline.records.schema import read_record
from paceline.records.summary import Baseline
from paceline.settings import AUTO, format_bytes
from paceline.sync.footprint import bucket_bytes, communicator_bytes, sync_bytes
from paceline.sync.rules import SyncRule, is_balanced

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_GUESS = 32
# Under sync.balance, a rank takes the answer of one that has at most this much less room.
_ALIKE_ROOM = 0.95
# A trial on CPU may pass the limit this far, so that it shows how much it needs.
_OVERSHOOT = 1.5
# These may change on a restart without changing what fits.
_UNRELATED_KEYS = ("run_dir", "timeout_s", "stop.", "checkpoint.", "memory.baseline")


@dataclass(frozen=True)
class Sizes:
    """What sizes.json holds. `settings` is a digest of the config for which they were found."""

    batch_size: int
    micro_batch_size: int | None
    trials: int = 0
    settings: str = ""
    predicted_peak_bytes: int | None = None
    method: str | None = None
    # Under sync.balance, the most examples that each rank has room for at once.
    limits: list[int] | None = None

    def micro_batch_size_of(self, rank: int) -> int | None:
        return self.micro_batch_size and (self.limits[rank] if self.limits else self.micro_batch_size)


class BatchSizer:
    """Turns `auto` sizes into numbers that all ranks share.

    For each kind of device, the rank with the least room searches. The smallest answer wins. Under
    `sync.balance`, ranks with other room count as another kind, and each keeps the answer of its kind.
    """

    def __init__(
        self, world: Group, command: Sequence[str] | None, run_dir: Path, memory: MemoryConfig, rule: SyncRule
    ) -> None:
        self._world, self._command, self._dir = world, command, run_dir
        self._memory, self._rule = memory, rule
        self._is_balanced = is_balanced(rule, world.size)
        self._trials = 0

    def sizes_for(self, data: DataConfig, saved: Manifest | None, settings: Mapping[str, Any]) -> Sizes:
        """Return the sizes. A resumed run keeps its batch size, and the other saved sizes that still hold."""
        micro_size = data.micro_batch_size
        if saved is None:
            return self._settle(data.batch_size, micro_size, settings)
        was_found = micro_size == AUTO == saved.settings["data.micro_batch_size"]
        limits = saved.limits if saved.limits and len(saved.limits) == self._world.size else None
        if self._is_balanced and AUTO in (data.batch_size, micro_size):
            if limits and (was_found or micro_size != AUTO):
                return Sizes(saved.batch_size, None if micro_size is None else min(limits), limits=limits)
            asked = saved.batch_size if micro_size == AUTO else AUTO
            return replace(self._settle(asked, micro_size, settings), batch_size=saved.batch_size)
        return self._settle(saved.batch_size, saved.micro_batch_size if was_found else micro_size, settings)

    def _settle(self, batch_size: Any, micro_batch_size: Any, settings: Mapping[str, Any]) -> Sizes:
        """Return the sizes, from sizes.json if the settings are unchanged. Every rank has to call this."""
        if AUTO not in (batch_size, micro_batch_size):
            return Sizes(batch_size, micro_batch_size)
        world, path = self._world, self._dir / SIZES_FILE
        key = "data.batch_size" if batch_size == AUTO else "data.micro_batch_size"
        # Under overlap, the period sets the size of a fragment.
        unrelated = (*_UNRELATED_KEYS, *(() if self._rule.overlap_steps else ["sync.every"]))
        related = [item for item in settings.items() if not item[0].startswith(unrelated)]
        digest = hashlib.blake2b(repr(related).encode(), digest_size=8).hexdigest()
        saved = world.broadcast(read_record(Sizes, path) if world.rank == 0 and path.exists() else None)
        if saved and saved.settings == digest and (not saved.limits or len(saved.limits) == world.size):
            self._announce(f"{key}=auto keeps the answer in {path}.", from_any_rank=False)
            return replace(saved, trials=0)
        if world.device.type == "cpu" and self._memory.limit is None and self._memory.budget is None:
            raise ConfigError(f"{key}=auto needs a limit on CPU. Set one, such as memory.limit=8GiB.")
        if self._command is None:
            raise ConfigError(f"{key}=auto needs trials, but {NO_COMMAND}. Give a number.")
        kind, capacity_bytes = self._capacity()
        searchers = _searchers(world.all_gather((kind, capacity_bytes or 0)), self._is_balanced)
        own = None
        if world.rank in searchers:
            own = self._search(None if batch_size == AUTO else batch_size, capacity_bytes)
        found_by = world.all_gather(own)
        answers = [answer for rank in searchers if (answer := found_by[rank])]
        sizes = min(answers, key=lambda answer: (answer.batch_size, answer.micro_batch_size))
        if self._is_balanced:
            sizes = replace(sizes, limits=(limits := [each.micro_batch_size or 1 for each in answers]))
            sizes = replace(sizes, batch_size=self._mean_batch(limits)) if batch_size == AUTO else sizes
        micro = None if micro_batch_size is None else sizes.micro_batch_size
        sizes = replace(sizes, micro_batch_size=micro, settings=digest, trials=max(a.trials for a in answers))
        if world.rank == 0:
            write_json(path, asdict(sizes))
        found = sizes.batch_size if batch_size == AUTO else sizes.micro_batch_size
        room = f" The ranks have room for {sizes.limits} examples at once." if sizes.limits else ""
        self._announce(f"{key}={found}, found in {sizes.trials} trials.{room}", from_any_rank=False)
        return sizes

    def _mean_batch(self, limits: list[int]) -> int:
        """Return the largest mean of the ranks' batches at which each is within its limit."""
        shares = limits if isinstance(self._rule.balance, str) else self._rule.balance
        total = min(limit * sum(shares) / share for limit, share in zip(limits, shares, strict=True))
        return max(int(total / len(limits) + 1e-9), 1)

    def _stretch(self) -> float:
        """Return how many times an equal batch any rank's may be."""
        ranks, shares = self._world.size, self._rule.balance
        if not self._is_balanced:
            return 1
        return ranks if isinstance(shares, str) else ranks * max(shares) / sum(shares)

    def _capacity(self) -> tuple[object, int | None]:
        """Return the kind of this rank's device, and what the rank may hold there, with no CUDA context."""
        world = self._world
        if world.device.type == "cpu":
            return "cpu", self._memory.limit_bytes(total_bytes_of(world.device))
        properties, card = torch.cuda.get_device_properties(world.device), Card(world.device)
        free_bytes = card.free_bytes()
        card.close()
        if free_bytes is None:
            return identify(world.device), None
        limit_bytes = self._memory.limit_bytes(properties.total_memory) or free_bytes
        return properties.name, min(limit_bytes, free_bytes // world.worker.ranks_on_device)

    def _search(self, batch_size: int | None, capacity_bytes: int | None) -> Sizes:
        """Calibrate, and then search for the batch size or, given one, for its micro-batch size."""
        world, kind = self._world, self._world.device.type
        device_bytes = total_bytes_of(world.device)
        base = Trial(
            "calibration",
            batch_size or LARGE,
            batch_size,
            str(world.device),
            ranks=world.size,
            shards=world.size,
            island_size=int(self._rule.island_size),
        )
        if kind == "cpu" and capacity_bytes:
            most_bytes = int(min(_OVERSHOOT * capacity_bytes, 0.9 * device_bytes))
            base = replace(base, limit_bytes=device_bytes, most_resident_bytes=most_bytes)
        calibration, failure = self._run(base, Calibration, "measuring two small steps")
        if calibration is None:
            if failure and failure.ran_out:
                raise ConfigError(f"Nothing fits, not even before the first batch. {failure}")
            raise PacelineError(
                f"The trial that looks for a batch size failed: {failure or 'it has no batch'}"
            )
        if batch_size is not None and calibration.curves and not calibration.split_curves:
            return Sizes(batch_size, batch_size, self._trials)  # An own loop is not split, and is told so.
        capacity_bytes = capacity_bytes or calibration.capacity_bytes // world.worker.ranks_on_device
        added_bytes = state_bytes = sync_bytes(self._rule, calibration.synced_bytes, world.size, kind)
        added_bytes += bucket_bytes(self._memory.shard, calibration.trained_bytes, world.size)
        if kind == "cpu" or world.worker.backend == "nccl":
            added_bytes += communicator_bytes(self._rule, world.size, kind, capacity_bytes, device_bytes)

        stretch = 1 if batch_size is None else self._stretch()

        def confirm(size: int, limit_bytes: int) -> tuple[Baseline | None, TrialFailed | None]:
            trial = replace(base, purpose="confirmation", batch_size=batch_size or size, stretch=stretch)
            trial = replace(trial, micro_batch_size=size, limit_bytes=base.limit_bytes or max(limit_bytes, 1))
            if kind == "cuda":
                # A large tensor cannot lie partly in preallocated memory, so the trial preallocates too.
                claim_bytes = min(self._memory.preallocate_bytes(device_bytes) or 0, limit_bytes)
                trial = replace(trial, preallocate_bytes=max(claim_bytes, 0))
            what = "a batch" if batch_size is None else "micro-batches"
            return self._run(trial, Baseline, f"{what} of {size} within {format_bytes(limit_bytes)}")

        # A DataLoader's own batch size wins.
        whole = None if batch_size is None else math.ceil(stretch * max(batch_size, calibration.first_batch))
        first_guess = 1 if failure and failure.ran_out and not calibration.curves else _FIRST_GUESS
        search = BatchSearch(calibration, capacity_bytes, added_bytes, whole, confirm)
        budget_bytes = self._memory.budget_bytes(device_bytes)
        if budget_bytes and budget_bytes - state_bytes <= usable_bytes(
            calibration, capacity_bytes, added_bytes
        ):
            search = BudgetSearch(calibration, capacity_bytes, added_bytes, whole, confirm, budget_bytes)
        elif budget_bytes:
            self._announce(
                f"memory.budget={self._memory.budget} is above the room, so nothing is recomputed.", True
            )
        size = search.run(whole or calibration.most_batch(world.size), first_guess)
        predicted = search.predicted_peak_bytes(size, state_bytes)
        return Sizes(
            batch_size or size, size, self._trials, predicted_peak_bytes=predicted, method=calibration.method
        )

    def _run(self, trial: Trial, kind: type[T], what: str) -> tuple[T | None, TrialFailed | None]:
        self._trials += 1
        self._announce(f"Trial {self._trials} on {self._world.device}: {what}", from_any_rank=True)
        world = self._world
        return run_trial(
            self._command or (),
            trial,
            kind,
            self._dir / TRIALS_LOG,
            world.worker.timeout_s,
            world.worker.stay_alive,
        )

    def _announce(self, line: str, from_any_rank: bool) -> None:
        log.info("%s", line)
        if from_any_rank or self._world.rank == 0:
            print(line, file=sys.stderr, flush=True)


def _searchers(devices: Sequence[tuple[object, int]], by_room: bool) -> list[int]:
    """Return for each rank the one that searches for it, given each rank's kind of device and its room."""
    searchers = list(range(len(devices)))
    latest: dict[object, int] = {}
    for rank in sorted(searchers, key=lambda rank: devices[rank][1]):
        kind, room_bytes = devices[rank]
        if kind not in latest or (by_room and devices[latest[kind]][1] < _ALIKE_ROOM * room_bytes):
            latest[kind] = rank
        searchers[rank] = latest[kind]
    return searchers
