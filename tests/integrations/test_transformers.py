"""`PacelineTrainer`, beside the real Trainer. The cases on the CPU share one launch."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import forked_trials
import paceline
import toy
from harness import Launcher
from harness.platforms import Cpu
from manual import sides_of_diff
from trainers import RULES, collectives, config_for, in_own_loop, results_of, resume_stored

pytestmark = [pytest.mark.slow, pytest.mark.libraries]
MiB = 2**20


def gpt2(dropout=0.1, width=16, vocabulary=32, length=8):
    import transformers

    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": vocabulary, "n_positions": length, "n_embd": width, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    )


def rows(count=40, length=8):
    """Each has its own number of labels, so that the ranks' token counts differ."""
    text = torch.randint(32, (count, length), generator=torch.Generator().manual_seed(count))
    masked = torch.arange(length) > 2 + torch.arange(count)[:, None] % 6
    return [
        {"input_ids": ids, "labels": ids.masked_fill(mask, -100)}
        for ids, mask in zip(text, masked, strict=True)
    ]


def arguments_for(name, kind=None, **settings):
    import transformers

    on_cpu = {} if torch.cuda.is_available() else {"use_cpu": True, "ddp_backend": "gloo"}
    defaults = {
        "max_steps": 8,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return (kind or transformers.TrainingArguments)(name, **defaults | on_cpu | settings)


def trainer_for(name, rule, model=None, data=None, config=None, hooks=None, options=None, **settings):
    """With no rule, it is the plain Trainer. `hooks` are a callback's methods."""
    import transformers

    from paceline.integrations.transformers import PacelineTrainer

    options = {"train_dataset": data or rows(), "eval_dataset": rows(6)} | (options or {})
    options["callbacks"] = [type("Hooks", (transformers.TrainerCallback,), hooks or {})()]
    if rule is None:
        return transformers.Trainer(model or gpt2(), arguments_for(name, **settings), **options)
    ours = config_for(rule, name, **config or {})
    return PacelineTrainer(model or gpt2(), arguments_for(name, **settings), paceline_config=ours, **options)


def trained(*arguments, resume=None, **settings):
    (trainer := trainer_for(*arguments, **settings)).train(resume)
    return toy.weights_of(trainer.model)


def beside_ddp(**settings):
    found = []
    for number, own in enumerate(
        [{}, {"gradient_accumulation_steps": 3, "max_grad_norm": 0.1}, *[settings] * bool(settings)]
    ):
        own |= {"eval_strategy": "steps", "eval_steps": 3}
        found.append([trained(f"{rule}{number}", rule, **own) for rule in (None, "gradient")])
    return found


def beside_own_loop():
    found = {}
    for rule in RULES:
        model, seen, scored = gpt2(dropout=0.0), [], []
        model.register_forward_pre_hook(
            lambda module, _, given, seen=seen: seen.append(dict(given)) if module.training else None,
            with_kwargs=True,
        )
        hooks = {"on_evaluate": lambda *_, model, scored=scored, **__: scored.append(toy.weights_of(model))}
        options = {"optimizers": (torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), None)}
        settings = {
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0,
            "average_tokens_across_devices": False,
            "eval_strategy": "steps",
            "eval_steps": 5,
        }
        final = trained(
            rule, rule, model, hooks=hooks, options=options, save_strategy="steps", save_steps=5, **settings
        )
        saved = [toy.weights_of(type(model).from_pretrained(f"{rule}/checkpoint-{step}")) for step in (5, 8)]
        again = gpt2(dropout=0.0)
        own = in_own_loop(rule, again, seen, lambda batch, again=again: again(**batch).loss, evaluates_at=5)
        found[rule] = own, (scored[0], final), tuple(saved)
    return found


def resuming(rules=("gradient", "diloco", "streaming"), **settings):
    found = {}
    for rule in rules:
        settings |= {"save_strategy": "steps", "save_steps": 5, "lr_scheduler_type": "constant"}
        whole = trained(f"whole-{rule}", rule, max_steps=14, **settings)
        trained(name := f"parts-{rule}", rule, max_steps=7, **settings)
        resumes = [f"whole-{rule}/checkpoint-5", f"whole-{rule}/checkpoint-10", True]
        found[rule] = (
            whole,
            *(trained(name, rule, max_steps=14, resume=each, **settings) for each in resumes[::-1]),
        )
    return found


