"""Every pair of features works together in some mix, or is refused at start with the reason.

To search further, change SEED, or add `clip_norm` or any `sync.*` key to FEATURES.
"""

import os
import random
from collections import Counter
from itertools import combinations, product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import paceline
import toy
from economy import count_every_run, expect_many_runs
from paceline.sync.footprint import sync_bytes_of

SEED = 0
PUBLIC = [getattr(paceline, name) for name in paceline.__all__]
RULES = {each.name: each for each in PUBLIC if paceline.SyncRule in getattr(each, "__mro__", ())[1:]}
FEATURES = {
    "rule": list(RULES),
    "transport": ["shared memory", "gloo", "nccl"],
    "precision": ["fp32", "bf16", "fp16"],
    "micro_batches": [False, True],
    "budget": [False, True],
    "sync.compress": ["none", "bf16", "int8", "int3", "sparse"],
    "sync.overlap_steps": [0, 1],
    "resume": [False, True],
}
OVERLAP = ("sync.overlap_steps", 1)
IN_LOCKSTEP = [OVERLAP, *(("sync.compress", name) for name in ("bf16", "int8", "int3"))]
REFUSED = {
    (rule, *setting): reason
    for rules, settings, reason in [
        (RULES.keys() - {"sparse_link"}, [("sync.compress", "sparse")], "it needs error feedback"),
        (["sparse_link"], [("sync.compress", "none"), *IN_LOCKSTEP[1:]], "it has a code of its own"),
        (["none"], IN_LOCKSTEP, "it never syncs"),
        (["gradient", "compressed_gradient"], [OVERLAP], "it syncs at every step"),
        (["async_easgd", "async_downpour"], IN_LOCKSTEP, "its ranks never wait for each other"),
    ]
    for rule, setting in product(rules, settings)
}
REFUSED_PAIRS = {frozenset([("rule", rule), (key, value)]) for rule, key, value in REFUSED}

BATCH, MICRO_BATCH, LENGTH, WIDTH = 8, 5, 384, 96
# The run is cut in the middle of a pass and of a period, and so with a fragment in flight.
EPOCHS, STEPS_PER_EPOCH, EVERY, CUT = 2, 3, 2, 5
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SHARES_SENT = {"none": 1.0, "bf16": 0.5, "int8": 0.26, "int3": 0.1, "sparse": 0.004}


def pairs_in(mix):
    return set(map(frozenset, combinations(mix.items(), 2)))


def all_mixes(features):
    return [dict(zip(features, values, strict=True)) for values in product(*features.values())]


def covering(mixes, seed):
    """A few of the mixes, which have every pair that any of them has."""
    shuffled = random.Random(seed).sample(mixes, len(mixes))
    # A tie goes to the first, and a budget or a resume takes more runs.
    shuffled.sort(key=lambda mix: mix["budget"] + mix["resume"])
    candidates = [(mix, pairs_in(mix)) for mix in shuffled]
    missing, chosen = set().union(*(pairs for _, pairs in candidates)), []
    while missing:
        mix, pairs = max(candidates, key=lambda candidate: len(candidate[1] & missing))
        chosen.append(mix)
        missing -= pairs
    return chosen


@pytest.fixture(scope="session")
def mixes():
    return covering([mix for mix in all_mixes(FEATURES) if not pairs_in(mix) & REFUSED_PAIRS], SEED)


def config_of(mix, **settings):
    keys = {key.removeprefix("sync."): value for key, value in mix.items() if key.startswith("sync.")}
    transport = "shared" if mix["transport"] == "shared memory" else "collective"
    return paceline.Config(
        sync={"name": mix["rule"], "every": EVERY, "transport": transport} | keys,
        precision=mix["precision"],
        clip_norm=mix.get("clip_norm"),
        data={"batch_size": BATCH, "micro_batch_size": MICRO_BATCH if mix["micro_batches"] else None},
        timeout_s=120,
        **settings,
    )


def make_model():
    """Its activations are large and cheap, and its gradients are enough for two buckets."""
    torch.manual_seed(0)
    layers = [nn.LeakyReLU(0.9) for _ in range(5)]
    return nn.Sequential(
        nn.Embedding(17_000, 4), nn.Dropout(0.1), nn.Linear(4, WIDTH), *layers, nn.Linear(WIDTH, 4)
    )


def make_data(count):
    classes = torch.randint(4, (count, LENGTH), generator=torch.Generator().manual_seed(0))
    return TensorDataset(classes * 5000, classes)


def loss_of(logits, classes):
    return F.cross_entropy(logits.flatten(0, 1), classes.flatten())


def loss_with(weights):
    model, (tokens, classes) = make_model().eval(), make_data(2).tensors
    model.load_state_dict(weights)
    return loss_of(model(tokens), classes).item()


