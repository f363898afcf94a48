"""Predicts the device memory that syncing will add to a rank, before any rank has started."""

from torch import nn
from torch.nn.parameter import is_lazy

from paceline.distributed.device import all_to_all_bytes
from paceline.settings import MiB
from paceline.sync.gradients.buckets import capacity_for
from paceline.sync.rules import Payload, SyncRule, fragments_of, island_size_of, payload_of, sends_gradients

# By the type of device. A GPU's includes half-precision state while it is widened.
_STAGING_BYTES = {"cpu": 6 * MiB, "cuda": 7 * MiB}
_COMPRESSOR_BYTES = {"cpu": 12 * MiB, "cuda": 8 * MiB}
# NCCL's buffers grow with the GPU, from about 100 MiB to above 1 GiB. A low limit does not shrink them.
_LEAST_NCCL_BYTES, _SHARE_OF_ROOM, _SHARE_OF_DEVICE = 128 * MiB, 0.02, 0.01
_GLOO_BYTES = 16 * MiB


def sync_bytes(rule: SyncRule, trained_bytes: int, ranks: int, device_type: str) -> int:
    """Return the bytes of staging, a share of the rule's state, a compression base and a pending fragment."""
    on_host = rule.offload or (device_type == "cuda" and rule.asynchronous)
    held_bytes = 0 if on_host else len(rule.state) * -(-trained_bytes // ranks)
    slice_bytes = -(-trained_bytes // (island_size := island_size_of(rule, ranks)))
    if rule.compress != "none" and ranks > island_size:
        copies = 0 if on_host or sends_gradients(rule) else 1 + (payload_of(rule) is Payload.SPARSE_CHANGE)
        held_bytes += _COMPRESSOR_BYTES[device_type] + copies * slice_bytes
    if rule.overlap_steps:
        held_bytes += -(-slice_bytes // fragments_of(rule))
    return held_bytes + (_STAGING_BYTES[device_type] if ranks > 1 or rule.state or rule.overlap_steps else 0)


def sync_bytes_of(rule: SyncRule, model: nn.Module, ranks: int, device_type: str) -> int:
    """Return `sync_bytes` for a model at hand. All that is held has the weights' dtype."""
    trained = [each for each in model.parameters() if each.requires_grad and not is_lazy(each)]
    return sync_bytes(rule, sum(each.nbytes for each in trained), ranks, device_type)


def bucket_bytes(shard: str, trained_bytes: int, ranks: int) -> int:
    """Return what the other ranks' gradients take during backward, under memory.shard=gradients."""
    return min(2 * capacity_for(trained_bytes), trained_bytes) if shard == "gradients" and ranks > 1 else 0


def uses_all_to_all(rule: SyncRule) -> bool:
    return rule.compress != "none" and payload_of(rule) is not Payload.SPARSE_CHANGE


def communicator_bytes(
    rule: SyncRule, ranks: int, device_type: str, capacity_bytes: int, device_bytes: int
) -> int:
    """Return an allowance for NCCL or gloo, whose real figure is known only once the ranks connect."""
    if ranks == 1:
        return 0
    if device_type != "cuda":
        return _GLOO_BYTES
    ring_bytes = int(max(_LEAST_NCCL_BYTES, _SHARE_OF_ROOM * capacity_bytes, _SHARE_OF_DEVICE * device_bytes))
    # An island and its replicas each have a communicator beside the world's.
    islands = ranks // island_size_of(rule, ranks)
    count = 3 if 1 < islands < ranks else 1
    return count * ring_bytes + (all_to_all_bytes(islands) if uses_all_to_all(rule) else 0)
