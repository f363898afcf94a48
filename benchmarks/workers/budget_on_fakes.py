"""Worker: the peak and the FLOPs of each way of recomputing, at full size on fake tensors."""

import sys
import time
from dataclasses import asdict

import torch
from torch._functorch import config as partitioner
from torch._subclasses.fake_tensor import FakeTensorMode

from benchlib.budget_models import MODEL_CASES, by_block, copy_sharing_weights, in_segments
from benchlib.measuring import write_result
from paceline.autotune.recorder import Recorder
from paceline.memory.tensor_meter import OpWatcher
from paceline.recompute.executor import CompiledPlan, PlanExecutor
from paceline.recompute.gauge import Gauge
from paceline.recompute.ops import kind_of
from paceline.recompute.planner import Planner
from paceline.recompute.review import target_of
from paceline.recompute.tracer import cost_of
from paceline.records.memory import Start

CPU = torch.device("cpu")


class FakeTensorStep:
    """A model and a batch of fake tensors, whose forward and backward pass can be measured."""

    def __init__(self, name: str, examples: int) -> None:
        self.model, batch, self._loss_fn = MODEL_CASES[name](examples)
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
        self, model: torch.nn.Module, budget_bytes: int = 0, compiled_plan: CompiledPlan | None = None
    ) -> tuple[int, float]:
        """Return the peak bytes and FLOPs. With a budget and no plan it is a first step, and sets `trace`."""
        self.model.zero_grad()
        meter, counter, flops = Recorder(CPU), OpWatcher(), []
        meter.is_fake = True
        meter.include([*self._state, *self._batch])
        start, executor = Start(meter.live_bytes, 0, 0), PlanExecutor(Gauge(CPU, meter), budget_bytes)
        if budget_bytes:
            executor.follow(compiled_plan, 0) if compiled_plan else executor.explore()
            executor.checks = False
            executor.begin()
        meter.start()
        counter.start(lambda op, *call: flops.append(cost_of(op, kind_of(op), *call).flops))
        with self.fakes:
            with executor.tape.recording() if budget_bytes else torch.enable_grad():
                loss = self._loss_fn(model, self._batch)
            loss.backward()
        if executor.tracer:
            self.trace = executor.tracer.trace("run.step", self._examples, start, self._state)
        executor.close(has_failed=False)
        counter.stop()
        return meter.peak_bytes, sum(flops)

    def compiled(self, share: float) -> tuple[int, float]:
        """Measure torch.compile's min-cut partition, run op by op since Inductor cannot use fake tensors."""
        torch.compiler.reset()
        with partitioner.patch(activation_memory_budget=share):
            return self.measure(torch.compile(copy_sharing_weights(self.model), backend="aot_eager"))


def main(name: str, examples: str, *shares: str) -> None:
    step = FakeTensorStep(name, int(examples))
    rows = {"plain": (plain := step.measure(step.model))}
    seconds, plans = {}, {}
    for share in shares:
        budget_bytes = int(float(share) * plain[0])
        rows[f"Paceline at {share}, first step"] = step.measure(step.model, budget_bytes)
        started_s, planner = time.perf_counter(), Planner(step.trace)
        plan = planner.plan(planner.cheapest(target_of(budget_bytes)))
        seconds[share], plans[share] = time.perf_counter() - started_s, asdict(plan)
        rows[f"Paceline at {share}"] = step.measure(step.model, budget_bytes, CompiledPlan(plan))
    rows["checkpoint on each block"] = step.measure(by_block(step.model))
    for segments in (4, 6):
        rows[f"checkpoint_sequential, {segments} segments"] = step.measure(in_segments(step.model, segments))
    for share in (0.5, 0.3):
        rows[f"torch.compile, activation budget {share}"] = step.compiled(share)
    write_result({"rows": rows, "seconds": seconds, "plans": plans})


if __name__ == "__main__":
    main(*sys.argv[1:])
