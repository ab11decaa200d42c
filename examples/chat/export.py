"""Writes smol.onnx, with its cache of keys and values as inputs and outputs, and tokenizer.json."""

import shutil

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, DynamicCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(torch.nn.Module):
    """Gives the logits that follow the last token, and the cache with the new tokens appended."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[0::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(input_ids=input_ids, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export(name, path):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = model.config
    parts = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.zeros(1, config.num_key_value_heads, 5, config.head_dim) for _ in parts]
    torch.onnx.export(
        Decoder(model).eval(),
        (torch.zeros(1, 3, dtype=torch.int64), past),
        path,
        input_names=["input_ids", *(f"past_key_values.{part}" for part in parts)],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=({1: "sequence_length"}, [{2: "past_sequence_length"} for _ in parts]),
        verbose=False,
    )


if __name__ == "__main__":
    export(MODEL, "smol.onnx")
    shutil.copyfile(hf_hub_download(MODEL, "tokenizer.json"), "tokenizer.json")
