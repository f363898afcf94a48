"""`make gpu-check`: its stages, deadlines and file, and the part of it that reaches NCCL with one GPU."""

import io
import os
import sys

import psutil
import pytest
import torch
import torch.distributed as dist

import gpu_check
import paceline
import toy
from benchlib.launching import GiB, backend_for, is_installed
from gpu import pytest_runner
from gpu.stages import layout
from gpu_check import Stage
from paceline.distributed.launch import Launch
from paceline.sync.transports.nccl import NcclTransport
from workers import nccl_transport


def stage(name, code, allowance_s=60):
    return Stage(name, [sys.executable, "-S", "-u", "-c", code], allowance_s)


def check(tmp_path, *stages):
    exit_code = gpu_check.check(stages, tmp_path / "out.md", "Title", os.environ)
    return exit_code, [each.outcome for each in stages], (tmp_path / "out.md").read_text()


@pytest.mark.parametrize(
    ("gpus", "nccl", "memory", "budget"),
    [
        (1, (1, "nccl"), (2, "gloo"), (1, "nccl")),
        (2, (2, "nccl"), (2, "nccl"), (2, "nccl")),
        (8, (8, "nccl"), (8, "nccl"), (2, "nccl")),
    ],
)
def test_the_layout_follows_the_number_of_gpus(gpus, nccl, memory, budget):
    chosen = {name: (ranks, backend_for(ranks, gpus)) for name, ranks in layout(gpus).items()}
    assert chosen == {"nccl": nccl, "memory": memory, "budget": budget}


@pytest.mark.parametrize(("cores", "gib", "workers"), [(1, 80, 1), (16, 7.8, 3), (8, 80, 4), (128, 80, 8)])
def test_tests_run_side_by_side_as_far_as_cores_and_memory_allow(cores, gib, workers):
    assert pytest_runner.workers_for(cores, gib * GiB) == workers


def test_the_two_stages_of_tests_part_the_files():
    alone, others = ({path.name for path in pytest_runner.files(each)} for each in (True, False))
    assert alone == pytest_runner.ALONE and not alone & others
    assert "test_gpusim.py" in others and "test_launcher.py" not in others


def test_a_renamed_test_file_is_named(monkeypatch):
    monkeypatch.setattr(pytest_runner, "ALONE", pytest_runner.ALONE | {"test_renamed.py"})
    with pytest.raises(LookupError, match=r"test_renamed\.py.*Update ALONE"):
        pytest_runner.files(alone=False)


def test_the_deadlines_come_to_under_8_minutes_for_any_choice_of_stages(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "check", lambda stages, path, title, env: (stages, title))
    for arguments, count in (([], len(gpu_check.ALLOWANCES_S)), (["budget", "--simulated=2"], 2)):
        stages, title = gpu_check.main([*arguments, f"--output={tmp_path}/out.md"])
        assert len(stages) == count and 450 < sum(each.allowance_s for each in stages) < 475
    assert title.endswith("simulated device")


@pytest.mark.process
def test_stages_that_pass_give_their_text_and_no_log(tmp_path):
    exit_code, _, text = check(
        tmp_path, stage("one", "import sys; print('a table'); sys.stderr.write('noise')")
    )
    assert exit_code == 0 and "## one: passed\n\na table" in text and "noise" not in text


@pytest.mark.process
def test_a_failing_stage_is_recorded_and_the_others_run(tmp_path):
    failing = stage("one", "print('- passed: a\\n- FAILED: b\\n- passed: c'); raise KeyError('the cause')")
    exit_code, outcomes, text = check(tmp_path, failing, stage("two", "print('later')"))
    assert (exit_code, outcomes) == (1, ["failed", "passed"])
    assert "| 1 failed, 2 passed |" in text and "KeyError: 'the cause'" in text and "later" in text


