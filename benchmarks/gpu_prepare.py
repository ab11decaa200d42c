"""Compiles the GPU benchmark's packages, and computes their expected outputs with ONNX Runtime.

The folder can then be measured by `benchmarks.gpu` on a machine that has a GPU and PyTorch, but no TVM. A model is one
of benchmarks.gpu_models, or `package.module:function` for a function like those. By default it takes all of the former.
"""

import itertools
from pathlib import Path

import click
import numpy as np
import torch

from sketchfuse.compiler import compile

from . import gpu_models, suite
from .engines import reference
from .gpu import PRECISIONS


def export(name, compressible):
    """The ONNX file, whose inputs have the open axis `batch`, and samples of those inputs."""
    model, samples = gpu_models.build(name, compressible)
    path = suite.FOLDER / f"gpu_{name}{'_compressible' if compressible else ''}.onnx"
    if name not in gpu_models.MODELS or not path.exists():
        example, batch = tuple(map(torch.from_numpy, samples.values())), torch.export.Dim("batch", max=1024)
        draft = path.with_suffix(".draft")
        torch.onnx.export(
            model,
            example,
            draft,
            input_names=list(samples),
            output_names=["y"],
            dynamic_shapes=(tuple({0: batch} for _ in example),),
            external_data=False,
            verbose=False,
        )
        draft.replace(path)
    return path, samples


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("models", nargs=-1)
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=(1, 32), show_default=True)
@click.option("--precision", "precisions", type=click.Choice(PRECISIONS), multiple=True, default=["f16"])
@click.option("--device-profile", default="hopper", show_default=True)
@click.option("--disable", default="", help="As for `sketchfuse compile`.")
@click.option("--compressible", is_flag=True, help="Repeat a few thousand random weights, for a slow link.")
@click.option("--label", default="sketchfuse", help="Packages with different labels take turns in one comparison.")
def main(folder, models, batches, precisions, device_profile, disable, compressible, label):
    for name in models or gpu_models.MODELS:
        path, samples = export(name, compressible)
        (folder / name).mkdir(parents=True, exist_ok=True)
        np.savez(folder / name / "inputs.npz", **samples)
        np.save(folder / name / "expected.npy", reference(path, samples)["y"])
        for batch, precision in itertools.product(batches, precisions):
            package = compile(
                path,
                folder / name / str(batch) / precision / label,
                target="opencl",
                device_profile=device_profile,
                precision=precision,
                disable=disable,
                pack_at_load=compressible,
                shapes={key: (batch, *sample.shape[1:]) for key, sample in samples.items()},
            )
            click.echo(package)


if __name__ == "__main__":
    main()
