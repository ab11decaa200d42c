"""SmolLM2-135M with its cache as a state, beside llama.cpp and ONNX Runtime.

The peer is llama.cpp at the same bits, with the better of its two attention paths. Each engine gives the logits of the
last token alone. llama.cpp must be built for this machine, which `pip install llama-cpp-python gguf` does.
"""

import importlib.util
import itertools
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import geometric_mean

import click
import numpy as np
import onnxruntime

from sketchfuse.compiler import compile, jit
from sketchfuse.compiler.workbench.timing import time_alternately
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import difference, hardware

from .checkouts import ROOT
from .downloads import FOLDER

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = {"f32": "F32", "int8": "Q8_0", "int4": "Q4_0"}
"""Ours, with llama.cpp's of as many bits."""
OPTIONS = {
    "state": "present.*=past_key_values.*",
    "dims": {"past_sequence_length": "0..2047", "sequence_length": "1..512"},
}
CONTEXT, PROMPT, THREADS = 1024, 128, 2
PASSAGES, PASSAGE_TOKENS = ("execmodel", "objects", "exceptions", "types", "import", "debugger"), 256
"""Real text that every Python has: topics of its reference manual."""


def model_file():
    """As the tutorial exports it. Made if the cache lacks it."""
    folder = FOLDER / "smollm2"
    if not folder.exists():
        specification = importlib.util.spec_from_file_location("export", ROOT / "examples/chat/export.py")
        module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(module)
        FOLDER.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=FOLDER))
        module.export(MODEL, draft / "model.onnx")
        draft.rename(folder)
    return folder / "model.onnx"


def passages():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return [tokenizer.encode(topics[name])[:CONTEXT] for name in PASSAGES]


class Package:
    def __init__(self, model):
        self.model, self.reset = model, model.reset

    def feed(self, tokens):
        return self.model.run({"input_ids": np.array([tokens])})["logits"][0]


class OnnxRuntime:
    """Passes the cache in and out, as its users do."""

    def __init__(self, path):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = THREADS
        self._session = onnxruntime.InferenceSession(path, settings)
        self._empty = {
            each.name: np.zeros([0 if isinstance(size, str) else size for size in each.shape], np.float32)
            for each in self._session.get_inputs()[1:]
        }
        self._cache = self._earlier = self._empty

    def reset(self, keep=0):
        """`keep` must be 0, or the length before the last call of `feed`, or the present one."""
        options = (self._empty, self._earlier, self._cache)
        self._cache = next(cache for cache in options if next(iter(cache.values())).shape[2] == keep)

    def feed(self, tokens):
        logits, *cache = self._session.run(None, {"input_ids": np.array([tokens]), **self._cache})
        self._earlier, self._cache = self._cache, dict(zip(self._cache, cache, strict=True))
        return logits[0]


def packaged(stack, scheme, **options):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "package")
    compile(model_file(), folder, quantize_weights=None if scheme == "f32" else scheme, **OPTIONS, **options)
    return Package(stack.enter_context(load(folder, None if options.get("target") == "opencl" else THREADS)))


def peers(scheme):
    from .llama_peer import Llama, gguf_file

    path = gguf_file(MODEL, SCHEMES[scheme])
    return {"llama.cpp": Llama(path, THREADS, False), "llama.cpp, flash": Llama(path, THREADS, True)}


def bandwidth_probe(size):
    """A call that reads so many bytes from memory on the same threads: a sum of rows, which does next to no work."""
    rows = np.ones((size >> 14, 4096), np.float32)
    return partial(jit(lambda x: x.sum(1), threads=THREADS), rows), rows.nbytes


def _again(engine, keep, tokens):
    engine.reset(keep)
    engine.feed(tokens)


@click.group(help=__doc__)
def main():
    pass


schemes_argument = click.argument("schemes", nargs=-1, type=click.Choice(list(SCHEMES)))


