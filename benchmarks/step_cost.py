"""Worker: what Paceline adds to a step with no sync. The model is tiny, so that the difference shows."""

import itertools

import torch

import paceline
from measuring import hand_back, interleaved_ms, scratch_run

STEPS = 200


def main() -> None:
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    twin = torch.nn.Linear(4, 4)
    twin_optimizer = torch.optim.SGD(twin.parameters(), lr=1e-3)
    batch = (torch.randn(8, 4), torch.randn(8, 4))

    def loss_of(network: torch.nn.Module, batch: tuple) -> torch.Tensor:
        return (network(batch[0]) - batch[1]).square().mean()

    def plain() -> None:
        for _ in range(STEPS):
            twin_optimizer.zero_grad()
            loss_of(twin, batch).backward()
            twin_optimizer.step()

    with scratch_run(device="cpu", sync=paceline.Average(every=10**9)) as run:
        run.attach(model, optimizer)
        stream = run.batches(itertools.repeat(batch))

        def with_paceline() -> None:
            for _ in range(STEPS):
                run.log(loss=run.step(lambda batch: loss_of(model, batch), next(stream)))

        times = interleaved_ms(
            {"A plain loop": plain, "run.batches, run.step and run.log": with_paceline}, 41
        )
        hand_back({name: 1000 * ms / STEPS for name, ms in times.items()})


if __name__ == "__main__":
    main()
