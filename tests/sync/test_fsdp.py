"""What is particular to a model under FSDP: its passes, their weights, and changes to the model."""

import pytest
import torch
from torch import nn

import islands
import paceline
import toy


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.heads = nn.Linear(4, 4), nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, inputs, head=0):
        return self.heads[head](self.trunk(inputs)).square().mean()


def attach(run, sharded="each head"):
    from torch.distributed.fsdp import fully_shard

    model = TwoHeads()
    for part in {"each head": [*model.heads, model], "the whole": [model], None: []}[sharded]:
        fully_shard(part, mesh=run.island_mesh)
    run.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    return model, optimizer


def batches(run, count=3):
    return iter(torch.randn(count, 4, 4, generator=torch.Generator().manual_seed(run.rank)) + run.rank)


def _with_own_heads(sharded, ranks_for_a_head, rule, allows_unused=False):
    with islands.new_run(rule) as run:
        model, _ = attach(run, sharded)
        if allows_unused:
            model.set_reduce_scatter_unused_params(True)
        for inputs in run.batches(batches(run)):
            run.step(lambda inputs: model(inputs, run.rank // ranks_for_a_head % 2), inputs)
        return islands.whole_weights(model)


@pytest.mark.parametrize(
    "case", [("each head", 2, "Gradient"), ("the whole", 2, "Gradient"), ("the whole", 1, "Average")]
)
def test_ranks_that_share_gradients_must_use_the_same_parameters(cpu, case):
    outcomes = cpu.outcomes(_with_own_heads, 4, *case)
    toy.assert_all_fail(outcomes, "differ in their gradients for heads.0.bias", within_s=30)


def _with_unused_parameters():
    return [
        (_with_own_heads("the whole", *case), _with_own_heads(None, *case[:2]))
        for case in [(1, "Gradient", True), (2, "Average")]
    ]


def test_unused_parameters_are_fine_where_nothing_is_mixed_up(cpu):
    from torch.distributed.fsdp import FSDPModule

    if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        pytest.skip("This torch cannot reduce unused parameters.")
    for sharded, plain in cpu(_with_unused_parameters, 4)[0]:
        toy.assert_near(sharded, plain, 1e-5)


def _accumulating(sharded, holds_back):
    with islands.new_run() as run:
        model, optimizer = attach(run, sharded)
        set_sync = model.set_requires_gradient_sync if holds_back else bool
        for inputs in run.batches(batches(run)):
            optimizer.zero_grad()
            set_sync(False)
            model(inputs[:2]).backward()
            set_sync(True)
            run.backward(model(inputs[2:]), weight=1 + 3 * run.rank)
            optimizer.step()
        return islands.whole_weights(model)


def _ways_to_accumulate():
    results = _accumulating("each head", True), _accumulating(None, False)
    with pytest.raises(paceline.PacelineError, match=r"Call model\.set_requires_gradient_sync"):
        _accumulating("each head", False)
    return results


def test_a_weight_covers_all_accumulated_passes_or_is_refused(cpu):
    for sharded, plain in cpu(_ways_to_accumulate, 2):
        toy.assert_near(sharded, plain, 1e-5)


def _two_losses(sharded):
    with islands.new_run() as run:
        model, optimizer = attach(run, sharded)
        for inputs in run.batches(batches(run)):
            for head, weight in enumerate([1 + 9 * (run.rank % 2), None]):
                optimizer.zero_grad()
                run.backward(model(inputs, head), weight=weight)
                optimizer.step()
        return islands.whole_weights(model)


def _with_and_without():
    return _two_losses("each head"), _two_losses(None)


def test_a_losss_weight_holds_for_its_own_backward_pass_alone(cpu):
    for sharded, plain in cpu(_with_and_without, 4):
        toy.assert_near(sharded, plain, 1e-5)


def _growing():
    from torch.distributed.fsdp import fully_shard

    for is_sharded, phrase in [(False, "late.weight is trained but not"), (True, "changed since run.attach")]:
        with pytest.raises(paceline.PacelineError, match=phrase), islands.new_run() as run:
            model, optimizer = attach(run)
            model.late = nn.Linear(4, 4)
            if is_sharded:
                fully_shard(model.late, mesh=run.island_mesh)
            optimizer.add_param_group({"params": [*model.late.parameters()]})
            for inputs in run.batches(batches(run)):
                run.step(lambda inputs, model=model: model(model.late(inputs)), inputs)
    return True


def test_a_layer_that_is_added_after_attach_is_refused(cpu):
    assert all(cpu(_growing, 2))


def _scoring_input_gradients():
    def score(inputs):
        with torch.enable_grad():
            model(inputs := inputs.clone().requires_grad_()).backward()
        return {"saliency": inputs.grad.norm()}

    with islands.new_run("Gradient") as run:
        model, _ = attach(run)
        for inputs in run.batches(batches(run)):
            run.step(model, inputs)
        return run.evaluate(score, batches(run, 2 if run.rank < 2 else 1))["saliency"]


def test_an_evaluation_may_run_backward_on_unequally_many_batches(cpu):
    first, *others = cpu(_scoring_input_gradients, 4)
    assert first > 0
    assert others == [first] * 3


def _unequal_rates():
    with islands.new_run("Gradient", run_dir="run") as run:
        model, optimizer = attach(run)
        optimizer.param_groups[0]["lr"] = 0.01 * (1 + run.rank // 2)
        for inputs in run.batches(batches(run, 5)):
            run.step(model, inputs)


def test_islands_that_part_under_shared_gradients_are_reported(cpu, tmp_path):
    cpu(_unequal_rates, 4)
    assert "By step 4, the islands' weights differed" in str(toy.read(tmp_path, "memory.json")["warnings"])


def _staging_bytes(rule):
    with islands.new_run(rule, island_size=1, sync={"every": 1}) as run:
        run.attach(islands.sharded(islands.make_model()))
        return run._runtime.sync.held()["staging"]


def _staging_by_rule():
    return [_staging_bytes(rule) for rule in ("Gradient", "CompressedGradient", "SparseLink")]


def test_fsdp_over_all_ranks_keeps_no_staging_for_a_compressor(cpu):
    for dense, *compressed in cpu(_staging_by_rule, 2):
        assert compressed == [dense] * 2
