"""All-reduces buckets of gradients into their weighted mean: on the host, or in place over NCCL."""

import contextlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from paceline._torch import divide_each, scale_and_check, scale_each
from paceline.distributed.group import Group
from paceline.sync.checksums import INTEGERS
from paceline.sync.compression.compressor import Compressor
from paceline.sync.executor import CommExecutor, Transfer
from paceline.sync.finite import named_error
from paceline.sync.gradients.buckets import Bucket, Filled, ReusablePlan
from paceline.sync.layout import largest_magnitudes
from paceline.sync.transports.base import NotFinite, TransferPlan, Transport, Wait
from paceline.tensors import bytes_of, in_memory_order


@dataclass
class Contribution:
    """This rank's part in one exchange of gradients."""

    # None for a rank whose batches have run out.
    weight: float | Tensor | None
    # Every rank's, if they have checked in and know them.
    rank_weights: Sequence[float | None] | None
    group: Group
    steps: Sequence[int]
    # Whether to raise at a gradient that is not finite; or else a zero that such a gradient makes nonzero.
    checks_now: bool
    flag: Tensor | None


class BucketAllReduce(ABC):
    """All-reduces one step's buckets. All ranks `begin`, send the same buckets in order, and `wait`.

    What ranks that have not checked in need to know of each other travels on the same transport: their
    weights before the first bucket, and the parameters that they lack after the last.
    """

    # Whether the host has to know this rank's weight, and so waits for one that is on a GPU.
    reads_weights: ClassVar[bool]
    _step: Contribution

    def __init__(self, transport: Transport, compressor: Compressor | None, executor: CommExecutor) -> None:
        self._transport, self._compressor, self._executor = transport, compressor, executor
        # For each rank: its weight, and 1 if it is still training.
        self._header = torch.zeros(transport.ranks, 2, dtype=torch.float64, device=transport.device)
        self._header_bytes = self._header.view(torch.uint8)
        self._own_weight, self._own_count = self._header[transport.rank]
        self._written: float | Tensor | None = None
        self._masks: dict[int, Tensor] = {}

    @abstractmethod
    def begin(self, step: Contribution) -> None: ...

    @abstractmethod
    def send(self, bucket: Bucket, gradients: list[Tensor]) -> None:
        """Start a bucket on its way, beside backward."""

    @abstractmethod
    def send_the_rest(self, filled: Filled) -> None:
        """Send these buckets, after backward. They are rounded just as `send` would round them."""

    def wait(self) -> None:
        """Order what the caller does next after all that was sent."""
        self._executor.wait()

    @abstractmethod
    def scale_to_sum(self, bucket: Bucket, gradients: list[Tensor]) -> None:
        """Multiply the means by the number of ranks that are still training."""

    def total_weight(self) -> float | Tensor:
        """Return the sum of the ranks' weights, in an exchange for which they have checked in."""
        return sum(weight or 0.0 for weight in self._step.rank_weights or ())

    def missing_everywhere(self, missing: int, count: int) -> int:
        """Return the bits of this rank's mask that every rank's has. Only a rank with any waits for them."""
        transport, nbytes = self._transport, -(-count // 8)
        if nbytes not in self._masks:
            self._masks[nbytes] = torch.zeros(
                transport.ranks, nbytes, dtype=torch.uint8, device=transport.device
            )
        rows = self._masks[nbytes]
        if not missing:
            self._all_gather(rows)()
            return 0
        own = torch.frombuffer(bytearray(missing.to_bytes(nbytes)), dtype=torch.uint8)
        rows[transport.rank].copy_(own.pin_memory() if rows.is_cuda else own, non_blocking=True)
        self._all_gather(rows)()
        for row in rows.cpu():
            missing &= int.from_bytes(bytes_of(row))
        rows.zero_()
        return missing

    def _all_gather_header(self, weight: float | Tensor | None) -> Wait:
        if isinstance(weight, Tensor) or weight != self._written:
            self._own_weight.fill_(0.0 if weight is None else weight)
        if (weight is None) != (self._written is None):
            self._own_count.fill_(weight is not None)
        self._written = -1.0 if isinstance(weight, Tensor) else weight
        return self._all_gather(self._header_bytes)

    def _all_gather(self, rows: Tensor) -> Wait:
        """All-gather a few bytes, which are no part of `sync_bytes`."""
        sent_bytes = self._transport.sent_bytes
        wait = self._transport.all_gather_untimed(rows)
        self._transport.sent_bytes = sent_bytes
        return wait

    @contextlib.contextmanager
    def _planned(self, bucket: Bucket, tensors: list[Tensor]) -> Iterator[TransferPlan]:
        if not self._transport.has_reusable_plans:
            yield self._transport.plan(tensors, divide_first=True)
            return
        if (dtype := tensors[0].dtype) not in bucket.plans:
            bucket.plans[dtype] = ReusablePlan(self._transport, tensors, self._compressor is not None)
        with bucket.plans[dtype].bound_to(tensors) as plan:
            yield plan


class HostAllReduce(BucketAllReduce):
    """Passes each bucket to the transport or the compressor, which weighs and checks it as it sums."""

    reads_weights = True
    _arrival: Wait | None = None
    _weights: list[float]
    _active: int

    def __init__(self, transport: Transport, compressor: Compressor | None, executor: CommExecutor) -> None:
        super().__init__(transport, compressor, executor)
        self._averager = transport.compressed_by(compressor) if compressor else transport

    def begin(self, step: Contribution) -> None:
        self._step = step
        if step.rank_weights is None:
            weight = None if step.weight is None else float(step.weight)
            with step.group.worker.waits.waiting():  # Shared memory waits here, for the slowest rank.
                self._arrival = self._all_gather_header(weight)
        else:
            self._take(step.rank_weights)

    def send(self, bucket: Bucket, gradients: list[Tensor]) -> None:
        self._executor.submit(partial(self._combine, [(bucket, gradients)]))

    def send_the_rest(self, filled: Filled) -> None:
        self._executor.wait()
        self._combine(filled)

    def wait(self) -> None:
        super().wait()
        self._await_weights()

    def scale_to_sum(self, bucket: Bucket, gradients: list[Tensor]) -> None:
        scale_each(gradients, self._active)

    def _await_weights(self) -> None:
        if self._arrival:
            self._arrival()
            self._arrival = None
            self._take([weight if count else None for weight, count in self._header.tolist()])

    def _take(self, rank_weights: Sequence[float | None]) -> None:
        equal = [float(weight is not None) for weight in rank_weights]
        self._weights, self._active = (
            [each or 0.0 for each in rank_weights] if any(rank_weights) else equal,
            int(sum(equal)),
        )

    def _combine(self, filled: Filled) -> None:
        self._await_weights()
        step = self._step
        try:
            with contextlib.ExitStack() as bindings:
                plans = []
                for bucket, gradients in filled:
                    for tensors, _ in bucket.by_dtype(gradients):
                        if step.flag is not None and self._weights[self._transport.rank]:
                            _flag_if_not_finite(step.flag, largest_magnitudes(tensors))
                        plans.append(bindings.enter_context(self._planned(bucket, tensors)))
                if self._compressor is None and self._transport.depth and len(plans) > 1:
                    # In one call, the pipeline does not run dry between buckets.
                    plans = [plans[0].with_chunks([chunk for plan in plans for chunk in plan.chunks])]
                for plan in plans:
                    self._averager.reduce_update_gather(plan, self._weights, check_finite=step.checks_now)
        except NotFinite as fault:
            named = {
                f"The gradient of {name}": gradient
                for bucket, gradients in filled
                for name, gradient in zip(bucket.names, gradients, strict=True)
            }
            raise named_error(named, step.group, step.steps, fault) from None


class InPlaceAllReduce(BucketAllReduce):
    """Scales each bucket by this rank's share, and sums it in place in one grouped launch for each dtype.

    The share is worked out on the GPU, so the host never learns the other ranks' weights, and never waits.
    """

    reads_weights = False

    def __init__(self, transport: Transport, compressor: Compressor | None, executor: CommExecutor) -> None:
        super().__init__(transport, compressor, executor)
        self._totals = self._header.new_zeros(2)
        self._total_weight, self._active = self._totals
        self._unread_flag = self._header.new_zeros((), dtype=torch.float32)
        self._works: list[Any] = []
        self._one = torch.ones_like(self._unread_flag)
        self._factors: dict[torch.dtype, Tensor] = {}

    def begin(self, step: Contribution) -> None:
        self._step, self._factors, self._has_shares = step, {}, False

    def total_weight(self) -> Tensor:
        self._agree_on_shares()
        return self._totals[0].clone()

    def _agree_on_shares(self) -> None:
        """Work out this rank's share. The stream then waits for the slowest rank, so it is done late."""
        if self._has_shares:
            return
        weight, self._has_shares = self._step.weight, True
        with self._step.group.worker.waits.waiting_in_backward():
            self._all_gather_header(weight)()
        torch.sum(self._header, 0, out=self._totals)
        share = self._own_weight / self._total_weight
        self._may_be_zero = isinstance(weight, Tensor) or not weight
        if self._may_be_zero:
            # Where no rank has any weight, those whose weights are on the host count equally.
            is_equal = weight is not None and not isinstance(weight, Tensor)
            share = torch.where(self._total_weight > 0, share, 1 / self._active if is_equal else 0.0)
        # A compressor takes the mean of what it is given.
        self._share = share * self._transport.ranks if self._compressor else share

    def send(self, bucket: Bucket, gradients: list[Tensor]) -> None:
        self._send(bucket, gradients, self._executor.submit)

    def send_the_rest(self, filled: Filled) -> None:
        """Send these buckets on the current stream, once the side stream has left a compressor's staging."""
        self._executor.wait()
        for bucket, gradients in filled:
            self._send(bucket, gradients, operator.call)

    def _send(self, bucket: Bucket, gradients: list[Tensor], run: Callable[[Transfer], None]) -> None:
        for tensors, nbytes in bucket.by_dtype(gradients):
            self._weigh(tensors)
            if self._compressor is None:
                self._works += self._transport.start_sum(tensors, nbytes)
            else:
                run(partial(self._compress, self._compressor, bucket, tensors))

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._works = []
        super().wait()

    def scale_to_sum(self, bucket: Bucket, gradients: list[Tensor]) -> None:
        for tensors, _ in bucket.by_dtype(gradients):
            scale_each(tensors, self._active.to(tensors[0].dtype))

    def _weigh(self, tensors: list[Tensor]) -> None:
        """Scale by this rank's share, and check. fp32 takes one kernel for both."""
        dtype, flag = tensors[0].dtype, self._step.flag
        self._agree_on_shares()
        if self._may_be_zero:
            # The gradient of a mean over no tokens may be NaN, which only a product of integers clears.
            integer = INTEGERS[dtype.itemsize]
            scale_each([in_memory_order(each).view(integer) for each in tensors], self._factor(integer))
        if dtype == torch.float32:
            scale_and_check(tensors, self._factor(dtype), self._unread_flag if flag is None else flag)
            return
        if flag is not None:
            # The kernel takes no bf16. Below 2**121, its bits are finite as fp16 too.
            checked = [each.view(torch.float16) for each in tensors] if dtype == torch.bfloat16 else tensors
            scale_and_check(checked, self._one, flag)
        divide_each(tensors, self._factor(dtype))

    def _factor(self, dtype: torch.dtype) -> Tensor:
        """Return the share for fp32, its inverse for other floats, and whether it is nonzero for integers.

        A list takes one launch only with a factor of its own dtype, and bf16 can hold 3 but not 1/3.
        """
        if dtype not in self._factors:
            share = self._share
            factor = share if dtype == torch.float32 else 1 / share if dtype.is_floating_point else share > 0
            self._factors[dtype] = factor.to(dtype)
        return self._factors[dtype]

    def _compress(self, compressor: Compressor, bucket: Bucket, tensors: list[Tensor]) -> None:
        with self._planned(bucket, tensors) as plan:
            compressor.reduce_update_gather(plan, [1.0] * self._transport.ranks)


def open_all_reduce(
    transport: Transport, compressor: Compressor | None, executor: CommExecutor
) -> BucketAllReduce:
    return (InPlaceAllReduce if transport.sums_in_place else HostAllReduce)(transport, compressor, executor)


def _flag_if_not_finite(flag: Tensor, magnitudes: Tensor) -> None:
    flag.add_(magnitudes.amax() * 0)  # Zero times NaN or infinity is NaN.
