"""Worker: calibrate sized_training.py with the given overrides, and predict its peak at a batch size."""

import sys
import tempfile
from pathlib import Path

from measuring import hand_back
from paceline.autotune.calibration import Calibration
from paceline.autotune.trial import Trial, run_trial

if __name__ == "__main__":
    batch_size, *overrides = sys.argv[1:]
    command = [sys.executable, str(Path(__file__).with_name("sized_training.py")), *overrides]
    with tempfile.NamedTemporaryFile() as log:
        calibration, failure = run_trial(command, Trial("calibration"), Calibration, Path(log.name), 3600)
    if calibration is None or not calibration.curves:
        sys.exit(str(failure))
    hand_back([calibration.peak_bytes(int(batch_size)), calibration.method])
