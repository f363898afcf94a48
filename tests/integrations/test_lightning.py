"""`PacelineStrategy`, beside Lightning's own DDP. Cases share a launch, since Lightning imports slowly."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import forked_trials
import paceline
import toy
from harness import Launcher
from harness.platforms import Cpu
from manual import sides_of_diff
from trainers import RULES, collectives, config_for, in_own_loop, results_of, resume_stored

pytestmark = [pytest.mark.slow, pytest.mark.libraries]
# Lightning then takes the ranks for torchrun's, and starts none.
AS_TORCHRUN = {"TORCHELASTIC_RUN_ID": "test"}
DATA, HELD_OUT = toy.make_data(40), toy.make_data(8, seed=1)
MiB = 2**20


def network(dropout=0.2, width=16):
    torch.manual_seed(0)
    layers = [nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(dropout), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3))


def module_for(net=None, manual=False):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = net or network(), not manual

        def training_step(self, batch):
            if not manual:
                self.log("loss", loss := toy.loss_of(self.net, batch))
                return loss
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(toy.loss_of(self.net, batch))
                    optimizer.step()
            return None

        def validation_step(self, batch):
            self.log("held_out", toy.loss_of(self.net, batch), sync_dist=True)

        def configure_optimizers(self):
            parts = [self.net[:2], self.net[2:]] if manual else [self.net]
            return [torch.optim.SGD(part.parameters(), lr=0.05, momentum=0.9) for part in parts]

    return Module()


def trainer_for(name, rule, config=None, hooks=None, callbacks=(), **settings):
    """With no rule, it has Lightning's DDP. `hooks` are a callback's methods."""
    import lightning

    from paceline.integrations.lightning import PacelineStrategy

    lightning.seed_everything(1, verbose=False)
    strategy = (
        PacelineStrategy(config_for(rule, name, **config or {}))
        if rule
        else "ddp_find_unused_parameters_true"
    )
    defaults = {"max_epochs": 2, "devices": 2, "enable_checkpointing": bool(callbacks), "logger": False}
    return lightning.Trainer(
        strategy=strategy,
        callbacks=[type("Hooks", (lightning.Callback,), hooks or {})(), *callbacks],
        default_root_dir=name,
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | settings,
    )


def trained(name, rule, module=None, loader=None, resume=None, **settings):
    module = module or module_for()
    loaders = loader or DataLoader(DATA, 4, shuffle=True), DataLoader(HELD_OUT, 4)
    trainer_for(name, rule, **settings).fit(module, *loaders, ckpt_path=resume)
    return toy.weights_of(module.net)


def saver(name, **settings):
    from lightning.pytorch.callbacks import ModelCheckpoint

    return [ModelCheckpoint(name, "{step}", save_top_k=-1, **settings)]


def beside_ddp(**settings):
    found = []
    for own in [settings, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "val_check_interval": 3}]:
        found.append([trained(f"{rule}{len(own)}", rule, **own) for rule in (None, "gradient")])
    return [*found, [trained(f"manual-{rule}", rule, module_for(manual=True)) for rule in (None, "gradient")]]


def beside_own_loop():
    found = {}
    for rule in RULES:
        seen, scored, module = [], [], module_for(network(dropout=0.0))
        hooks = {
            "on_train_batch_start": lambda _, __, ___, batch, ____, seen=seen: seen.append(batch),
            "on_validation_end": lambda _, __, own, scored=scored: scored.append(toy.weights_of(own.net)),
        }
        callbacks = saver(rule, save_on_train_epoch_end=False)
        final = trained(rule, rule, module, hooks=hooks, callbacks=callbacks, num_sanity_val_steps=0)
        files = [torch.load(f"{rule}/step={step}.ckpt", weights_only=True)["state_dict"] for step in (5, 10)]
        saved = [{name.removeprefix("net."): value for name, value in each.items()} for each in files]
        again = network(dropout=0.0)
        own = in_own_loop(
            rule, again, seen, lambda batch, again=again: toy.loss_of(again, batch), evaluates_at=5
        )
        found[rule] = own, (scored[0], final), tuple(saved)
    return found


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(toy.make_data(20, seed=int(os.environ["RANK"])), 4)


def resuming(rules=("gradient", "diloco", "streaming"), **settings):
    found = {}
    for rule in rules:
        settings["max_epochs"] = 3
        whole = trained(f"whole-{rule}", rule, callbacks=saver(f"whole-{rule}"), **settings)
        module, trainer = module_for(), trainer_for(f"short-{rule}", rule, **settings | {"max_epochs": 1})
        trainer.fit(module, DataLoader(DATA, 4, shuffle=True), DataLoader(HELD_OUT, 4))
        trainer.save_checkpoint(f"short-{rule}/after.ckpt")
        paths = [f"whole-{rule}/step=5.ckpt", f"whole-{rule}/step=10.ckpt", f"short-{rule}/after.ckpt"]
        found[rule] = whole, *(trained(f"again-{rule}", rule, resume=path, **settings) for path in paths)
    return found


def resuming_in_an_epoch():
    settings = {"use_distributed_sampler": False, "limit_val_batches": 0}
    whole = trained(
        "steps",
        "diloco",
        None,
        stateful_loader(),
        callbacks=saver("steps", every_n_train_steps=1),
        **settings,
    )
    paths = [f"steps/step={step}.ckpt" for step in (4, 7)]
    return whole, *(trained("again", "diloco", None, stateful_loader(), path, **settings) for path in paths)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return DATA[index][0] + torch.randn(6) / 10, DATA[index][1]


def resuming_augmented_and_averaged():
    from lightning.pytorch.callbacks import EMAWeightAveraging
    from torchdata.stateful_dataloader import StatefulDataLoader

    def train(name, resume=None, **settings):
        callbacks = [*saver(name, every_n_train_steps=1), EMAWeightAveraging(decay=0.8)]
        loader = StatefulDataLoader(Augmented(), 4)
        return trained(name, "average", None, loader, resume, callbacks=callbacks, **settings)

    train("validated", val_check_interval=2)
    train("skipping", "validated/step=2.ckpt", val_check_interval=2)
    return [
        train("noisy", path, limit_val_batches=0) for path in (None, "noisy/step=2.ckpt", "noisy/step=7.ckpt")
    ]


def stepping_a_bare_optimizer():
    module = module_for(manual=True)
    module.optimizers = lambda: module.trainer.optimizers
    trained("bare", "average", module)


def signalled():
    from lightning.pytorch.callbacks import OnExceptionCheckpoint

    def kill(_, trainer, *__):
        if trainer.global_step == 2 and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    settings = {"use_distributed_sampler": False, "limit_val_batches": 0, "max_epochs": 30}
    whole = trained("unbroken", "diloco", module_for(network(0.0)), stateful_loader(), **settings)
    with pytest.raises(SystemExit):
        options = {"hooks": {"on_train_batch_start": kill}, "callbacks": [OnExceptionCheckpoint("killed")]}
        trained("killed", "diloco", module_for(network(0.0)), stateful_loader(), **options, **settings)
    resumed = trained(
        "again", "diloco", module_for(network(0.0)), stateful_loader(), "killed/on_exception.ckpt", **settings
    )
    return whole, resumed


def counting_collectives():
    counts, hooks = [], {"on_train_batch_end": lambda *_: counts.append(collectives())}
    trained("counted", paceline.Average(every=20), hooks=hooks, max_epochs=1)
    return counts[-1] - counts[0]


def stopping_early_and_then_testing():
    def stop(_, trainer, *__):
        trainer.should_stop = trainer.global_step == 4

    module, trainer = module_for(), trainer_for("early", "diloco", hooks={"on_train_batch_end": stop})
    trainer.fit(module, DataLoader(DATA, 4))
    weights = toy.weights_of(module)
    trainer.validate(module, DataLoader(HELD_OUT, 4), verbose=False)
    return weights, [type(each).__name__ for each in trainer.callbacks]


def refusals():
    from paceline.integrations.lightning import PacelineStrategy

    found = []
    for arguments, options in [
        ([paceline.Config(sync="async_downpour")], {}),
        ([paceline.Config(clip_norm=1.0)], {}),
        (["diloco"], {}),
        ([], {"static_graph": True}),
    ]:
        with pytest.raises(paceline.ConfigError) as caught:
            PacelineStrategy(*arguments, **options)
        found.append(str(caught.value))
    return found


def the_readmes_diff():
    found = []
    for program in sides_of_diff("README.md", 2):
        exec(program, names := {"module": module_for(), "loader": DataLoader(DATA, 4)})
        found.append(toy.weights_of(names["module"]))
    return found


CASES = [
    the_readmes_diff,
    beside_ddp,
    beside_own_loop,
    resuming,
    resuming_in_an_epoch,
    resuming_augmented_and_averaged,
    stepping_a_bare_optimizer,
    counting_collectives,
    stopping_early_and_then_testing,
    refusals,
    signalled,
]


def a_stored_checkpoint():
    return resume_stored("lightning")


def _run_cases():
    return {case.__name__: case() for case in [*CASES, a_stored_checkpoint]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def cases(request, shared_platform, folder):
    return Launcher(shared_platform(Cpu, request.node), folder)(_run_cases, 2, env=AS_TORCHRUN, timeout_s=600)


def test_both_sides_of_the_readmes_diff_end_on_the_same_weights(cases, folder):
    toy.assert_same(*results_of(cases, the_readmes_diff)[0])
    assert toy.read(folder, "summary.json", "paceline")["status"] == "finished"


def test_gradient_gives_the_bits_of_lightnings_ddp_with_dropout_and_batch_norm(cases, folder):
    first, second = results_of(cases, beside_ddp)
    for (theirs, ours), (_, others) in zip(first, second, strict=True):
        toy.assert_same(theirs, ours, others)
    summary = toy.read(folder / "gradient3", "summary.json")
    assert [summary[key] for key in ("status", "steps", "samples")] == ["finished", 6, 80]
    assert toy.read(folder / "gradient3", "memory.json")["warnings"] == []


def test_training_validation_and_saved_models_equal_those_of_pacelines_own_loop(cases):
    for found in results_of(cases, beside_own_loop):
        # As a kind of sync=gradient, it keeps rank 0's statistics under a trainer.
        for weights in (each for pair in found["compressed"] for each in pair):
            del weights["1.running_mean"], weights["1.running_var"]
        for own, trainers, saved in found.values():
            toy.assert_same(own, trainers, saved)


def test_lightnings_resume_equals_an_unbroken_run(cases):
    for found in results_of(cases, resuming):
        for outcomes in found.values():
            toy.assert_same(*outcomes)


def test_a_resume_in_mid_epoch_is_exact_with_a_stateful_loader(cases):
    for outcomes in results_of(cases, resuming_in_an_epoch):
        toy.assert_same(*outcomes)


def test_that_holds_in_later_epochs_with_augmentation_and_an_average_or_the_run_warns(cases, folder):
    for outcomes in results_of(cases, resuming_augmented_and_averaged):
        toy.assert_same(*outcomes)
    assert toy.read(folder / "noisy", "memory.json")["warnings"] == []
    assert (
        "just before a validation" in toy.read(folder / "skipping", "memory.json")["warnings"][0]["message"]
    )


def test_the_steps_of_an_optimizer_without_lightnings_wrapper_are_counted(cases, folder):
    assert toy.read(folder / "bare", "summary.json")["steps"] == 10


def test_a_sigterm_to_one_rank_ends_all_at_one_step_whose_checkpoint_resumes(cases, folder):
    for outcomes in results_of(cases, signalled):
        toy.assert_same(*outcomes)
    summary = toy.read(folder / "killed", "summary.json")
    assert summary["status"] == "preempted" and summary["steps"] < 150


def test_a_periodic_rules_step_has_no_collective(cases):
    assert results_of(cases, counting_collectives) == [0, 0]


def test_an_early_stop_leaves_one_model_and_the_trainer_as_it_was(cases):
    (first, callbacks), (second, _) = results_of(cases, stopping_early_and_then_testing)
    toy.assert_same(first, second)
    assert callbacks == ["Hooks"]


def test_what_cannot_work_is_refused_with_the_reason(cases):
    words = ["asynchronous", "gradient_clip_val", "Give a paceline.Config", "static_graph"]
    for message, word in zip(results_of(cases, refusals)[0], words, strict=True):
        assert word in message


def _on_gpus():
    found = {
        "ddp": beside_ddp(precision="16-mixed"),
        "resumed": resuming(["streaming"], precision="16-mixed"),
    }
    settings = {"loader": DataLoader(toy.make_data(16384), 2048), "max_epochs": 1}
    found["budget"] = [
        trained(name, "gradient", module_for(network(width=512)), config=config, **settings)
        for name, config in [("free", {}), ("budget", {"memory": {"budget": "48MiB"}})]
    ]
    return found


def test_on_gpus_fp16_a_budget_and_a_resume_keep_the_bits(cuda, tmp_path):
    if not cuda.has_devices_for(2):
        pytest.skip("Lightning needs a GPU for each rank")
    first, second = cuda(_on_gpus, 2, env=AS_TORCHRUN, timeout_s=600)
    for outcomes in [*first["ddp"], first["budget"], *first["resumed"].values(), *second["resumed"].values()]:
        toy.assert_same(*outcomes)
    free, kept = (toy.read(tmp_path / name, "memory.json")["ranks"][0] for name in ("free", "budget"))
    assert kept["peak_allocated_bytes"] <= 48 * MiB < free["peak_allocated_bytes"]


SCRIPT = """
import sys
sys.path.insert(0, {folder!r})
from test_lightning import *

