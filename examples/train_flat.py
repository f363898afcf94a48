"""Train a byte-level transformer in a flat script, with its own loop, batches and gradient accumulation.

launch/one_node.sh examples/train_flat.py --steps 300 sync=gradient run_dir=outputs/flat checkpoint.every=50

The lines that end in `# Paceline` are all that it needs. Interrupt it, and the same command goes on.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import Tensor

import paceline  # Paceline
from text_data import read_text
from train_bytes import ByteTransformer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", help="a text file; by default, the source of Python's standard library")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch", type=int, default=8, help="examples in each forward pass")
parser.add_argument("--accumulate", type=int, default=2, help="forward passes in each step")
parser.add_argument("--length", type=int, default=64)
parser.add_argument("--lr", type=float, default=0.003)
args, overrides = parser.parse_known_args()

run = paceline.Run(paceline.Config.from_overrides(overrides)).start()  # Paceline
torch.manual_seed(1 + run.rank)
text = torch.frombuffer(bytearray(read_text(args.text)), dtype=torch.uint8)
model = ByteTransformer(args.length, width=64, layers=2, heads=4).to(run.device)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
run.attach(model, optimizer)  # Paceline


def get_batch() -> tuple[Tensor, Tensor]:
    starts = torch.randint(len(text) - args.length, (args.batch, 1))
    rows = text[starts + torch.arange(args.length + 1)].long().to(run.device)
    return rows[:, :-1], rows[:, 1:]


while (step := run.steps) < args.steps and not run.stopped:
    for group in optimizer.param_groups:
        group["lr"] = args.lr * min((step + 1) / 20, (1 + math.cos(math.pi * step / args.steps)) / 2)
    for _ in range(args.accumulate):
        inputs, following = get_batch()
        loss = F.cross_entropy(model(inputs).flatten(0, 1), following.flatten())
        (loss / args.accumulate).backward()
    run.sync_gradients()  # Paceline
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0 and run.rank == 0:
        print(f"step {step}: loss {loss.item():.3f}")
    run.end_step(args.batch * args.accumulate)  # Paceline

run.close()  # Paceline
