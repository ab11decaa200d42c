"""Builds the benchmark models, with seeded inputs, into ~/.cache/sketchfuse/benchmarks."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import onnx

from sketchfuse.runtime.cache import cache_folder

from . import light
from .engines import reference, relative_error
from .inputs import images, tokens

FOLDER = cache_folder("benchmarks")
SUITE = (
    "resnet18",
    "resnet50",
    "mobilenetv2",
    "convnext_t",
    "minilm",
    "alexnet",
    "inception_v1",
    "squeezenet",
    "densenet121",
    "vgg19",
)
EXTRA = ("odd_resnet", "odd_bottleneck", "odd_mobilenet", "odd_convnext", "odd_vit", "inception_v2", "zfnet512")
"""Models outside the suite, most with channel counts and sizes that no vector or tile divides."""
LIGHT = {"alexnet": "bvlc_alexnet"} | {
    name: name for name in ("inception_v1", "inception_v2", "squeezenet", "densenet121", "vgg19", "zfnet512")
}
TOKENS = 128


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    inputs: dict

    @property
    def shapes(self):
        return {name: array.shape for name, array in self.inputs.items()}

    @property
    def shape_flags(self):
        return [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in self.shapes.items()]


def names_of(words):
    """Model names, with `suite` and `extra` standing for their sets. No words mean the suite."""
    sets = {"suite": SUITE, "extra": EXTRA}
    return [name for word in words or ["suite"] for name in sets.get(word, [word])]


models_argument = click.argument("models", nargs=-1, type=click.Choice([*SUITE, *EXTRA, "suite", "extra"]))
batch_option = click.option("--batch", default=1, type=click.IntRange(1), show_default=True)


def case(name, batch=1):
    """The model's file and inputs, built if the cache lacks them."""
    path = FOLDER / f"{name if batch == 1 else f'{name}_batch{batch}'}.onnx"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            draft = Path(folder) / path.name
            _write(name, draft, batch)
            inputs = _inputs(name, draft, batch, seed=0)
            _check(name, draft, inputs, _inputs(name, draft, batch, seed=1))
            np.savez(path.with_suffix(".npz"), **inputs)
            draft.replace(path)
    with np.load(path.with_suffix(".npz")) as inputs:
        return Case(name, path, dict(inputs))


def _write(name, path, batch):
    if name in LIGHT:
        light.write(LIGHT[name], path, batch)
    elif name == "minilm":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    else:
        from . import exported  # PyTorch is needed only to build these.

        exported.write(name, path, batch)


def _inputs(name, path, batch, seed):
    if name == "minilm":
        return tokens(batch, TOKENS, seed)
    (image,) = onnx.load(path).graph.input
    return {image.name: images([extent.dim_value for extent in image.type.tensor_type.shape.dim], seed)}


def _check(name, path, inputs, other_inputs):
    """A comparison of outputs means nothing if they are saturated, or the same for every input."""
    outputs = reference(path, inputs)
    change = relative_error(reference(path, other_inputs), outputs)
    largest = max(float(np.abs(output).max()) for output in outputs.values())
    click.echo(f"{name}: largest output {largest:.3g}; another input changes the outputs by {change:.0%}", err=True)
    if not (change > 0.02 and 1e-3 < largest < 1e3):
        raise click.ClickException(f"{name}'s seeded weights do not give usable outputs")


@click.command(help=__doc__)
@models_argument
@batch_option
def main(models, batch):
    for name in names_of(models):
        click.echo(case(name, batch).path)


if __name__ == "__main__":
    main()