options = {{"config": {{"memory": {{"baseline": True, "limit": "2GiB"}}}}, "max_epochs": 1}}
rule = paceline.Gradient(check_finite=False)
trained("fits", rule, module_for(network(width=2048)), callbacks=saver("fits"), logger=True, **options)
trained("fails", rule, module_for(network(width=2048)), iter([toy.make_data(300_000).tensors]), **options)
"""


def test_on_gpus_the_report_has_a_baseline_and_running_out_of_memory_is_explained(sim, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(folder=str(Path(__file__).parent)))
    ended = forked_trials.run_forked(sim, "train.py", ranks=2, env=AS_TORCHRUN, values=True)
    assert "ran out of memory at step 0, in the forward pass" in ended.stdout, ended.stdout
    assert "double accumulate_grad_batches" in ended.stdout
    report = toy.read(tmp_path / "fits", "memory.json")
    overheads = [
        own["peak_allocated_bytes"] - report["baseline"]["peak_allocated_bytes"] for own in report["ranks"]
    ]
    assert all(0 <= each <= 8 * MiB < report["baseline"]["items"]["parameters"] for each in overheads)
    assert os.listdir(tmp_path / "fits/lightning_logs") == ["version_0"]
    assert [path.name for path in (tmp_path / "fits").glob("*.ckpt")] == ["step=5.ckpt"]
    assert toy.read(tmp_path / "fails", "summary.json")["status"] == "failed"


def test_a_stored_checkpoint_resumes_to_the_stored_result(cases):
    for resumed, finished in results_of(cases, a_stored_checkpoint):
        toy.assert_near(resumed, finished, 1e-5)
