"""Worker: the time of one sync on CPU ranks, beside a peer and a plain copy."""

import contextlib
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import models
import paceline
import torchft_peer
from measuring import hand_back, interleaved_ms, scratch_run


def paceline_sync(stack: contextlib.ExitStack, model: torch.nn.Module, rule: object):
    run = stack.enter_context(scratch_run(device="cpu", sync=rule))
    run.attach(model)
    return run.sync


def averager_sync(model: torch.nn.Module):
    averager = PeriodicModelAverager(period=2)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)  # It skips parameters with no gradient.

    def sync() -> None:
        averager.step = 0
        averager.average_parameters(model.parameters())

    return sync


def torchft_sync(stack: contextlib.ExitStack, model: torch.nn.Module):
    inner = torch.optim.SGD(model.parameters(), lr=0.0)  # With no gradients, its step only starts the sync.
    stack.enter_context(torchft_peer.diloco(model, inner, every=1))
    return inner.step


@torch.no_grad()
def drift(model: torch.nn.Module) -> None:
    torch._foreach_add_(list(model.parameters()), 1e-3 * (1 + dist.get_rank()))


@torch.no_grad()
def check(name: str, model: torch.nn.Module, sync, share_of_mean: float) -> None:
    """A quick sync counts only if it is right."""
    before = [parameter.clone() for parameter in model.parameters()]
    drift(model)
    sync()
    moved = share_of_mean * 1e-3 * (1 + dist.get_world_size()) / 2
    for old, new in zip(before, model.parameters(), strict=True):
        torch.testing.assert_close(new, old + moved, atol=2e-6, rtol=0, msg=f"{name} gave wrong weights")


def main(rule_name: str, model_name: str, repeats: int) -> None:
    dist.init_process_group("gloo")
    with contextlib.ExitStack() as stack:
        # DiLoCo's first outer step is 0.7 * (1 + 0.9) of the mean change.
        rule, share_of_mean, makers = {
            "average": (paceline.Average, 1.0, {"PeriodicModelAverager": averager_sync}),
            "diloco": (paceline.Diloco, 1.33, {"torchft": partial(torchft_sync, stack)}),
        }[rule_name]
        for label, transport in (("shared memory", "shared"), ("gloo", "collective")):
            makers[f"Paceline, {label}"] = partial(paceline_sync, stack, rule=rule(transport=transport))
        replicas = {name: models.build(model_name) for name in makers}
        syncs = {name: make(replicas[name]) for name, make in makers.items()}
        for name, sync in syncs.items():
            check(name, replicas[name], sync, share_of_mean)
        source = torch.ones(models.size_bytes(models.build(model_name)), dtype=torch.uint8)
        target = torch.ones_like(source)
        syncs["A copy of the parameters"] = lambda: target.copy_(source)
        hand_back(interleaved_ms(syncs, repeats, lambda name: name in replicas and drift(replicas[name])))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