def from_other_checkpoints():
    trained("plain", None, save_strategy="steps")
    trained("from-plain", "diloco", max_steps=10, resume="plain/checkpoint-8")
    trained("other-rule", "average", max_steps=10, resume="whole-diloco/checkpoint-5")
    return [toy.read(Path(name), "memory.json")["warnings"] for name in ("from-plain", "other-rule")]


def best_model_with_lora():
    import peft

    model = peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    scores = iter([2.0, 1.0, 3.0])
    options = {"compute_metrics": lambda _: {"score": next(scores)}}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}
    trained("best", "diloco", model, options=options, max_steps=11, label_names=["labels"], **settings)
    return peft.get_peft_model_state_dict(model), load_file("best/checkpoint-8/adapter_model.safetensors")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(80))


def counting_collectives():
    found = {}
    for name, settings in {
        "set": {},
        "stream": {"data": Stream()},
        "logs": {"logging_strategy": "steps"},
    }.items():
        counts = []
        hooks = {"on_step_end": lambda *_, counts=counts, **__: counts.append(collectives())}
        trained(name, paceline.Average(every=20), hooks=hooks, max_steps=10, logging_steps=1, **settings)
        kinds = [each["kind"] for each in toy.read(Path(name), "memory.json")["warnings"]]
        found[name] = counts[-1] - counts[0], kinds
    return found


def subclasses():
    import datasets
    import transformers
    import trl

    from benchlib.sample_data import WORDS, save_tiny_gpt2
    from paceline.integrations.transformers import PacelineTrainerMixin

    if os.environ["RANK"] == "0":
        save_tiny_gpt2("tiny")
    torch.distributed.barrier()
    text = datasets.Dataset.from_dict({"text": [" ".join(WORDS[: 2 + row % 6]) for row in range(40)]})

    def sft(name, kind, **options):
        arguments = arguments_for(name, trl.SFTConfig, bf16=False, activation_checkpointing=False)
        return kind("tiny", arguments, train_dataset=text, **options)

    def seq2seq(name, kind, **options):
        torch.manual_seed(0)
        sizes = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(**sizes, decoder_start_token_id=0)
        )
        return kind(
            model, arguments_for(name, transformers.Seq2SeqTrainingArguments), train_dataset=rows(), **options
        )

    found = []
    for make, base in ((sft, trl.SFTTrainer), (seq2seq, transformers.Seq2SeqTrainer)):
        ours, counts, name = type("Ours", (PacelineTrainerMixin, base), {}), [], make.__name__
        hooks = {"on_step_end": lambda *_, counts=counts, **__: counts.append(collectives())}
        counter = type("Hooks", (transformers.TrainerCallback,), hooks)()
        weights = []
        for kind, options in [
            (base, {}),
            (ours, {"paceline_config": config_for("gradient", name)}),
            (ours, {"paceline_config": config_for("average", name), "callbacks": [counter]}),
        ]:
            (trainer := make(name, kind, **options)).train()
            weights.append(toy.weights_of(trainer.model))
        found.append((*weights[:2], counts[-1] - counts[0]))
    return found


def refusals():
    import transformers

    from paceline.integrations.transformers import PacelineTrainerMixin

    found = []
    for make in [
        lambda: trainer_for("no", "async_easgd"),
        lambda: trainer_for("no", "average", config={"data": {"batch_size": "auto"}}),
        lambda: trainer_for("no", "average", config={"precision": "bf16"}),
        lambda: trainer_for("no", "average", config={"checkpoint": {"every": 5}}),
        lambda: trainer_for("no", "average", auto_find_batch_size=True),
        lambda: trainer_for("no", "average", enable_jit_checkpoint=True),
        lambda: trainer_for("no", "gradient", config={"memory": {"shard": "optimizer"}}).train(),
        lambda: type("Late", (transformers.Trainer, PacelineTrainerMixin), {}),
    ]:
        with pytest.raises(paceline.PacelineError) as caught:
            make()
        found.append(str(caught.value))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # enable_jit_checkpoint has set a handler.
    return found


