"""The GPU benchmark's models, as PyTorch modules with seeded weights. Both sides of the comparison start from these."""

import importlib
import zlib

import numpy as np
import torch
import transformers as hf
from transformers.initialization import no_init_weights
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from .inputs import images, tokens

SAMPLES = 3
"""A batch repeats this many different samples, so that one small run of the reference checks all of it."""
PERIOD = 4099
"""Of compressible weights. It is prime, so that no two neighbouring filters are alike."""
TOKENS = 128


class _Call(torch.nn.Module):
    """Takes tensors in order, and gives one."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def _classifier(model):
    return _Call(model, lambda model, x: model(pixel_values=x).logits), {"x": images((SAMPLES, 3, 224, 224), seed=0)}


def resnet50():
    return _classifier(hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)))


def mobilenetv2():
    return _classifier(hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000, tf_padding=False)))


def convnext_t():
    return _classifier(hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=1000)))


def vit_b():
    return _classifier(hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)))


def minilm():
    config = hf.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    model = hf.BertModel(config, add_pooling_layer=False)
    return _Call(model, lambda model, *inputs: model(*inputs).last_hidden_state), tokens(SAMPLES, TOKENS, seed=0)


def whisper_encoder():
    """Of Whisper tiny, on 30 seconds of sound."""
    model = WhisperEncoder(hf.WhisperConfig())
    features = images((SAMPLES, 1, 80, 3000), seed=0)[:, 0]
    return _Call(model, lambda model, x: model(x).last_hidden_state), {"x": features}


def smollm2_step():
    """The logits of one token of SmolLM2-135M, after 127 others."""
    layers, heads, head_size = 30, 3, 64
    config = hf.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=heads,
        tie_word_embeddings=True,
    )

    def step(model, token, past):
        cache = hf.DynamicCache()
        for layer in range(layers):
            cache.update(past[:, 2 * layer], past[:, 2 * layer + 1], layer)
        return model(input_ids=token, past_key_values=cache).logits

    generator = np.random.default_rng(0)
    past = np.resize(generator.standard_normal(PERIOD, np.float32), (SAMPLES, 2 * layers, heads, TOKENS - 1, head_size))
    return _Call(hf.LlamaForCausalLM(config), step), {"token": generator.integers(0, 49152, (SAMPLES, 1)), "past": past}


MODELS = {
    make.__name__: make for make in (resnet50, mobilenetv2, convnext_t, vit_b, minilm, whisper_encoder, smollm2_step)
}


def build(name, compressible=False):
    """A module with one output, and a few samples of each input by name.

    `name` is one of `MODELS`, or `package.module:function` for a function that returns such a pair.
    """
    if name not in MODELS:
        module, _, function = name.partition(":")
        model, samples = getattr(importlib.import_module(module), function)()
        return _Call(model, lambda model, *inputs: model(*inputs)).eval(), samples
    with no_init_weights():
        model, samples = MODELS[name]()
    _seed(model, compressible)
    return model.eval(), samples


def attend_without_masks(model):
    """For a model that is given no mask. While it is traced, transformers makes up one that hides nothing, and with
    that PyTorch leaves its fused attention for a far slower path. It makes none for a function of another name."""
    hf.AttentionInterface.register("unmasked", sdpa_attention_forward)
    for module in model.modules():
        if getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa":
            module.config._attn_implementation = "unmasked"


@torch.no_grad()
def _seed(model, compressible):
    """NumPy draws the numbers, since PyTorch's differ from one version to the next."""
    for name, parameter in model.named_parameters():
        generator, count = np.random.default_rng(zlib.crc32(name.encode())), parameter.numel()
        drawn = min(count, PERIOD if parameter.ndim > 1 else 1) if compressible else count
        if parameter.ndim > 1:
            gain = 1.5 if parameter.ndim == 4 else 1
            values = generator.standard_normal(drawn, np.float32) * (gain / parameter[0].numel()) ** 0.5
            values -= values.mean()
        elif name.endswith("bias"):
            values = generator.normal(0, 0.1, count)
        else:
            values = generator.uniform(*((0.2, 0.6) if "layer_scale" in name else (0.8, 1.2)), drawn)
        parameter.copy_(torch.from_numpy(np.resize(values, parameter.shape)))