def train(mix, run_dir, **settings):
    seen = Counter()
    with paceline.Run(config := config_of(mix, run_dir=run_dir, **settings)) as run:
        model = make_model().to(run.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        run.attach(model, optimizer)

        def loss_fn(batch):
            logits = model(batch[0])
            seen[len(logits), logits.dtype] += 1
            return loss_of(logits, batch[1])

        data = make_data(BATCH * STEPS_PER_EPOCH * run.world_size)
        for _ in run.epochs(EPOCHS):
            for batch in run.batches(data):
                run.step(loss_fn, batch)
    records = toy.read(Path(), "memory.json", run_dir)["ranks"]
    # A budget sets aside what syncing may hold on any transport.
    allowance = sync_bytes_of(config.sync, model, run.world_size, run.device.type)
    return {
        "weights": toy.weights_of(model),
        "passes": seen,
        "memory": records[run.rank],
        "needed_bytes": max(
            r["peak_allocated_bytes"] + max(0, allowance - r["items"]["sync"]) for r in records
        ),
    }


def outcome_of(mix, folder):
    """A mix with a budget or a resume is also run without them, which must make no difference."""
    if mix["budget"] and mix["transport"] == "nccl":
        # torch 2.11 takes another 1 MiB of workspace once a layer runs in backward, so plain runs pay it too.
        layer = nn.Linear(8, 8, device=f"cuda:{os.environ['LOCAL_RANK']}")
        checkpoint(layer, layer.weight, use_reentrant=True).sum().backward()
    plain = last = train(mix, f"{folder}/plain")
    run_dir, settings, passes = f"{folder}/plain", {}, plain["passes"]
    if mix["budget"]:
        activation_bytes = max(size * LENGTH * WIDTH * dtype.itemsize for size, dtype in passes)
        settings["memory"] = {"budget": f"{plain['needed_bytes'] - activation_bytes}B"}
    if mix["budget"] or mix["resume"]:
        run_dir, passes = f"{folder}/mixed", Counter()
        if mix["resume"]:
            passes += train(mix, run_dir, stop={"max_steps": CUT}, checkpoint={"every": 99}, **settings)[
                "passes"
            ]
        last = train(mix, run_dir, **settings)
        passes += last["passes"]
    return last | {"plain": plain, "passes": passes, "run_dir": run_dir}


def outcomes_of(mixes):
    count_every_run()
    expect_many_runs()
    return [outcome_of(mix, f"mix{number}") for number, mix in enumerate(mixes)]


def check(mix, ranks, folder):
    first, run_dir, is_synchronous = ranks[0], ranks[0]["run_dir"], not RULES[mix["rule"]].asynchronous
    assert loss_with(first["weights"]) < 0.9 * loss_with(make_model().state_dict())
    if mix["rule"] == "none":
        assert loss_with(first["weights"]) != loss_with(ranks[1]["weights"])
    else:
        toy.assert_same(*(rank["weights"] for rank in ranks))
    for rank in ranks if is_synchronous else ():
        toy.assert_same(rank["plain"]["weights"], rank["weights"])

    # Each batch is trained on once, in that precision and in those micro-batches, resumed or not.
    sizes = (MICRO_BATCH, BATCH - MICRO_BATCH) if mix["micro_batches"] else (BATCH,)
    batches = EPOCHS * STEPS_PER_EPOCH * len(ranks)
    passes = sum((rank["passes"] for rank in ranks), Counter())
    assert passes == {(size, DTYPES[mix["precision"]]): batches for size in sizes}

    log = (folder / run_dir / "rank0.log").read_text()
    assert f"transport: {mix['transport']}" in log
    assert ("Resuming from" in log) == mix["resume"]
    assert ("in flight" in first["memory"]["sync_parts"]) == bool(mix["sync.overlap_steps"])

    if mix["budget"]:
        assert first["memory"]["recomputation"][0]["chosen"][2] > 0
        assert first["memory"]["peak_allocated_bytes"] < first["plain"]["memory"]["peak_allocated_bytes"]

    sent = [row["sync_bytes"] for row in toy.read(folder, "metrics.jsonl", run_dir) if "sync_bytes" in row]
    assert bool(sent) == (mix["rule"] != "none")
    if sent:
        model_bytes = sum(parameter.nbytes for parameter in make_model().parameters())
        # A rank sends the slices of others, and under a synchronous rule its answer to each of them too.
        whole_bytes = model_bytes * (1 + is_synchronous) * (len(ranks) - 1) / len(ranks)
        assert sent[0] / whole_bytes == pytest.approx(SHARES_SENT[mix["sync.compress"]], abs=0.02)


def check_all(launcher, mixes, folder):
    outcomes, faults = launcher(outcomes_of, 2, mixes, timeout_s=300), []
    for mix, ranks in zip(mixes, zip(*outcomes, strict=True), strict=True):
        try:
            check(mix, ranks, folder)
        except AssertionError as error:
            error.add_note(f"In {mix}")
            faults.append(error)
    if faults:
        raise ExceptionGroup("Some mixes do not work", faults)


@pytest.mark.parametrize("transport", ["shared memory", "gloo"])
def test_each_mix_works(cpu, tmp_path, mixes, transport):
    check_all(cpu, [mix for mix in mixes if mix["transport"] == transport], tmp_path)


def test_each_mix_works_over_nccl(cuda, tmp_path, mixes):
    check_all(cuda, [mix for mix in mixes if mix["transport"] == "nccl"], tmp_path)


def test_the_mixes_have_every_pair_that_is_not_refused(mixes):
    every_pair = set().union(*map(pairs_in, all_mixes(FEATURES)))
    assert every_pair - set().union(*map(pairs_in, mixes)) == REFUSED_PAIRS


def test_a_mix_is_refused_only_for_a_listed_pair_and_with_its_reason():
    for mix in all_mixes(FEATURES):
        reasons = [
            f"{key}={value} cannot work with sync={rule}, because {reason}"
            for (rule, key, value), reason in REFUSED.items()
            if (mix["rule"], mix[key]) == (rule, value)
        ]
        if reasons:
            with pytest.raises(paceline.ConfigError, match="|".join(reasons)):
                config_of(mix)
        else:
            config_of(mix)
