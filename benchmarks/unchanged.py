"""Compiles downloaded models as they are, each into one package, and holds it to ONNX Runtime at several sizes.

The speed ratio is ONNX Runtime's median over ours, on the same threads and in alternating rounds. With --fixed, each
size is also compiled alone, to show what the ranges cost.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnxruntime

from sketchfuse.compiler import compile
from sketchfuse.compiler.workbench.timing import time_alternately
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import hardware

from . import engines
from .downloads import model_file
from .inputs import images, tokens

TOLERANCE = 1e-3
"""A vocoder turns the rounding of its first layers into a shift of phase."""


@dataclass(frozen=True)
class Case:
    file: str
    options: dict
    sizes: Sequence
    inputs: Callable[..., dict]
    """For one of the sizes."""
    comparable: Callable[[dict], dict] = dict
    """Takes out of the outputs whatever two correct runs may differ in."""
    switches: tuple[str, ...] = ()
    """Inputs that pick the branch for a size. A package for that size alone has them as constants."""


def _noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _sound(*shape):
    """A wavering tone, with a little noise."""
    time = np.arange(np.prod(shape)).reshape(shape) / 16000
    return (0.3 * np.sin(2 * np.pi * 180 * time + 8 * np.sin(9 * time)) + 0.02 * _noise(*shape)).astype(np.float32)


def _picture(name, size):
    return {name: images((1, 3, *size), seed=0)}


def _by_position(detections):
    """Boxes come in the order of their scores, of which two may differ only by rounding."""
    order = np.argsort(detections["boxes"].sum(1))
    return {name: array[order] for name, array in detections.items()}


def _silero(size):
    batch, rate = size
    return {"input": _sound(batch, rate * 36 // 1000), "state": _noise(2, batch, 128) / 4, "sr": np.array(rate)}


def _silero_lstm(frames):
    return {"input": _sound(frames, 576), "h": _noise(1, 1, 128) / 4, "c": _noise(1, 1, 128) / 2}


def _piper(length):
    phonemes = np.random.default_rng(length).integers(13, 60, (1, length))
    phonemes[:, 1::2] = 0
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def _whisper(size):
    new, past = size
    inputs = {
        "input_ids": np.array([[50258, 50259, 50359, 50363][:new]]),
        "encoder_hidden_states": _noise(1, 1500, 384),
    }
    for layer in range(4):
        for kind, length in (("decoder", past), ("encoder", 1500 if past else 0)):
            inputs |= {f"past_key_values.{layer}.{kind}.{part}": _noise(1, 6, length, 64) for part in ("key", "value")}
    return inputs | {"use_cache_branch": np.array([past > 0])}


_PICTURES = [(96, 96), (224, 224), (256, 256), (512, 544), (960, 960)]
_SILERO = {"shapes": {"input": "BxN", "state": "2xBx128"}, "dims": {"B": "1..8", "N": "288,576"}}
_WHISPER = {
    "batch_size": 1,
    "decoder_sequence_length": "1..4",
    "encoder_sequence_length / 2": 1500,
    "past_decoder_sequence_length": "0..447",
    "encoder_sequence_length_out": "0..1500:1500",
}
CASES = {
    "wav2vec2": Case(
        "wav2vec2", {"dims": {"samples": "4000..160000"}}, [4000, 31111, 160000], lambda size: {"x": _sound(1, size)}
    ),
    "detector": Case(
        "detector",
        {"dims": dict.fromkeys(("height", "width"), "96..960:32")},
        _PICTURES,
        partial(_picture, "x"),
        _by_position,
    ),
    "unet": Case(
        "unet",
        {"dims": dict.fromkeys(("height", "width"), "96..960")},
        [(96, 96), (241, 241), (517, 543), (960, 960)],
        partial(_picture, "x"),
    ),
    "resized_resnet50": Case(
        "resized_resnet50",
        {"dims": dict.fromkeys(("height", "width"), "16..4096")},
        [(100, 333), (480, 640), (1536, 2048)],
        partial(_picture, "picture"),
    ),
    "silero": Case("silero", _SILERO, [(1, 16000), (1, 8000), (5, 16000)], _silero, switches=("sr",)),
    "silero_16k": Case(
        "silero",
        {**_SILERO, "dims": {"B": "1..8", "N": 576}, "constants": {"sr": 16000}},
        [(1, 16000), (8, 16000)],
        _silero,
    ),
    "silero_lstm": Case("silero_lstm", {"dims": {"seq_len": "1..1000"}}, [1, 100, 1000], _silero_lstm),
    "piper": Case("piper", {"dims": {"batch_size": 1, "phonemes": "1..256"}, "data_bound": 2048}, [7, 61, 201], _piper),
    "whisper_decoder": Case(
        "whisper_decoder", {"dims": _WHISPER}, [(4, 0), (1, 4), (1, 200)], _whisper, switches=("use_cache_branch",)
    ),
    "optimised_minilm": Case(
        "optimised_minilm",
        {"dims": {"batch_size": "1..8", "sequence_length": "1..512"}},
        [(1, 9), (1, 128), (8, 77)],
        lambda size: tokens(*size, seed=0),
    ),
}


def _loaded(folder, path, threads, **options):
    return load(
        compile(path, Path(folder, "package"), **options), threads=threads if options["target"] == "cpu" else None
    )


def _fixed_call(case, inputs, loaded):
    constants = case.options.get("constants", {}) | {key: inputs[key] for key in case.switches}
    varying = {key: array for key, array in inputs.items() if key not in constants}
    shapes = {key: array.shape for key, array in varying.items()}
    return partial(loaded(**case.options | {"dims": {}, "shapes": shapes, "constants": constants}).run, varying)


def _measure(name, folder, target, threads, rounds, fixed):
    """Prints a row for each size, and gives the largest error."""
    case, errors = CASES[name], []
    path, start = model_file(case.file), time.perf_counter()
    model = _loaded(folder, path, threads, target=target, **case.options)
    click.echo(f"{name}: compiled in {time.perf_counter() - start:.0f} s")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings) if rounds else None
    for size in case.sizes:
        inputs = case.inputs(size)
        own = {key: inputs[key] for key in model.inputs}
        errors.append(engines.relative_error(*map(case.comparable, (model.run(own), engines.reference(path, inputs)))))
        row = f"  {size!s:<14} error {errors[-1]:.1e}"
        if session:
            calls = {"ours": partial(model.run, own), "peer": partial(session.run, None, inputs)}
            if fixed:
                calls["fixed"] = _fixed_call(case, own, partial(_loaded, folder, path, threads, target=target))
            seconds = {key: timing.median for key, timing in time_alternately(calls, rounds).items()}
            row += f", {seconds['ours'] * 1e3:9.3f} ms, speed ratio {seconds['peer'] / seconds['ours']:.2f}"
            row += f", over a fixed package {seconds['ours'] / seconds['fixed']:.2f}" if fixed else ""
        click.echo(row)
    return max(errors)


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--target", default="cpu", type=click.Choice(["cpu", "opencl"]), show_default=True)
@click.option("--threads", default=2, type=click.IntRange(1), show_default=True)
@click.option("--rounds", default=5, type=click.IntRange(0), show_default=True, help="With 0, nothing is timed.")
@click.option("--fixed", is_flag=True, help="Also time a package for each size alone.")
def main(models, **settings):
    click.echo(f"{hardware()}; ONNX Runtime {onnxruntime.__version__}; {settings['threads']} threads")
    with tempfile.TemporaryDirectory() as folder:
        wrong = [name for name in models or CASES if not _measure(name, folder, **settings) <= TOLERANCE]
    if wrong:
        raise click.ClickException(f"the error is above {TOLERANCE:g} for {', '.join(wrong)}")


if __name__ == "__main__":
    main()
