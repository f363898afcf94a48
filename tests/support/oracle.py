"""Every rank's training in one process, written as plainly as possible and with no code from Paceline."""

import copy

import torch

import toy


class Oracle:
    """Plain averaging. Subclasses replace `update`, which gets each rank's copy of one parameter."""

    centred, make_model, loss_of = False, staticmethod(toy.make_model), staticmethod(toy.loss_of)

    def __init__(self, ranks, every, warmup_steps=0, optimizer_state="local", reduce="mean", **settings):
        vars(self).update(settings)
        self.models = [self.make_model() for _ in range(ranks)]
        self.optimizers = [toy.make_optimizer(model) for model in self.models]
        self.every, self.warmup_steps, self.reduce = every, warmup_steps, reduce
        self.averages_momentum = optimizer_state == "average"
        self.work = [0] * ranks
        self.clock = self.syncs = 0
        self.anchor()

    def anchor(self):
        self.centre = [p.detach().double() for p in self.models[0].parameters()]
        self.momentum = [torch.zeros_like(centre) for centre in self.centre]

    def train(self, counts, epochs=1):
        for epoch in range(epochs):
            self.run_pass([list(toy.stream(rank, count, epoch)) for rank, count in enumerate(counts)])
        self.close()
        return [toy.weights_of(model) for model in self.models]

    def run_pass(self, streams):
        for index in range(max(map(len, streams))):
            batches = {rank: stream[index] for rank, stream in enumerate(streams) if index < len(stream)}
            for rank, batch in batches.items():
                self.backward(rank, batch)
            self.clock += 1
            self.step(list(batches))

    def backward(self, rank, batch):
        self.optimizers[rank].zero_grad()
        self.loss_of(self.models[rank], batch).backward()
        self.work[rank] += 1

    def step(self, ranks):
        if self.clock <= self.warmup_steps:
            self.step_together(ranks)
        else:
            for rank in ranks:
                self.optimizers[rank].step()
        if (self.clock - self.warmup_steps) % self.every == 0:
            self.sync()

    def step_together(self, ranks):
        for copies in self.copies():
            total = sum(copies[rank].grad for rank in ranks)
            for each in copies:
                each.grad = total / (len(ranks) if self.reduce == "mean" or self.centred else 1)
        for optimizer in self.optimizers:
            optimizer.step()
        self.anchor()
        self.syncs += 1

    def close(self):
        if any(self.work):
            self.sync()
        if self.centred:
            for copies, centre in zip(self.copies(), self.centre, strict=True):
                assign(copies, centre)

    def copies(self):
        return list(zip(*(model.parameters() for model in self.models), strict=True))

    @torch.no_grad()
    def sync(self):
        if self.clock > self.warmup_steps:
            for copies, centre, momentum in zip(self.copies(), self.centre, self.momentum, strict=True):
                self.update(copies, centre, momentum)
                if self.averages_momentum:
                    self.average_momentum(copies)
            self.syncs += 1
        self.average_buffers()

    def update(self, copies, centre, momentum):
        assign(copies, self.mean(copies))

    def average_momentum(self, copies):
        states = [optimizer.state[p] for optimizer, p in zip(self.optimizers, copies, strict=True)]
        buffers = [state.setdefault("momentum_buffer", torch.zeros_like(copies[0])) for state in states]
        assign(buffers, self.mean(buffers))

    def average_buffers(self):
        for copies in zip(*(model.buffers() for model in self.models), strict=True):
            assign(copies, self.mean(copies) if copies[0].is_floating_point() else max(copies).clone())
        self.work = [0] * len(self.work)

    def mean(self, copies):
        total = sum(work * each.double() for work, each in zip(self.work, copies, strict=True))
        return total / sum(self.work)


class Alone(Oracle):
    def sync(self):
        pass


class Gradient(Oracle):
    def __init__(self, ranks, every, **settings):
        super().__init__(ranks, every, warmup_steps=every * 10**6, **settings)


class Easgd(Oracle):
    centred, alpha = True, None

    def update(self, copies, centre, momentum):
        pulls = [(self.alpha or 0.9 / len(self.models)) * (each - centre) for each in copies]
        for each, pull in zip(copies, pulls, strict=True):
            each -= pull
            centre += pull


class Downpour(Oracle):
    centred = True

    def __init__(self, ranks, every, reduce="sum", **settings):
        super().__init__(ranks, every, reduce=reduce, **settings)

    def update(self, copies, centre, momentum):
        centre += (
            sum(each - centre for each in copies) if self.reduce == "sum" else self.mean(copies) - centre
        )
        assign(copies, centre)


