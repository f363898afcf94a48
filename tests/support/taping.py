"""Running one pass on a tape, outside a run, and comparing it with a plain pass."""

import contextlib
import copy
import random

import torch

from paceline.recompute.executor import PlanExecutor
from paceline.recompute.gauge import Gauge
from paceline.recompute.tape import Policy, Tape

CPU = torch.device("cpu")


class Dropping(Policy):
    """A random plan."""

    def __init__(self, share, seed=0, checks=False):
        self.share, self.chance, self.checks = share, random.Random(seed), checks
        self.replayed, self.varied = [], []

    def on_record(self, recipe):
        return [position for position in range(len(recipe.outputs)) if self.chance.random() < self.share]

    def replay(self, recipe, call):
        self.replayed.append(recipe.kind.name)
        return call()

    def on_mismatch(self, recipe):
        self.varied.append(recipe.kind.name)


def dropping(share, seed=0, checks=False, device=CPU):
    return Tape(device, Dropping(share, seed, checks))


def evicting(budget_bytes):
    """The budget is for what the pass itself makes."""
    executor = PlanExecutor(Gauge(CPU), budget_bytes)
    return executor.tape


@contextlib.contextmanager
def installed(tape):
    policy = tape.policy
    if isinstance(policy, PlanExecutor):
        policy.explore()
    tape.install(lambda mode: True)
    try:
        yield tape
    except BaseException:
        policy.close(True) if isinstance(policy, PlanExecutor) else tape.close(True)
        raise
    policy.close(False) if isinstance(policy, PlanExecutor) else tape.close()


def everything_after(model, loss_fn, tape=None, dtype=None, device=CPU):
    """The loss, gradients, buffers and random state that one pass leaves, on a copy of the model."""
    model = copy.deepcopy(model)
    torch.manual_seed(7)
    random.seed(7)
    with installed(tape) if tape else contextlib.nullcontext():
        autocast = torch.autocast(device.type, dtype, enabled=dtype is not None)
        with tape.recording() if tape else contextlib.nullcontext(), autocast:
            loss = loss_fn(model)
        loss.backward()
    found = {"loss": loss.detach(), "random state": torch.get_rng_state()}
    if device.type == "cuda":
        found["the GPU's random state"] = torch.cuda.get_rng_state(device)
    found |= {f"gradient of {name}": each.grad for name, each in model.named_parameters()}
    return found | dict(model.named_buffers())


def bits_of(tensor):
    return (
        None
        if tensor is None
        else tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()
    )


def differences(one, other):
    return [name for name in one.keys() | other.keys() if bits_of(one[name]) != bits_of(other[name])]
