"""The settings of the NCCL group that Paceline makes, and its check of the GPU's precision."""

import logging.handlers
import os
import warnings
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from groups import connected
from paceline.distributed.device import all_to_all_bytes
from paceline.settings import MiB
from paceline.train.step.precision import autocast_for

VARIABLE = "NCCL_MAX_P2P_NCHANNELS"


def _open(scripts_backend=None, **keywords):
    logging.getLogger("paceline").addHandler(logged := logging.handlers.BufferingHandler(10))
    if scripts_backend:
        dist.init_process_group(scripts_backend)
    topology = connected(timeout_s=100)
    topology.choose_device("cuda", "auto")
    topology.bind_device()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*timeout")
        topology.open_device_group(**keywords)
    options = topology.world.nccl._get_backend(topology.worker.device).options
    return {
        "channels": os.environ.get(VARIABLE),
        "warnings": [record.getMessage() for record in logged.buffer],
        "has_priority": options.is_high_priority_stream,
        "timeout": options._timeout,
    }


@pytest.mark.parametrize("scripts_backend", [None, "gloo"])
def test_the_group_has_priority_few_channels_and_outwaits_the_watch(sim, scripts_backend):
    expected = {"channels": "2", "warnings": [], "has_priority": True, "timeout": timedelta(seconds=160)}
    assert sim(_open, 2, scripts_backend, uses_all_to_all=True, env={VARIABLE: None}) == [expected] * 2


def test_channels_are_left_alone_with_no_all_to_all_or_a_value_of_the_users(sim, tmp_path):
    (tmp_path / "nccl.conf").write_text(f"NCCL_DEBUG=WARN\n{VARIABLE}=8\n")
    in_a_file = {VARIABLE: None, "NCCL_CONF_FILE": tmp_path / "nccl.conf"}
    assert sim(_open, 2, env={VARIABLE: None})[0]["channels"] is None
    assert sim(_open, 2, uses_all_to_all=True, env={VARIABLE: 8})[0]["channels"] == "8"
    assert sim(_open, 2, uses_all_to_all=True, env=in_a_file)[0]["channels"] is None


def test_a_script_that_made_the_group_is_told_once(sim):
    first, second = sim(_open, 2, "nccl", uses_all_to_all=True, env={VARIABLE: None})
    (warning,) = first["warnings"]
    assert f"Set {VARIABLE}=2" in warning and second["warnings"] == []
    assert sim(_open, 2, "nccl", uses_all_to_all=True, env={VARIABLE: 4})[0]["warnings"] == []


def test_all_to_all_memory_grows_with_the_peers():
    assert [all_to_all_bytes(ranks) for ranks in (1, 2, 8)] == [0, 24 * MiB, 168 * MiB]


def _warnings_of_bf16(major):
    logging.getLogger("paceline").addHandler(logged := logging.handlers.BufferingHandler(10))
    torch.cuda.init()
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(major=major, name="Tesla T4")
    with autocast_for("bf16", torch.device("cuda", 0))():
        return [record.getMessage() for record in logged.buffer]


def test_emulated_bf16_runs_with_a_warning(sim):
    assert sim(_warnings_of_bf16, 1, 8) == [[]]
    [[warning]] = sim(_warnings_of_bf16, 1, 7)
    assert "only emulated on cuda:0 (Tesla T4)" in warning and "precision=fp16" in warning
