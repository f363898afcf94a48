"""The two models of the budget suites, and torch's own ways of recomputing their activations."""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential


class ModelCase(NamedTuple):
    """A model with a batch and a loss function."""

    model: nn.Module
    batch: tuple[Tensor, ...]
    loss_fn: Callable[[nn.Module, tuple[Tensor, ...]], Tensor]


def resnet50(examples: int, side: int = 224, is_tiny: bool = False) -> ModelCase:
    from torchvision.models import resnet

    class Tiny(resnet.ResNet):
        def _make_layer(self, block, planes, *arguments, **options):
            return super()._make_layer(block, planes // 64, *arguments, **options)

    net = (Tiny if is_tiny else resnet.ResNet)(resnet.Bottleneck, [3, 4, 6, 3])
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
    blocks = nn.Sequential(stem, *net.layer1, *net.layer2, *net.layer3, *net.layer4)
    model = nn.Sequential(blocks, net.avgpool, nn.Flatten(), nn.Linear(net.inplanes, 1000))
    batch = (torch.randn(examples, 3, side, side), torch.zeros(examples, dtype=torch.long))
    return ModelCase(model, batch, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))


def gpt2(examples: int, length: int = 1024, is_tiny: bool = False) -> ModelCase:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 24, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0} if is_tiny else {}
    model = GPT2LMHeadModel(GPT2Config(attn_pdrop=0.0, use_cache=False, attn_implementation="sdpa", **sizes))
    model.loss_type = "ForCausalLM"
    text = torch.randint(64, (examples, length))
    return ModelCase(model.train(), (text,), lambda model, batch: model(batch[0], labels=batch[0]).loss)


MODEL_CASES = {"ResNet-50": resnet50, "GPT-2": gpt2}


def blocks_of(model: nn.Module) -> nn.Module:
    return model[0] if isinstance(model, nn.Sequential) else model.transformer.h


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """Return a copy of the model whose modules are new, but whose parameters and buffers are shared."""
    return copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})


def by_block(model: nn.Module) -> nn.Module:
    """Return a copy that uses torch.utils.checkpoint on each block."""
    copied = copy_sharing_weights(model)
    for block in blocks_of(copied):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return copied


def in_segments(model: nn.Module, segments: int) -> nn.Module:
    """Return a copy that uses checkpoint_sequential over its blocks.

    GPT-2 calls its blocks itself, so the first block runs them all. With no padding they need no mask.
    """
    copied = copy_sharing_weights(model)
    blocks = blocks_of(copied)
    forwards = [block.forward for block in blocks]
    for block in blocks:
        block.forward = lambda hidden, *_, **__: hidden
    blocks[0].forward = lambda hidden, *_, **__: checkpoint_sequential(
        forwards, segments, hidden, use_reentrant=False
    )
    return copied
