"""`memory.shard` and `memory.offload_optimizer` train as plain `sync=gradient` does, in less memory."""

import itertools
import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpusim
import paceline
import toy
from economy import expect_many_runs
from paceline.optimizer import shard as shard_module
from resuming import copy_as_of, every

REFUSED = ("LBFGS", "SparseAdam")
OPTIMIZERS = [
    name for name in torch.optim.__all__ if name[0].isupper() and name not in ("Optimizer", *REFUSED)
]
NUMBERS = itertools.count()


class Model(nn.Module):
    """Its tied embedding is most of it, and so is cut. Only some batches use `rare`, and none `unused`."""

    def __init__(self, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(1001, 24), nn.Linear(24, 1001, bias=False)
        self.body, self.rare, self.unused = (nn.Linear(24, 24, bias=bias) for _ in range(3))
        self.head.weight = self.embedding.weight

    def forward(self, tokens, uses_rare=False):
        hidden = self.body(self.embedding(tokens)).tanh()
        return self.head(self.rare(hidden) if uses_rare else hidden) / 4


def batches(rank, count, size=4):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randint(1001, (size, 5), generator=generator) for _ in range(count)]


def loss_of(model, tokens, uses_rare=False, weighs=False):
    losses = F.cross_entropy(model(tokens, uses_rare).transpose(1, 2), tokens * 7 % 1001, reduction="none")
    counted = tokens % 3 > 0
    return ((losses * counted).sum() / counted.sum(), counted.sum()) if weighs else losses.mean()


def new_run(shard, offload=False, memory=None, **settings):
    expect_many_runs()
    memory = paceline.MemoryConfig(shard=shard, offload_optimizer=offload, **memory or {})
    return toy.new_run(**{"run_dir": f"run{next(NUMBERS)}", "sync": "gradient", "memory": memory} | settings)


def train(shard, kind="AdamW", loop="step", counts=None, sizes=None, weighs=False, options=None, **settings):
    """Returns the weights, and the optimizer."""
    with new_run(shard, **settings) as run:
        model = Model(bias=kind != "Muon").to(run.device)
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.02, **options or {})
        optimizers = [optimizer]
        if loop == "two":
            optimizers = [type(optimizer)(part.parameters(), lr=0.02) for part in (model.body, model.head)]
        scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 2, 0.5)
        run.attach(model, *optimizers, scheduler=scheduler)
        data = batches(run.rank, counts[run.rank] if counts else 7, sizes[run.rank] if sizes else 4)
        for _ in run.epochs(2 if counts else 1):
            for step, tokens in enumerate(run.batches(iter(data))):
                loss_fn = partial(loss_of, model, uses_rare=(step, run.rank) == (3, 0), weighs=weighs)
                if loop in ("step", "two"):
                    run.step(loss_fn, tokens, optimizers)
                    continue

                def closure(loss_fn=loss_fn, tokens=tokens):
                    optimizer.zero_grad()
                    run.backward(loss_fn(tokens))
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)

                optimizer.step(closure) if loop == "closure" else (closure(), optimizer.step())
                scheduler.step()
    return toy.weights_of(model), optimizer


def beside_plain(shards, **settings):
    return [train(shard, **settings)[0] for shard in ("none", *shards)]


def state_bytes(optimizer):
    return sum(each.nbytes for state in optimizer.state.values() for each in state.values())


def _each_optimizer():
    return {
        (kind, loop): beside_plain(["optimizer", "gradients"][: 1 + (loop == "step")], kind=kind, loop=loop)
        for kind in OPTIMIZERS
        for loop in ("step", "own")
    }


@pytest.mark.slow
def test_thirteen_of_torchs_optimizers_give_the_same_bits_in_an_own_loop_and_in_run_step(cpu):
    first, second = cpu(_each_optimizer, 2, timeout_s=300)
    assert len(OPTIMIZERS) >= 13
    for case, (plain, *sharded) in first.items():
        assert all(torch.equal(plain[name], each[name]) for each in sharded for name in plain), case
        toy.assert_same(*sharded, *second[case])


BOTH = ["optimizer", "gradients"]
SGD = {"kind": "SGD", "options": {"momentum": 0.9}}
CASES = {
    "a closure": {"shards": ["optimizer"], "loop": "closure"},
    "an own loop that runs out": {"shards": ["optimizer"], "loop": "own", "counts": [3, 6, 5], **SGD},
    "clipped streams that run out": {"shards": BOTH, "counts": [6, 2, 4], "clip_norm": 0.5, **SGD},
    "fused fp16 that runs out": {
        "shards": BOTH,
        "counts": [5, 7, 3],
        "precision": "fp16",
        "clip_norm": 0.5,
        "kind": "SGD",
        "options": {"fused": True},
    },
    "unequal micro-batches by tokens": {
        "shards": BOTH,
        "sizes": [5, 2, 7],
        "weighs": True,
        "counts": [4, 5, 2],
        "data": {"micro_batch_size": 2},
        **SGD,
    },
    "two optimizers": {"shards": BOTH, "loop": "two", "kind": "SGD", "data": {"micro_batch_size": 3}},
}


