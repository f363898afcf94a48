"""A made-up calibration, for testing the batch finder and the plan without trials."""

from paceline.autotune.calibration import Calibration, Curve
from paceline.settings import GiB, MiB

CALIBRATION = Calibration(
    device="cpu",
    device_name="Made-up CPU",
    method="fake",
    curves=[Curve(400 * MiB, 10 * MiB, 0)],
    split_curves=[Curve(500 * MiB, 10 * MiB, 0)],
    outside_bytes=300 * MiB,
    capacity_bytes=8 * GiB,
    parameter_bytes=100 * MiB,
    trained_bytes=100 * MiB,
    trained_tensors=50,
    optimizer_bytes=200 * MiB,
    example_bytes=1024,
    examples=10**7,
    first_batch=16,
    settings={"sync.name": "average", "sync.every": "10", "sync.offload": "False", "data.batch_size": "16"},
    step_seconds=[(16, 0.1), (64, 0.34)],
)
