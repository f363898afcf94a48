"""Finds out how an optimizer's work may be divided, by stepping copies of it on toy tensors."""

import contextlib
import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch import hook_tables_of, step_without_hooks
from paceline.optimizer.offload import stand_in
from paceline.tensors import parameters_of, tensors_in

# Optimizers treat tensors otherwise above some size, such as 4,096 elements, or 128 in two dimensions.
_ROWS, _COLUMNS = 128, 128
# RAdam, for one, changes its ways at the sixth step.
_STEPS = 7

# From a toy tensor's number to the rows of it that a copy of the optimizer gets, or to None.
_Choice = Callable[[int], slice | None]


class Traits(NamedTuple):
    """What a step does with its parameters."""

    # Whether each tensor moves as it would alone, and whether each row does.
    separates_tensors: bool = False
    separates_rows: bool = False
    # Whether a step changes nothing but the parameters and their state, so that it may be taken in parts.
    is_repeatable: bool = False
    # Why it cannot be stepped on tensors that stand in for its own, if that is so.
    obstacle: str | None = None


class _Outcome(NamedTuple):
    """What a copy's steps have left."""

    weights: dict[int, Tensor]
    # The groups' settings and the optimizer's attributes, before and after, as text.
    before: str
    after: str
    is_elementwise: bool


def traits_of(optimizer: Optimizer, device: torch.device) -> Traits:
    """Step copies on `device` with all the toy tensors, and with parts of them, and compare the results."""
    if name := _other_way_to_parameters(optimizer):
        return Traits(obstacle=f"it also knows its parameters through {name}")
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autocast(device.type, enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            return _compare(lambda choice: _step_copy(optimizer, device, choice, False))
        except KeyError:
            # Its constructor has made state that a step needs, as Adagrad's does.
            with contextlib.suppress(Exception):
                return _compare(lambda choice: _step_copy(optimizer, device, choice, True))
            return Traits(obstacle="a step needs state that it does not make itself")
        except Exception as error:
            return Traits(obstacle=f"a step on dense tensors on the {device.type} fails with {error!r}")


def _compare(run: Callable[[_Choice], _Outcome]) -> Traits:
    whole, half = run(lambda _: slice(None)), slice(_ROWS // 2, None)

    def matches(choice: _Choice) -> bool:
        part = run(choice)
        return part.after == whole.after and all(
            torch.equal(weights, whole.weights[number][choice(number)])
            for number, weights in part.weights.items()
        )

    choices: list[_Choice] = [
        lambda number: slice(None) if number % 2 else None,
        lambda number: None if number % 2 else slice(None),
        lambda _: None,
    ]
    separates = all(map(matches, choices))
    by_rows = separates and whole.is_elementwise and matches(lambda _: half)
    return Traits(separates, by_rows, separates and whole.before == whole.after)


def _step_copy(optimizer: Optimizer, device: torch.device, choice: _Choice, copies_state: bool) -> _Outcome:
    """Step a copy that has two toy tensors for each group and number of dimensions, or the chosen parts."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(copy.deepcopy(_attributes_of(optimizer)), state=defaultdict(dict), param_groups=[])
    vars(twin).update({name: {} for name in hook_tables_of(optimizer)}, defaults=dict(optimizer.defaults))
    toys: dict[int, tuple[Tensor, Tensor]] = {}
    number = 0
    for group in optimizer.param_groups:
        names = dict(zip(group["params"], group.get("param_names", ()), strict=False))
        own = {key: _on(device, value) for key, value in group.items()}
        own["params"], own["param_names"] = [], []
        # A warm-up begins at a rate of 0.
        own |= {"lr": own["lr"] * 0 + 0.01} if isinstance(own.get("lr"), int | float | Tensor) else {}
        kinds = {each.dim(): each for each in group["params"] if each.dim()}
        for real in (each for each in kinds.values() for _ in range(2)):
            if (rows := choice(number := number + 1)) is not None:
                weights, *gradients = _values_for(number, real.dim())[:, rows].to(device)
                toy = stand_in(real, weights.clone(), None)
                toys[number] = toy, torch.stack(gradients)
                own["params"].append(toy)
                own["param_names"].append(names.get(real))
                for key, value in optimizer.state.get(real, {}).items() if copies_state else ():
                    is_moment = isinstance(value, Tensor) and value.shape == real.shape
                    twin.state[toy][key] = torch.ones_like(toy) if is_moment else copy.deepcopy(value)
        twin.param_groups.append({key: value for key, value in own.items() if key in group})
    before = _settings_of(twin)
    for step in range(_STEPS):
        for toy, by_step in toys.values():
            toy.grad = by_step[step]
        step_without_hooks(twin)
    is_elementwise = all(
        each.shape in ((), toy.shape) for toy, _ in toys.values() for each in tensors_in(twin.state[toy])
    )
    found = {number: toy.detach().cpu() for number, (toy, _) in toys.items()}
    return _Outcome(found, before, _settings_of(twin), is_elementwise)


def _values_for(number: int, dimensions: int) -> Tensor:
    """Return a toy's weights, and its gradient at each step. Rows and tensors differ in their scales."""
    shape: Sequence[int] = [1 + _STEPS, _ROWS, _COLUMNS, *[1] * (dimensions - 2)][: 1 + dimensions]
    values = torch.randn(shape, generator=torch.Generator().manual_seed(number), device="cpu")
    scales = torch.logspace(1, -2, _ROWS, device="cpu").view(-1, *[1] * (dimensions - 1))
    # A ratio of norms that is clipped, as in LAMB, shows only at one of the two sizes.
    return (values * scales * (10 if number % 2 else 0.01)).float()


def _attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    left_out = {"state", "param_groups", "defaults", *hook_tables_of(optimizer)}
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in left_out and not (callable(value) and hasattr(type(optimizer), name))
    }


def _other_way_to_parameters(optimizer: Optimizer) -> str | None:
    """Return the name of an attribute or a group's key that would not follow stand-ins for the parameters."""
    held = set(map(id, parameters_of(optimizer)))
    named = list(_attributes_of(optimizer).items())
    for group in optimizer.param_groups:
        for key in group.keys() - optimizer.defaults.keys() - {"params", "param_names"}:
            if type(group[key]) is list and len(group[key]) == len(group["params"]):
                return f"its groups' {key}"
            named.append((key, group[key]))
    for name, value in named:
        for each in _leaves_of(value):
            if isinstance(each, Optimizer | nn.Module) or (each if type(each) is int else id(each)) in held:
                return f"its attribute {name}"
    return None


def _settings_of(optimizer: Optimizer) -> str:
    """Describe the numbers that an optimizer keeps apart from each parameter's state."""
    shared = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    groups = [
        {key: each for key, each in group.items() if key != "params"} for group in optimizer.param_groups
    ]
    leaves = _leaves_of([_attributes_of(optimizer), shared, groups])
    return repr([each.tolist() if isinstance(each, Tensor) else each for each in leaves if _is_number(each)])


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Tensor) and not isinstance(value, bool)


def _leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set | frozenset):
        for each in value.items() if isinstance(value, dict) else value:
            yield from _leaves_of(each)
    else:
        yield value


def _on(device: torch.device, value: Any) -> Any:
    return value.to(device if value.is_cuda else "cpu", copy=True) if isinstance(value, Tensor) else value
