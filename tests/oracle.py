"""Every rank's training in one process, written as plainly as possible and with no code from Paceline."""

import torch

import toy


class Oracle:
    def __init__(self, ranks, every):
        self.models = [toy.make_model() for _ in range(ranks)]
        self.optimizers = [toy.make_optimizer(model) for model in self.models]
        self.every = every
        self.work = [0] * ranks
        self.clock = self.syncs = 0

    def train(self, counts, epochs=1):
        for epoch in range(epochs):
            self.run_pass([list(toy.stream(rank, count, epoch)) for rank, count in enumerate(counts)])
        self.close()
        return [toy.weights_of(model) for model in self.models]

    def run_pass(self, streams):
        for index in range(max(map(len, streams))):
            batches = {rank: stream[index] for rank, stream in enumerate(streams) if index < len(stream)}
            for rank, batch in batches.items():
                self.optimizers[rank].zero_grad()
                toy.loss_of(self.models[rank], batch).backward()
                self.work[rank] += 1
            self.clock += 1
            self.step(list(batches))

    def step(self, ranks):
        for rank in ranks:
            self.optimizers[rank].step()
        if self.clock % self.every == 0:
            self.sync()

    def close(self):
        if any(self.work):
            self.sync()

    @torch.no_grad()
    def sync(self):
        for copies in zip(*(model.parameters() for model in self.models), strict=True):
            self.update(copies)
        self.average_buffers()
        self.work = [0] * len(self.work)
        self.syncs += 1

    def update(self, copies):
        assign(copies, self.mean(copies))

    def average_buffers(self):
        for copies in zip(*(model.buffers() for model in self.models), strict=True):
            assign(copies, self.mean(copies) if copies[0].is_floating_point() else max(copies).clone())

    def mean(self, copies):
        return sum(work * copy.double() for work, copy in zip(self.work, copies, strict=True)) / sum(
            self.work
        )


class Alone(Oracle):
    def sync(self):
        pass


def assign(copies, value):
    for copy in copies:
        copy.copy_(value)