def _cases(names, **settings):
    return {name: beside_plain(**CASES[name], **settings) for name in names}


def _check_cases(by_rank):
    for name, (plain, *sharded) in by_rank[0].items():
        for number, each in enumerate(sharded, start=1):
            tolerance = 3e-3 if "fp16" in name else 2e-5
            torch.testing.assert_close(each, plain, rtol=0, atol=tolerance, msg=lambda text, n=name: n + text)
            toy.assert_same(*(own[name][number] for own in by_rank))


@pytest.mark.parametrize(("world", "transport"), [(2, "collective"), (3, "shared")])
def test_clipping_micro_batches_fp16_and_streams_that_run_out_give_the_plain_result(cpu, world, transport):
    _check_cases(
        cpu(_cases, world, [*CASES], sync={"name": "gradient", "transport": transport}, timeout_s=180)
    )


@pytest.mark.slow
def test_those_give_the_plain_result_on_gpus(cuda):
    _check_cases(cuda(_cases, 2, [*CASES], timeout_s=300))


def _offloaded(sync):
    shard_module.PART_BYTES = 2000
    found = []
    for case in (
        {"clip_norm": 0.5, "counts": [4, 2]},
        {"loop": "closure"},
        CASES["fused fp16 that runs out"],
    ):
        case = {key: value for key, value in case.items() if key != "shards"} | {"sync": sync}
        for shard in ["none", *BOTH[: 2 - ("loop" in case)]] if sync == "gradient" else ["none"]:
            weights, optimizer = train(shard, offload=True, **case)
            assert all(each.is_cpu for state in optimizer.state.values() for each in state.values())
            found.append((weights, train("none", **case)[0]))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "sync"),
    [(1, "average"), (2, "gradient"), (2, paceline.Average(every=2, optimizer_state="average"))],
)
def test_an_offloaded_optimizer_keeps_its_state_on_the_host_and_gives_the_plain_result(cuda, world, sync):
    for weights, plain in cuda(_offloaded, world, sync, timeout_s=300)[0]:
        toy.assert_near(weights, plain, 1e-4)


def _overflow_on_one_rank(shard):
    with new_run(shard, precision="fp16") as run:
        run.attach(model := Model().to(run.device), torch.optim.SGD(model.parameters(), lr=0.1))
        scales = []
        for step, tokens in enumerate(run.batches(iter(batches(run.rank, 8)))):
            run.step(
                lambda x, step=step: loss_of(model, x) * (1e9 if (step, run.rank) == (5, 1) else 0.1), tokens
            )
            scales.append(run.scaler.get_scale())
    return toy.weights_of(model), scales


def _overflows():
    return [_overflow_on_one_rank(shard) for shard in ("none", "gradients")]


def test_all_ranks_skip_a_step_that_overflows_on_one(cpu):
    for plain, sharded in cpu(_overflows, 2):
        assert sharded[1] == plain[1]
        assert plain[1][5] == plain[1][4] / 2
        toy.assert_near(sharded[0], plain[0])


def _cost_of(shard, offload):
    """Returns the peak in units of the parameters' size, and a step's NCCL launches and waits."""
    with new_run(shard, offload, sync=paceline.Gradient(check_finite=False)) as run:
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False, device=run.device) for _ in range(32)))
        model(inputs := torch.zeros(2, 1024, device=run.device)).mean().backward()
        model.zero_grad()
        size = sum(each.nbytes for each in model.parameters())
        workspace_bytes = torch.cuda.memory_allocated() - size
        torch.cuda.reset_peak_memory_stats()
        run.attach(model, torch.optim.AdamW(model.parameters(), fused=True))
        for _ in run.batches(range(4 * run.world_size * 32)):
            before = gpusim.counters()
            run.step(lambda inputs: model(inputs).mean(), inputs)
            used = gpusim.counters() - before
        return (torch.cuda.max_memory_allocated() - workspace_bytes) / size, used.nccl_launches, used.syncs


def _costs():
    return [
        _cost_of(*case)
        for case in [("none", False), ("optimizer", False), ("gradients", False), ("gradients", True)]
    ]