def leaves_signals_alone():
    handlers = []
    trained(
        "signals", "average", hooks={"on_step_end": lambda *_, **__: handlers.append(signal.getsignal(15))}
    )
    return set(handlers) == {signal.SIG_DFL}


def the_readmes_diff():
    found = []
    for program in sides_of_diff("README.md", 1):
        exec(program, names := {"model": gpt2(), "arguments": arguments_for("readme"), "train_set": rows()})
        found.append(toy.weights_of(names["model"]))
    return found


CASES = [
    the_readmes_diff,
    beside_ddp,
    beside_own_loop,
    resuming,
    from_other_checkpoints,
    best_model_with_lora,
    counting_collectives,
    subclasses,
    refusals,
    leaves_signals_alone,
]


def a_stored_checkpoint():
    return resume_stored("transformers")


def _run_cases():
    return {case.__name__: case() for case in [*CASES, a_stored_checkpoint]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def cases(request, shared_platform, folder):
    return Launcher(shared_platform(Cpu, request.node), folder)(_run_cases, 2, timeout_s=600)


def test_both_sides_of_the_readmes_diff_end_on_the_same_weights(cases, folder):
    toy.assert_same(*results_of(cases, the_readmes_diff)[0])
    assert toy.read(folder, "summary.json", "readme/paceline")["status"] == "finished"


def test_gradient_gives_the_bits_of_the_trainers_own_ddp_with_dropout(cases, folder):
    for found in results_of(cases, beside_ddp):
        for theirs, ours in found:
            toy.assert_same(theirs, ours)
    summary = toy.read(folder / "gradient1", "summary.json")
    # An epoch's last step has one batch, and not three.
    assert [summary[key] for key in ("status", "steps", "syncs", "samples")] == ["finished", 8, 8, 80]
    assert toy.read(folder / "gradient1", "memory.json")["warnings"] == []


def test_training_evaluation_and_saved_models_equal_those_of_pacelines_own_loop(cases):
    for found in results_of(cases, beside_own_loop):
        for own, trainers, saved in found.values():
            toy.assert_same(own, trainers, saved)


def test_the_trainers_resume_equals_an_unbroken_run(cases):
    for found in results_of(cases, resuming):
        for outcomes in found.values():
            toy.assert_same(*outcomes)


def test_a_checkpoint_without_this_rules_state_is_resumed_with_a_warning(cases):
    (plain,), (other,) = results_of(cases, from_other_checkpoints)[0]
    assert "has no state of Paceline's" in plain["message"] and "other sync settings" in other["message"]


def test_the_best_adapter_is_loaded_at_the_end_and_no_sync_moves_it(cases):
    for final, best in results_of(cases, best_model_with_lora):
        toy.assert_same(best, final)


def test_a_periodic_rules_step_has_no_collective_or_a_warning(cases):
    found, _ = results_of(cases, counting_collectives)
    assert found["set"] == found["stream"] == (0, [])
    assert found["logs"][0] > 0 and found["logs"][1] == ["step_collective"]


def test_the_mixin_serves_sft_trainer_and_seq2seq_trainer(cases):
    for found in results_of(cases, subclasses):
        for theirs, ours, made in found:
            toy.assert_same(theirs, ours)
            assert made == 0


def test_what_cannot_work_is_refused_with_the_reason(cases):
    words = [
        "asynchronous",
        "per_device_train_batch_size",
        "bf16=True",
        "save_steps",
        "starts training again",
        "whichever step",
        "only rank 0's optimizer",
    ]
    for message, word in zip(
        results_of(cases, refusals)[0], [*words, "lists PacelineTrainerMixin"], strict=True
    ):
        assert word in message


def test_the_trainer_keeps_its_signals(cases):
    assert results_of(cases, leaves_signals_alone) == [True, True]


def _resume_alone():
    name = "whole-diloco/checkpoint-5"
    hooks = {"on_train_begin": lambda *_, model, **__: found.append(toy.weights_of(model))}
    found = []
    trained("alone", "diloco", hooks=hooks, resume=name, ddp_backend=None)
    states = [torch.load(f"{name}/paceline_state_{rank}.pt")["tensors"] for rank in (0, 1)]
    mean = sum(each["weights/transformer.wpe.weight"] for each in states) / 2
    return (
        found[0]["transformer.wpe.weight"],
        load_file(f"{name}/model.safetensors")["transformer.wpe.weight"],
        mean,
    )


def test_a_resume_on_another_number_of_ranks_applies_the_sync_that_was_owed(cases, folder, cpu, tmp_path):
    shutil.copytree(folder / "whole-diloco", tmp_path / "whole-diloco")
    ((resumed, centre, mean),) = cpu(_resume_alone, timeout_s=200)
    # It is the first outer step after the warm-up, so Nesterov's momentum is the change itself.
    toy.assert_near(resumed, centre - 0.7 * 1.9 * (centre - mean))


def _on_gpus():
    found = {"ddp": beside_ddp(fp16=True)[1:], "resumed": resuming(["streaming"], fp16=True)}
    model = lambda: gpt2(width=64, length=64)  # noqa: E731
    settings = {"data": rows(64, 64), "per_device_train_batch_size": 16, "max_steps": 4}
    budget = {"memory": {"budget": "36MiB"}}
    found["budget"] = [
        trained(name, "gradient", model(), config=config, **settings)
        for name, config in [("free", {}), ("budget", budget)]
    ]
    return found


def test_on_gpus_fp16_a_budget_and_a_resume_keep_the_bits(cuda, tmp_path):
    for found in cuda(_on_gpus, 2, timeout_s=600):
        for outcomes in [*found["ddp"], *found["resumed"].values(), found["budget"]]:
            toy.assert_same(*outcomes)
    free, kept = (toy.read(tmp_path / name, "memory.json")["ranks"][0] for name in ("free", "budget"))
    assert kept["peak_allocated_bytes"] <= 36 * MiB < free["peak_allocated_bytes"]


SCRIPT = """
import sys
sys.path.insert(0, {folder!r})
import paceline
from test_transformers import *

model = gpt2(width=512, vocabulary=8192, length=256)
config = {{"memory": {{"baseline": True, "limit": "3GiB"}}, "sync": paceline.Gradient(check_finite=False)}}
trainer = trainer_for("fits", "gradient", model, rows(64, 256), max_steps=6, save_strategy="steps")
trainer.paceline_config = paceline.Config(**config)
trainer.train()
trainer = trainer_for("fails", "gradient", model, rows(512, 256), per_device_train_batch_size=256)
trainer.paceline_config = paceline.Config(**config)
trainer.train()
"""


def test_on_gpus_the_report_has_a_baseline_and_running_out_of_memory_is_explained(sim, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(folder=str(Path(__file__).parent)))
    ended = forked_trials.run_forked(sim, "train.py", ranks=2)
    assert "ran out of memory at step 0, in the forward pass" in ended.stdout, ended.stdout
    assert "Halve per_device_train_batch_size" in ended.stdout
    report = toy.read(tmp_path / "fits", "memory.json", "paceline")
    overheads = [
        own["peak_allocated_bytes"] - report["baseline"]["peak_allocated_bytes"] for own in report["ranks"]
    ]
    assert all(0 <= each <= 8 * MiB < report["baseline"]["items"]["parameters"] for each in overheads)
    assert sorted(os.listdir(tmp_path / "fits")) == ["checkpoint-6", "paceline"]
    assert (tmp_path / "fits/checkpoint-6/paceline_state_1.pt").stat().st_size < MiB
    assert toy.read(tmp_path / "fails", "summary.json", "paceline")["status"] == "failed"


def test_a_stored_checkpoint_resumes_to_the_stored_result(cases):
    for resumed, finished in results_of(cases, a_stored_checkpoint):
        toy.assert_near(resumed, finished, 1e-5)