class Diloco(Oracle):
    centred, outer_lr, outer_momentum = True, 0.7, 0.9

    def update(self, copies, centre, momentum):
        change = centre - self.mean(copies)
        momentum.copy_(self.outer_momentum * momentum + change)
        centre -= self.outer_lr * (change + self.outer_momentum * momentum)
        assign(copies, centre)


class Asynchronous(Oracle):
    """`rule` is easgd or downpour. Ranks take one step each in the scripted order."""

    centred, alpha = True, None

    def train_in_order(self, order):
        ranks = range(len(self.models))
        streams = [toy.stream(rank, order.count(rank)) for rank in ranks]
        self.taken = [copy.deepcopy(self.centre) for _ in ranks]
        for rank in order:
            self.backward(rank, next(streams[rank]))
            self.optimizers[rank].step()
            if self.work[rank] % self.every == 0:
                self.exchange(rank)
        for rank in ranks:
            if self.work[rank] % self.every:
                self.exchange(rank)
        self.average_buffers()
        self.close()
        return [toy.weights_of(model) for model in self.models]

    @torch.no_grad()
    def exchange(self, rank):
        for own, centre, taken in zip(
            self.models[rank].parameters(), self.centre, self.taken[rank], strict=True
        ):
            if self.rule == "easgd":
                pull = (self.alpha or 0.9 / len(self.models)) * (own - centre)
                own -= pull
                centre += pull
            else:
                centre += (own - taken) / (1 if self.reduce == "sum" else len(self.models))
                assign([own, taken], centre)


@torch.no_grad()
def assign(copies, value):
    for each in copies:
        each.copy_(value)


class Overlapping:
    """Mixed into a rule: runs of the flattened parameters are snapshotted in turn, and merged later."""

    local_share, away, apart, marks = None, None, False, None

    def step(self, ranks):
        if self.clock <= self.warmup_steps:
            return super().step(ranks)
        count = self.every // self.overlap_steps
        self.marks = self.marks or [[0] * len(self.models) for _ in range(count)]
        for rank in ranks:
            self.optimizers[rank].step()
            for work in self.marks:
                work[rank] += 1
        if self.away and self.away[0] == self.clock:
            self.merge()
        phase = (self.clock - self.warmup_steps - 1) % self.every + 1
        for fragment in range(count):
            if (fragment + 1) * self.every // count == phase:
                self.launch(fragment, self.clock + self.overlap_steps, self.local_share)
                self.apart = True
        if phase == self.every:
            self.average_buffers()
            self.syncs += 1
        return None

    def views(self, fragment):
        """Each parameter's part in a fragment: of the ranks' copies, the centre and the momentum."""
        total, start = sum(centre.numel() for centre in self.centre), 0
        first, stop = (total * edge // len(self.marks) for edge in (fragment, fragment + 1))
        for copies, centre, momentum in zip(self.copies(), self.centre, self.momentum, strict=True):
            part = slice(max(first - start, 0), max(stop - start, 0))
            yield (
                [each.data.view(-1)[part] for each in copies],
                centre.view(-1)[part],
                momentum.view(-1)[part],
            )
            start += centre.numel()

    def launch(self, fragment, due, local_share):
        kept, self.work, moves = self.work, self.marks[fragment], []
        for copies, centre, momentum in self.views(fragment):
            before, after = ([each.clone() for each in copies] for _ in range(2))
            self.update(after, centre, momentum)
            moves += zip(copies, before, after, strict=True)
        self.away, self.work, self.marks[fragment] = (due, moves, local_share), kept, [0] * len(kept)

    def merge(self):
        (_, moves, share), self.away = self.away, None
        for own, before, after in moves:
            own.copy_(own + after - before if share is None else share * own + (1 - share) * after)

    def close(self):
        if self.away:
            self.merge()
        for fragment, work in enumerate(self.marks):
            if not any(work) and not self.centred:
                self.marks[fragment] = work = [1] * len(work)
            if any(work):
                self.launch(fragment, None, None)
                self.merge()
        self.work = self.work if any(self.work) else [1] * len(self.work)
        self.average_buffers()
        self.syncs += 1
        super().close()


def overlapping(name, ranks, **settings):
    rule = {"Easgd": Easgd, "Downpour": Downpour, "Diloco": Diloco, "Average": Oracle}[name]
    defaults = {"local_share": 0.5} if name == "Diloco" else {}
    return type(name, (Overlapping, rule), {})(ranks, **defaults | settings)
