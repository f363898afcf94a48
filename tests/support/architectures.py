"""Small versions of many kinds of model. Each builder gives a model, and a function from it to a loss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn


def vision(name, side=32, **options):
    def build():
        torchvision = pytest.importorskip("torchvision")

        images, labels = torch.randn(2, 3, side, side), torch.tensor([1, 3])
        model = torchvision.models.get_model(name, num_classes=5, **options)
        return model, lambda model: F.cross_entropy(model(images), labels)

    return build


def shallow(name):
    """A torchvision model with all of its stages, but at most two blocks in each."""

    def build():
        model, loss_fn = vision(name)()
        for stage in list(model.modules()):
            if isinstance(stage, nn.Sequential) and len({type(block) for block in stage}) == 1:
                del stage[2:]
        return model, loss_fn

    return build


def patches(name, **options):
    def build():
        torchvision = pytest.importorskip("torchvision")

        images, model = torch.randn(2, 3, 32, 32), getattr(torchvision.models, name)(num_classes=5, **options)
        nn.init.normal_([*model.parameters()][-2])
        return model, lambda model: model(images).square().mean()

    return build


def language(family, head, **options):
    def build():
        import transformers

        config = getattr(transformers, f"{family}Config")(
            vocab_size=50, bos_token_id=1, eos_token_id=2, **options
        )
        text, mask = torch.randint(3, 50, (2, 12)), torch.ones(2, 12, dtype=torch.long)
        mask[0, 9:] = 0
        model = getattr(transformers, family + head)(config).train()
        return model, lambda model: model(input_ids=text, attention_mask=mask, labels=text).loss

    return build


def own(kind, *shape):
    def build():
        inputs = torch.randn(*shape)
        return kind(), lambda model: model(inputs).float().square().mean()

    return build


class Recurrent(nn.Module):
    """The cells split their gates with an op that hides its aliasing, and then work on them in place."""

    def __init__(self):
        super().__init__()
        self.before, self.lstm = nn.Linear(8, 8), nn.LSTM(8, 8, 2, dropout=0.2, batch_first=True)
        self.gru, self.cell = nn.GRU(8, 8, batch_first=True), nn.LSTMCell(8, 8)

    def forward(self, inputs):
        # oneDNN's LSTM raises in bf16 on a CPU that lacks those instructions.
        with torch.backends.mkldnn.flags(enabled=not torch.is_autocast_enabled("cpu"), allow_tf32=None):
            hidden, state = self.gru(self.lstm(self.before(inputs).tanh())[0])[0], None
        for step in hidden.unbind(1):
            state = self.cell(step, state)
        return state[0]


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
            shifted = hidden + 1
            hidden[:, :2] *= 3
            hidden[1] = shifted[0].sin()
            hidden.t()[4:].add_(shifted.t()[:4])
            hidden = F.dropout(F.silu(hidden, inplace=True), 0.2, inplace=True).mul_(2) * shifted
        return hidden


class Aliasing(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, inputs):
        first, second, third = self.wide(inputs).unsafe_chunk(3, -1)
        gated = first.sigmoid_() * second.tanh_() + third
        signs = gated.detach().view(torch.int16 if gated.element_size() == 2 else torch.int32) < 0
        spectrum = torch.fft.rfft(gated.float())
        power = torch.view_as_real(spectrum * spectrum.conj()).sum((-1, -2))
        return self.narrow(gated.expand(2, -1, -1, -1) * signs).transpose(0, 1).sum((1, 3)) * power


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, hidden):
        for layer in self.layers:
            if torch.rand(()).item() < 0.7:
                hidden = layer(hidden).relu() if hidden.sum().item() > 0 else layer(hidden).tanh()
            chosen = hidden[:, 0] > hidden[:, 0].median()
            hidden = torch.cat([hidden[chosen] * 2, hidden[~chosen].cos()])
        return hidden


class Swish(torch.autograd.Function):
    """Like a fused kernel, it works in place on what it has saved."""

    @staticmethod
    def forward(context, inputs):
        context.save_for_backward(inputs, gate := inputs.sigmoid())
        return inputs * gate

    @staticmethod
    def backward(context, gradient):
        inputs, gate = context.saved_tensors
        return gradient * gate * inputs.mul_(1 - gate).add_(1)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, hidden):
        for layer in self.layers:
            linear = layer(hidden)
            beside = (linear + 1).sin()
            hidden = beside + Swish.apply(linear).cos()
        return hidden


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        norms = nn.utils.parametrizations
        self.shared = nn.BatchNorm2d(4)
        self.layers = nn.Sequential(
            *(norms.spectral_norm(nn.Conv2d(3, 4, 3)), self.shared, nn.PReLU(), nn.Dropout2d(0.3)),
            *(
                norms.weight_norm(nn.Conv2d(4, 4, 3)),
                nn.InstanceNorm2d(4, track_running_stats=True),
                nn.RReLU(),
            ),
            *(
                nn.ConvTranspose2d(4, 4, 2, 2),
                nn.GroupNorm(2, 4),
                nn.Upsample(scale_factor=2),
                nn.MaxPool2d(2),
            ),
        )

    def forward(self, images):
        frozen = self.shared.eval()(self.layers[0](images)).sin().mean()
        self.shared.train()
        return self.shared(self.layers(images)) * frozen


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.GELU()) for _ in range(3)
        )

    def forward(self, hidden):
        hidden = self.blocks[0](hidden)
        for block, is_reentrant in zip(self.blocks[1:], (False, True), strict=True):
            hidden = torch.utils.checkpoint.checkpoint(block, hidden * 2, use_reentrant=is_reentrant).sin()
        return hidden


class Penalised(nn.Module):
    """A backward pass inside the forward pass."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Softplus(), nn.Dropout(0.1), nn.Linear(16, 1))

    def forward(self, inputs):
        inputs = inputs.clone().requires_grad_()
        scores = self.layers(inputs * 2)
        return scores + torch.autograd.grad(scores.sum(), inputs, create_graph=True)[0].norm(
            dim=1, keepdim=True
        )


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SMALL, "intermediate_size": 48, "num_key_value_heads": 2}
ARCHITECTURES = {
    "ResNet": shallow("resnet50"),
    "DenseNet": patches("DenseNet", block_config=(3, 4, 3, 2), drop_rate=0.1),
    "EfficientNet": shallow("efficientnet_b0"),
    "MobileNetV3": vision("mobilenet_v3_small"),
    "ShuffleNetV2": vision("shufflenet_v2_x0_5"),
    "SqueezeNet": vision("squeezenet1_1"),
    "ViT": patches(
        "VisionTransformer",
        image_size=32,
        patch_size=8,
        num_layers=2,
        num_heads=2,
        hidden_dim=16,
        mlp_dim=32,
        dropout=0.1,
    ),
    "Swin": patches(
        "SwinTransformer", patch_size=[4, 4], embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=[4, 4]
    ),
    "GPT-2": language("GPT2", "LMHeadModel", n_embd=32, n_layer=2, n_head=4, attn_pdrop=0.0, use_cache=False),
    "GPT-2 with a cache": language("GPT2", "LMHeadModel", n_embd=32, n_layer=2, n_head=4, use_cache=True),
    "Llama": language("Llama", "ForCausalLM", **DECODER),
    "BERT": language("Bert", "ForMaskedLM", **SMALL, intermediate_size=48),
    "T5": language(
        "T5",
        "ForConditionalGeneration",
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    ),
    "OPT with layer drop": language(
        "OPT", "ForCausalLM", **SMALL | {"num_hidden_layers": 4}, ffn_dim=48, layerdrop=0.3
    ),
    "Mixtral": language("Mixtral", "ForCausalLM", **DECODER, num_local_experts=4),
    "LSTM and GRU": own(Recurrent, 3, 5, 8),
    "in place": own(InPlace, 4, 8),
    "aliasing": own(Aliasing, 3, 4, 8),
    "branching": own(Branching, 6, 8),
    "custom function": own(Custom, 4, 8),
    "norms": own(Normed, 3, 3, 10, 10),
    "checkpointed": own(Checkpointed, 4, 8),
    "gradient penalty": own(Penalised, 4, 8),
}