def test_two_gpus_hold_half_of_what_is_sharded_and_the_weights_go_back_in_one_launch(sim):
    for plain, optimizer, gradients, offloaded in sim(_costs, 2, values=False, timeout_s=180):
        two_buckets = 2 / 16
        assert [each[0] for each in (plain, optimizer, gradients, offloaded)] == pytest.approx(
            [4, 3, 2.5 + two_buckets, 1.5 + two_buckets], abs=0.07
        )
        assert optimizer[1:] == (plain[1] + 1, 0)
        assert gradients[2] == 0


def _checkpointed(shard, run_dir, offload=False, kind="AdamW"):
    """Every rank gets the same batches, so that their number does not matter."""
    with new_run(shard, offload, run_dir=run_dir, checkpoint=every(3)) as run:
        model = Model().to(run.device)
        if kind == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.02)
        else:
            optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.02)
        run.attach(model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5))
        while run.steps < 7:
            run.step(partial(loss_of, model), batches(run.steps, 1)[0].to(run.device))
    return toy.weights_of(model)


def _save(cases):
    found = {}
    for name, (shard, kind) in cases.items():
        found[name] = _checkpointed(shard, name, kind=kind)
    return found


def _resume(cases, offload=False):
    found = {}
    for name, (source, shard, kind) in cases.items():
        if os.environ.get("RANK", "0") == "0":
            copy_as_of("step-00000003", source, name)
        found[name] = _checkpointed(shard, name, offload, kind)
    return found


SAVED = {
    "whole": ("none", "AdamW"),
    "cut": ("optimizer", "AdamW"),
    "factored": ("gradients", "Adafactor"),
    "zero": ("none", "zero"),
}


@pytest.mark.parametrize("world", [1, 2, 3])
def test_a_checkpoint_resumes_on_any_ranks_with_sharding_switched_on_or_off(cpu, tmp_path, world):
    unbroken = cpu(_save, 2, SAVED)[0]
    cases = {
        f"{source}-{shard}": (source, shard, kind)
        for source, (_, kind) in SAVED.items()
        for shard in (["none"] * (world > 1) if kind == "zero" else ["none", "gradients"])
    }
    for name, weights in cpu(_resume, world, cases)[-1].items():
        assert "Resuming from" in (tmp_path / name / "rank0.log").read_text()
        toy.assert_near(weights, unbroken[cases[name][0]], 0 if world == 2 else 1e-3)
    sizes = [
        sum(each.stat().st_size for each in (tmp_path / name / "checkpoints/step-00000003").iterdir())
        for name in ("whole", "cut")
    ]
    assert sizes[1] < 1.05 * sizes[0]


def _resume_offloaded():
    unbroken = _checkpointed("gradients", "saved", offload=True)
    same = _resume({"same": ("saved", "gradients", "AdamW")}, offload=True)["same"]
    return unbroken, same, _resume({"plain": ("saved", "none", "AdamW")})["plain"]


def test_an_offloaded_shard_resumes_exactly_and_also_as_a_whole_on_the_gpu(cuda):
    for unbroken, same, plain in cuda(_resume_offloaded, 2):
        toy.assert_same(unbroken, same)
        toy.assert_near(plain, unbroken, 1e-3)


class Unusual(torch.optim.SGD):
    """Counts its steps in its state, calls its parent's step, and then assigns to each parameter's data."""

    def step(self):
        self.state["k"] = count = self.state.get("k", 0) + 1
        super().step()
        for each in self.param_groups[0]["params"]:
            each.data = each.data * (1 - 0.1 / count * (each.grad is not None))


def _unusual(shard, offload, run_dir):
    """Rank 1 runs out of batches, and the script clamps the weights."""
    shard_module.PART_BYTES = 2000
    with new_run(shard, offload, run_dir=run_dir, checkpoint=every(2)) as run:
        run.attach(model := Model().to(run.device), Unusual(model.parameters(), lr=0.5, momentum=0.9))
        for tokens in run.batches(iter(batches(run.rank, 3 if run.rank else 6))):
            run.step(partial(loss_of, model), tokens)
            model.embedding.weight.data.clamp_(min=-0.1 * run.steps)
    return toy.weights_of(model)


def _unusual_cases():
    torch.optim.SGD([torch.zeros(1)])  # From now on, its step calls the hooks too.
    cases = [("none", False), ("optimizer", False), ("gradients", False), ("none", True), ("gradients", True)]
    found = [_unusual(*case, f"unusual{number}") for number, case in enumerate(cases)]
    if os.environ["RANK"] == "0":
        copy_as_of("step-00000002", "unusual2", "resumed")
    return [*found, _unusual("gradients", False, "resumed")]


def test_an_unusual_optimizer_and_a_script_that_edits_the_weights_give_the_plain_result(cuda):
    for plain, *others in cuda(_unusual_cases, 2):
        toy.assert_near(others, [plain] * len(others))