HANGING = """
import subprocess, time
print("so far", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""


def _assert_child_ends(hanging):
    for child in filter(psutil.pid_exists, [int(hanging.text.split()[-1])]):
        _, alive = psutil.wait_procs([psutil.Process(child)], timeout=0.2)
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


@pytest.mark.process
def test_a_stage_past_its_deadline_ends_with_its_descendants_and_keeps_its_text(tmp_path):
    exit_code, outcomes, text = check(tmp_path, hanging := stage("one", HANGING, 1.5), stage("two", "pass"))
    assert (exit_code, outcomes) == (1, ["cut short", "passed"]) and "so far" in text
    _assert_child_ends(hanging)


@pytest.mark.process
def test_a_stage_gets_the_time_that_earlier_ones_have_left(tmp_path):
    assert check(tmp_path, stage("one", "pass"), stage("two", "import time; time.sleep(0.1)", 0))[0] == 0


@pytest.mark.process
def test_an_interruption_loses_nothing(tmp_path, monkeypatch):
    stages, write = [stage("one", HANGING), stage("two", "pass")], gpu_check.write_results

    def write_and_interrupt(*arguments):
        write(*arguments)
        if stages[0].outcome == "running" and "so far" in (tmp_path / "out.md").read_text():
            raise KeyboardInterrupt

    monkeypatch.setattr(gpu_check, "write_results", write_and_interrupt)
    monkeypatch.setattr(gpu_check, "_WRITE_PERIOD_S", 0.02)
    with pytest.raises(KeyboardInterrupt):
        check(tmp_path, *stages)
    text = (tmp_path / "out.md").read_text()
    assert "## one: interrupted\n\nso far" in text and "| two | not run |" in text
    _assert_child_ends(stages[0])


def test_with_no_gpu_it_says_so_and_stops(cpu, tmp_path):
    ended = cpu.script(gpu_check.__file__)
    assert ended.returncode == gpu_check.NO_GPU_EXIT_CODE and "There is no GPU" in ended.stdout
    assert "| nccl | not run |" in (tmp_path / "gpu-check.md").read_text()


@pytest.mark.parametrize("argument", ["memroy", "--minutes=0", "--simulated=0", "--output=no/such/file.md"])
def test_a_bad_argument_is_named(capsys, argument):
    with pytest.raises(SystemExit):
        gpu_check.parse_options([argument])
    assert argument.replace("=", " ") in capsys.readouterr().err


def test_a_missing_package_is_left_out_with_a_line(capsys):
    assert is_installed("json", "This") and not is_installed("no_such_peer", "That")
    assert capsys.readouterr().out.strip() == "That is left out: no_such_peer is not installed."


def test_each_test_gets_a_line_and_a_failure_its_cause():
    reporter = pytest_runner.MarkdownReporter(stream := io.StringIO())
    for name, outcome, cause, when in [
        ("a", "passed", None, "setup"),
        ("a", "passed", None, "call"),
        ("b", "skipped", ("file", 1, "Skipped: needs 2"), "call"),
        ("c", "failed", "the\ncause", "setup"),
    ]:
        reporter.pytest_runtest_logreport(pytest.TestReport(name, ("", 0, ""), {}, outcome, cause, when))
    assert reporter.passed == 1 and stream.getvalue().split("\n") == [
        *("- passed in 0 s: `a`", "- skipped: `b` (needs 2)", "- FAILED in 0 s: `c`", ""),
        *("      the", "      cause", "", ""),
    ]


def _check_calls(is_broken=False):
    launch = Launch.read()
    torch.cuda.set_device(device := torch.device("cuda", launch.rank))
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if launch.size == 1 else {}
    dist.init_process_group("nccl", device_id=device, **alone)
    if is_broken:
        NcclTransport._average_in_place = lambda *_: None
    return nccl_transport.check_calls(device)


@pytest.mark.parametrize("world", [1, 3])
def test_each_call_of_the_nccl_transport_gives_the_right_values(cuda, world):
    assert [len(calls) for calls in cuda(_check_calls, world)] == [7] * world


def test_a_wrong_value_from_the_transport_is_named(sim):
    assert all("Mean: " in each.error for each in sim.outcomes(_check_calls, 2, is_broken=True))


def _train_alone(dtype, run):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(size, size) for size in [512] * 3)).to(run.device, dtype)
    run.attach(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for batch in run.batches(torch.randn(6 * 32, 512).to(dtype)):
        run.step(lambda batch: (model(batch) - batch).square().mean(), batch)
    return toy.weights_of(model)


def _lone_rank_with_and_without_nccl():
    torch.cuda.set_device(device := torch.device("cuda", 0))
    dist.init_process_group("nccl", device_id=device, store=dist.HashStore(), rank=0, world_size=1)
    found = []
    for rule, dtype in [
        (paceline.Gradient(), torch.float32),
        (paceline.Gradient(), torch.bfloat16),
        (paceline.Diloco(every=2), torch.bfloat16),
        (paceline.Diloco(every=4, overlap_steps=2, compress="bf16"), torch.float32),
    ]:
        with nccl_transport.run_over_nccl(rule) as run:
            over_nccl = _train_alone(dtype, run), run._runtime.sync.transport.name
        with toy.new_run(run_dir=f"run{len(found)}", sync=rule) as run:
            found.append((*over_nccl, _train_alone(dtype, run)))
    return found


def test_one_gpu_runs_steps_and_syncs_over_nccl_to_the_local_result(cuda):
    """It is the one test in which a lone real GPU has transfers on other streams than the step's."""
    for weights, transport, expected in cuda(_lone_rank_with_and_without_nccl, timeout_s=120)[0]:
        assert transport == "nccl"
        torch.testing.assert_close(weights, expected, rtol=0, atol=5e-5)
