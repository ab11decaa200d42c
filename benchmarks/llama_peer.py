"""llama.cpp, through llama-cpp-python's plain bindings, on a Llama-like model from the Hugging Face Hub."""

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from .downloads import FOLDER

FILE_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}
_SILENCE = llama_cpp.llama_log_callback(lambda level, text, context: None)


def _paired(weights, heads):
    """llama.cpp rotates neighbouring channels, where transformers rotates those that are half a head apart."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def _write_float(repository, path):
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(repository, "model.safetensors")).items():
        weights, layer = tensor.float().numpy(), name.split(".")[-2]
        weights = _paired(weights, heads[layer]) if layer in heads else weights
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(repository, kind):
    """`kind` is F32 or one of `FILE_TYPES`, which llama.cpp's own quantiser makes. Made if the cache lacks it."""
    llama_cpp.llama_log_set(_SILENCE, None)
    path = FOLDER / f"{repository.rpartition('/')[2]}.{kind}.gguf"
    if path.exists():
        return path
    FOLDER.mkdir(exist_ok=True)
    draft = path.with_suffix(".draft")
    if kind == "F32":
        _write_float(repository, draft)
    else:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = FILE_TYPES[kind]
        if llama_cpp.llama_model_quantize(bytes(gguf_file(repository, "F32")), bytes(draft), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantise {repository}")
    draft.replace(path)
    return path


class Llama:
    """One sequence, with llama.cpp's default cache of halves."""

    def __init__(self, path, threads, flash_attention, capacity=2048):
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = capacity
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._batch = llama_cpp.llama_batch_init(capacity, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._length = 0

    def reset(self, keep=0):
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, keep, -1)
        self._length = keep

    def feed(self, tokens, all_logits=False):
        """The logits after the last token, or after each. They last until the next call."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = token, self._length + at, 1, 0
            batch.logits[at] = all_logits or at == len(tokens) - 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        self._length += len(tokens)
        shape = len(tokens) if all_logits else 1, self._vocabulary
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
