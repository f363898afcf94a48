"""A model that islands have to cut, training it plainly or under FSDP, and the same in one process."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import oracle
import paceline
import toy
from economy import expect_many_runs

NUMBERS = itertools.count()
TOKENS = 1001


def make_model(seed=0):
    """The tied embedding is large enough to be cut. Under FSDP, one rank has nothing of the PReLU."""
    torch.manual_seed(seed)
    layers = [nn.Linear(17, 33), nn.Tanh(), nn.Linear(33, 17), nn.PReLU(), nn.Linear(17, TOKENS)]
    model = nn.Sequential(nn.Embedding(TOKENS, 17), *layers)
    model[5].weight = model[0].weight
    return model


def sharded(model, **options):
    from torch.distributed.fsdp import fully_shard

    for part in (model[1], model[3], model):
        fully_shard(part, **options)
    return model


def loss_of(model, tokens, weighs=False):
    losses = F.cross_entropy(model(tokens).transpose(1, 2) / 4, tokens * 7 % TOKENS, reduction="none")
    counted = tokens % 3 > 0
    return ((losses * counted).sum() / counted.sum(), counted.sum()) if weighs else losses.mean()


def batches(rank, count, size=4, epoch=0):
    generator = torch.Generator().manual_seed(100 * epoch + rank)
    return [torch.randint(TOKENS, (size, 3), generator=generator) for _ in range(count)]


def whole_weights(model):
    named = model.state_dict().items()
    return {
        name: (t.full_tensor() if hasattr(t, "full_tensor") else t).to("cpu", copy=True) for name, t in named
    }


def new_run(rule="Average", island_size=2, sync=None, **settings):
    expect_many_runs()
    rule = getattr(paceline, rule)(**{"island_size": island_size, "every": 4} | (sync or {}))
    return toy.new_run(**{"run_dir": f"run{next(NUMBERS)}", "sync": rule} | settings)


def attach(run, fsdp=False):
    """`fsdp` may be "world", for FSDP's own default mesh."""
    model = make_model().to(run.device)
    if fsdp:
        sharded(model, **{} if fsdp == "world" else {"mesh": run.island_mesh})
    optimizer = toy.make_optimizer(model)
    run.attach(model, optimizer)
    return model, optimizer


def train(fsdp=False, counts=(9,) * 4, sizes=(4,) * 4, epochs=1, loop="step", weighs=False, **settings):
    """Returns the whole weights."""
    with new_run(**settings) as run:
        model, optimizer = attach(run, fsdp)
        loss_fn = partial(loss_of, model, weighs=weighs)
        for epoch in run.epochs(epochs):
            data = batches(run.rank, counts[run.rank], sizes[run.rank], epoch)
            for tokens in run.batches(Stream(data) if len(set(counts)) == 1 else iter(data)):
                if loop == "step":
                    run.step(loss_fn, tokens)
                    continue
                optimizer.zero_grad()
                if weighs:
                    loss, weight = loss_fn(tokens)
                    run.backward(loss, weight=weight)
                else:
                    loss_fn(tokens).backward()
                    run.sync_gradients()
                optimizer.step()
        return whole_weights(model)


class Stream:
    """A rank's own batches, with a length, which lets its steps become steady."""

    def __init__(self, items):
        self._items = items

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class _AsOneRank:
    """Mixed into an oracle: an island is one rank, whose batch is those of its ranks together."""

    make_model, clip_norm, weighs = staticmethod(make_model), None, False

    def backward(self, rank, batch):
        self.optimizers[rank].zero_grad()
        loss = loss_of(self.models[rank], batch, self.weighs)
        loss, self.weights[rank] = loss if self.weighs else (loss, len(batch))
        loss.backward()
        self.work[rank] += 1
        if self.clip_norm and self.clock >= self.warmup_steps:
            nn.utils.clip_grad_norm_(self.models[rank].parameters(), self.clip_norm)

    def step_together(self, ranks):
        for copies in self.copies():
            mean = sum(copies[at].grad * self.weights[at] for at in ranks) / sum(
                self.weights[at] for at in ranks
            )
            for each in copies:
                each.grad = mean.clone()
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            if self.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip_norm)
            optimizer.step()
        self.anchor()


ORACLES = {"Average": "Oracle", "NoSync": "Alone"}


def oracle_for(rule, ranks, settings, *mixed_in):
    bases = [_AsOneRank, *[oracle.Overlapping] * ("overlap_steps" in settings)]
    bases.append(getattr(oracle, ORACLES.get(rule, rule)))
    settings = {"local_share": 0.5} | settings if rule == "Diloco" else settings
    return type(rule, (*mixed_in, *bases), {})(ranks, weights={}, **settings)


def expected(rule="Average", island_size=2, sync=None, counts=(9,) * 4, sizes=(4,) * 4, epochs=1, **settings):
    """Returns each rank's weights after `train` with the same arguments."""
    sync = {"every": 4} | (sync or {})
    sync |= {key: settings[key] for key in ("clip_norm", "weighs") if key in settings}
    one = oracle_for(rule, len(counts) // island_size, sync)
    for epoch in range(epochs):
        streams = [batches(rank, *own, epoch) for rank, own in enumerate(zip(counts, sizes, strict=True))]
        islands = [streams[first : first + island_size] for first in range(0, len(counts), island_size)]
        one.run_pass(
            [
                [torch.cat([*filter(torch.is_tensor, at)]) for at in itertools.zip_longest(*own)]
                for own in islands
            ]
        )
    one.close()
    return [toy.weights_of(model) for model in one.models for _ in range(island_size)]