@main.command()
@schemes_argument
@click.option("--rounds", default=7)
def speed(schemes, rounds):
    """Tokens a second: for one token after 1,024, and for a prompt of 128."""
    tokens, ratios = list(itertools.chain(*passages())), {"generating": [], "prompt": []}
    probe, probed_bytes = bandwidth_probe(1 << 30)
    click.echo(
        f"{hardware()}\n\n| weights | work | ours | llama.cpp | ONNX Runtime | speed ratio | share of bandwidth |"
    )
    click.echo("|---|---|--:|--:|--:|--:|--:|")
    for scheme in schemes or SCHEMES:
        with ExitStack() as stack:
            ours = packaged(stack, scheme)
            engines = {"ours": ours, **peers(scheme), **({"ort": OnnxRuntime(model_file())} if scheme == "f32" else {})}
            for engine, start in itertools.product(engines.values(), range(0, CONTEXT, 512)):
                engine.feed(tokens[start : start + 512])
            read = ours.model.manifest["weights"]["bytes"] + sum(map(np.size, ours.model.get_state().values())) * 4
            for work, keep, count in (("generating", CONTEXT, 1), ("prompt", 0, PROMPT)):
                calls = {
                    name: partial(_again, each, keep, tokens[keep : keep + count]) for name, each in engines.items()
                }
                rates = {
                    name: count / each.median
                    for name, each in time_alternately(calls | {"probe": probe}, rounds).items()
                }
                peer = max(rate for name, rate in rates.items() if name.startswith("llama.cpp"))
                ratios[work].append(rates["ours"] / peer)
                bandwidth = rates["probe"] * probed_bytes
                share = f"{rates['ours'] * read / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s" if count == 1 else ""
                others = f"{peer:.1f} | {format(rates['ort'], '.1f') if 'ort' in rates else ''}"
                click.echo(f"| {scheme} | {work} | {rates['ours']:.1f} | {others} | {ratios[work][-1]:.2f} | {share} |")
    click.echo("\nIn geomean: " + ", ".join(f"{work} {geometric_mean(each):.2f}" for work, each in ratios.items()))


def _log_probabilities(engine, texts):
    """After each token of each text, fed one at a time."""
    rows = []
    for text in texts:
        engine.reset()
        rows += [engine.feed([token])[0].astype(np.float32) for token in text[:PASSAGE_TOKENS]]
    logits = np.stack(rows)
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@main.command()
def divergence():
    """The mean Kullback-Leibler divergence from the float model's predictions, which are ONNX Runtime's."""
    texts = passages()
    exact = _log_probabilities(OnnxRuntime(model_file()), texts)
    click.echo("| weights | ours | llama.cpp | ratio |\n|---|--:|--:|--:|")
    for scheme in ("int8", "int4"):
        with ExitStack() as stack:
            engines = packaged(stack, scheme), *peers(scheme).values()
            ours, *theirs = (
                (np.exp(exact) * (exact - _log_probabilities(each, texts))).sum(1).mean() for each in engines
            )
        click.echo(f"| {scheme} | {ours:.4f} | {min(theirs):.4f} | {ours / min(theirs):.2f} |")


@main.command()
@click.option("--target", default="cpu")
def agree(target):
    """The error of the logits against ONNX Runtime's, through prompts, single tokens and a reset."""
    tokens, reference, errors = iter(itertools.chain(*passages())), OnnxRuntime(model_file()), []
    with ExitStack() as stack:
        ours = packaged(stack, "f32", target=target)
        for counts in ((37, 1, 1, 130, 1, 2), (1, 1, 19, 1)):
            for count in counts:
                part = list(itertools.islice(tokens, count))
                errors.append(difference(ours.feed(part), reference.feed(part)))
            ours.reset(), reference.reset()
        stored = ours.model.manifest["weights"]["bytes"] / model_file().with_suffix(".onnx.data").stat().st_size
    click.echo(
        f"The largest relative error is {max(errors):.1e}. The package has {stored:.3f} times the model's weights."
    )


if __name__ == "__main__":
    main()