def _loading_into_channels_last(offload):
    with new_run("none", offload, run_dir=f"offload-{offload}") as run:
        torch.manual_seed(0)
        model, inputs = nn.Conv2d(3, 4, 2).to(run.device), torch.randn(2, 3, 4, 4).to(run.device)
        model(inputs).square().sum().backward()
        (earlier := torch.optim.AdamW(model.parameters())).step()
        model.to(memory_format=torch.channels_last)
        run.attach(model, optimizer := torch.optim.AdamW(model.parameters()))
        optimizer.load_state_dict(earlier.state_dict())
        run.step(lambda inputs: model(inputs).abs().sum(), inputs)
        optimizer.state_dict()
    return toy.weights_of(model)


def test_a_loaded_state_with_other_strides_is_offloaded_rightly(cuda, tmp_path):
    toy.assert_near(
        cuda(_loading_into_channels_last, 1, True), cuda(_loading_into_channels_last, 1, False), 1e-6
    )
    assert "sharded_state" not in (tmp_path / "offload-True/memory.json").read_text()


def _error_of(function, *arguments, **options):
    with pytest.raises(paceline.PacelineError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def _with_hook():
    with new_run("gradients") as run:
        run.attach(model := Model(), optimizer := torch.optim.SGD(model.parameters()))
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 1) and None)
        run.step(partial(loss_of, model), batches(0, 1)[0])


def _skips_on_one_rank():
    with new_run("optimizer") as run:
        run.attach(model := Model(), optimizer := torch.optim.SGD(model.parameters()))
        for step, tokens in enumerate(run.batches(iter(batches(run.rank, 8)))):
            run.backward(loss_of(model, tokens))
            if run.rank or step:
                optimizer.step()


def test_a_step_that_one_rank_skips_ends_the_run_with_the_cause(cpu):
    toy.assert_all_fail(cpu.outcomes(_skips_on_one_rank, 2), "stepping a sharded optimizer", "skipped a step")


def _refusals():
    _, optimizer = train("optimizer")
    return {
        "Make a new optimizer": _error_of(optimizer.step),
        "calls a closure": _error_of(train, "optimizer", kind="LBFGS"),
        "SparseAdam cannot work with memory.shard": _error_of(train, "optimizer", kind="SparseAdam"),
        "Set sync=gradient": _error_of(train, "optimizer", sync="diloco"),
        "memory.budget sends": _error_of(train, "gradients", memory={"budget": "1GiB"}),
        "a loop's own code would clip": _error_of(train, "gradients", loop="own"),
        "hook before the optimizer's step": _error_of(_with_hook),
    }


def test_what_cannot_be_right_is_refused_with_the_reason(cpu):
    for errors in cpu(_refusals, 2):
        for phrase, error in errors.items():
            assert phrase in error


def _own_state_and_hooks(shard):
    """It loads a whole state after attach, clips in a hook, adds a group, and asks for the state."""
    whole = train("none")[1].state_dict()
    with new_run(shard, run_dir=shard) as run:
        model = Model()
        model.late = nn.Linear(1001, 1001)
        optimizer = torch.optim.AdamW(p for name, p in model.named_parameters() if "late" not in name)
        run.attach(model, optimizer)
        optimizer.load_state_dict(whole)
        held = [each for group in optimizer.param_groups for each in group["params"]]
        clip = lambda own, *_: nn.utils.clip_grad_norm_(own.param_groups[0]["params"], 0.1) and None  # noqa: E731
        optimizer.register_step_pre_hook(clip)
        for step, tokens in enumerate(run.batches(iter(batches(run.rank, 5)))):
            if step == 2:
                optimizer.add_param_group({"params": model.late.parameters()})
            run.step(lambda tokens: model.late(model(tokens)).square().mean(), tokens)
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, held))
        optimizer.state_dict()
    return toy.weights_of(model), state_bytes(optimizer)


def _both_with_own_state():
    return [_own_state_and_hooks(shard) for shard in ("none", "optimizer")]


def test_a_loaded_state_a_hook_and_a_late_group_work_and_a_saved_shard_is_warned_of(cpu, tmp_path):
    for (plain, whole_bytes), (sharded, shard_bytes) in cpu(_both_with_own_state, 2):
        toy.assert_same(plain, sharded)
        assert shard_bytes == pytest.approx(whole_bytes / 2, rel=0.05)
    kinds = [
        {each["kind"] for each in toy.read(tmp_path, "memory.json", name)["warnings"]}
        for name in ("none", "optimizer")
    ]
    assert kinds[1] - kinds[0] == {"sharded_state"}
