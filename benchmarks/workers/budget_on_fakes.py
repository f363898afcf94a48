"""Worker: the peak and the FLOPs of each way of recomputing, at full size on fake tensors."""

import sys
import time
from dataclasses import asdict

import torch
from torch._functorch import config as partitioner
from torch._subclasses.fake_tensor import FakeTensorMode

from measuring import hand_back
from paceline.autotune.recorder import Recorder
from paceline.memory.tensor_meter import OpWatcher
from paceline.recompute.costs import cost_of
from paceline.recompute.executor import CompiledPlan, PlanExecutor
from paceline.recompute.gauge import Gauge
from paceline.recompute.ops import kind_of
from paceline.recompute.planner import Planner
from paceline.recompute.review import target_of
from paceline.records.budget import Start
from recomputing import SUBJECTS, by_block, in_segments, twin_of

CPU = torch.device("cpu")


class Bench:
    def __init__(self, name: str, examples: int) -> None:
        self.model, batch, self._loss_fn = SUBJECTS[name](examples)
        self.fakes, self._examples = FakeTensorMode(allow_non_fake_inputs=True), examples
        # The cache would keep every storage that the tape has made a view of.
        self.fakes.cache_enabled = False
        for module in self.model.modules():
            for table in (module._parameters, module._buffers):
                table.update(
                    {key: self.fakes.from_tensor(each) for key, each in table.items() if each is not None}
                )
        self._batch = tuple(map(self.fakes.from_tensor, batch))
        self._state = [*self.model.parameters(), *self.model.buffers()]

    def measure(
        self, model: torch.nn.Module, budget_bytes: int = 0, route: CompiledPlan | None = None
    ) -> tuple[int, float]:
        """With a budget and no route it is a first step, which leaves `trace`."""
        self.model.zero_grad()
        meter, counter, flops = Recorder(CPU), OpWatcher(), []
        meter.is_fake = True
        meter.include([*self._state, *self._batch])
        start, pilot = Start(meter.live_bytes, 0, 0), PlanExecutor(Gauge(CPU, meter), budget_bytes)
        if budget_bytes:
            pilot.follow(route, 0) if route else pilot.explore()
            pilot.checks = False
            pilot.begin()
        meter.start()
        counter.start(lambda op, *call: flops.append(cost_of(op, kind_of(op), *call).flops))
        with self.fakes:
            with pilot.tape.recording() if budget_bytes else torch.enable_grad():
                loss = self._loss_fn(model, self._batch)
            loss.backward()
        if pilot.scout:
            self.trace = pilot.scout.trace("run.step", self._examples, start, self._state)
        pilot.close(has_failed=False)
        counter.stop()
        return meter.peak_bytes, sum(flops)

    def compiled(self, share: float) -> tuple[int, float]:
        """Partitioned by min-cut and run op by op, since Inductor cannot run on fake tensors."""
        torch.compiler.reset()
        with partitioner.patch(activation_memory_budget=share):
            return self.measure(torch.compile(twin_of(self.model), backend="aot_eager"))


def main(name: str, examples: str, *shares: str) -> None:
    bench = Bench(name, int(examples))
    rows = {"plain": (plain := bench.measure(bench.model))}
    seconds, plans = {}, {}
    for share in shares:
        budget_bytes = int(float(share) * plain[0])
        rows[f"Paceline at {share}, first step"] = bench.measure(bench.model, budget_bytes)
        started_s, planner = time.perf_counter(), Planner(bench.trace)
        plan = planner.plan(planner.cheapest(target_of(budget_bytes)))
        seconds[share], plans[share] = time.perf_counter() - started_s, asdict(plan)
        rows[f"Paceline at {share}"] = bench.measure(bench.model, budget_bytes, CompiledPlan(plan))
    rows["checkpoint on each block"] = bench.measure(by_block(bench.model))
    for segments in (4, 6):
        rows[f"checkpoint_sequential, {segments} segments"] = bench.measure(
            in_segments(bench.model, segments)
        )
    for share in (0.5, 0.3):
        rows[f"torch.compile, activation budget {share}"] = bench.compiled(share)
    hand_back({"rows": rows, "seconds": seconds, "plans": plans})


if __name__ == "__main__":
    main(*sys.argv[1:])
