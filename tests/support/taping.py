"""Running one pass on a tape, outside a run, and comparing it with a plain pass."""

import contextlib
import copy
import random

import torch

from paceline.recompute.executor import PlanExecutor
from paceline.recompute.gauge import Gauge
from paceline.recompute.tape import Steering, Tape

CPU = torch.device("cpu")


class Dropping(Steering):
    """A random plan."""

    def __init__(self, share, seed=0, checks=False):
        self.share, self.chance, self.checks, self.replayed = share, random.Random(seed), checks, []

    def recorded(self, recipe):
        return [position for position in range(len(recipe.outputs)) if self.chance.random() < self.share]

    def replay(self, recipe, call):
        self.replayed.append(recipe.kind.name)
        return call()


def dropping(share, seed=0, checks=False, device=CPU):
    return Tape(device, Dropping(share, seed, checks))


def guarded(budget_bytes):
    """The budget is for what the pass itself makes."""
    pilot = PlanExecutor(Gauge(CPU), budget_bytes)
    return pilot.tape


@contextlib.contextmanager
def installed(tape):
    steering = tape.steering
    if isinstance(steering, PlanExecutor):
        steering.explore()
    tape.install(lambda mode: True)
    try:
        yield tape
    except BaseException:
        steering.close(True) if isinstance(steering, PlanExecutor) else tape.close(True)
        raise
    steering.close(False) if isinstance(steering, PlanExecutor) else tape.close()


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
