"""Worker: train a workload at the size that the overrides ask for, and give its peak as torch counts it."""

import contextlib

import torch

import paceline
from benchlib.measuring import allocation_profile, peak_of, write_result
from benchlib.workloads import WORKLOADS, loss_of


@paceline.main()
def train(run: paceline.Run, cfg) -> None:
    build, make_batch = WORKLOADS[cfg.workload]
    if cfg.precision == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        torch.backends.mkldnn.enabled = False  # Its LSTM would raise.
    is_profiled = run.device.type == "cpu" and not run.is_trial and cfg.get("profile")
    profiler = allocation_profile()
    with profiler if is_profiled else contextlib.nullcontext():
        model = build().to(run.device)
        run.attach(model, torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=True))
        for batch in run.batches(make_batch(run.batch_size) for _ in range(cfg.steps)):
            run.step(lambda batch: loss_of(model, batch), batch)
    on_gpu = run.device.type == "cuda"
    peak_bytes = peak_of(profiler) if is_profiled else torch.cuda.max_memory_allocated() if on_gpu else None
    write_result(peak_bytes)


if __name__ == "__main__":
    with contextlib.suppress(torch.OutOfMemoryError):  # The run's folder tells of it.
        write_result(None)
        train()
