"""Compiles the GPU benchmark's packages, and computes their expected outputs with ONNX Runtime.

The folder can then be measured by `benchmarks.gpu` on a machine that has a GPU and PyTorch, but no TVM.
"""

from pathlib import Path

import click
import numpy as np
import onnx
from onnx import numpy_helper

from sketchfuse.compiler import compile

from . import suite
from .engines import reference
from .inputs import images

MODELS = ("resnet18", "resnet50", "mobilenetv2")
VARIATIONS = {"f32": {}, "f16": {"precision": "f16"}, "fast-math": {"fast_math": True}}


def two_level(model):
    """Each filter keeps its signs and its mean magnitude."""
    for tensor in model.graph.initializer:
        if len(tensor.dims) > 1 and tensor.data_type == onnx.TensorProto.FLOAT:
            weights = numpy_helper.to_array(tensor)
            magnitude = np.abs(weights).mean(tuple(range(1, weights.ndim)), keepdims=True)
            tensor.CopyFrom(numpy_helper.from_array(np.copysign(magnitude, weights), tensor.name))
    return model


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("models", nargs=-1, type=click.Choice(MODELS))
@suite.batch_option
@click.option("--device-profile", default="desktop", show_default=True)
@click.option("--variation", type=click.Choice(list(VARIATIONS)), default="f32", show_default=True)
@click.option("--compressible", is_flag=True, help="Use weights of two levels, packed at load, for a slow link.")
@click.option(
    "--tuning",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of logs, such as resnet18_1.tuning for batch 1. Adds a tuned package beside each untuned one.",
)
def main(folder, models, batch, device_profile, variation, compressible, tuning):
    for name in models or MODELS:
        case, stem = suite.case(name, batch), f"{name}_{batch}"
        path = case.path.with_stem(f"{stem}_two_level") if compressible else case.path
        if compressible:
            onnx.save(two_level(onnx.load(case.path)), path)
        options = {"device_profile": device_profile, "pack_at_load": compressible, **VARIATIONS[variation]}
        compile(path, folder / f"{stem}_{variation}", target="opencl", **options)
        if tuning:
            log = tuning / f"{stem}.tuning"
            compile(path, folder / f"{stem}_{variation}-tuned", target="opencl", tuning=log, **options)
        np.savez(folder / f"{stem}.npz", **reference(path, {"x": images(case.inputs["x"].shape, seed=0)}))
        click.echo(f"{stem}, from {path}")


if __name__ == "__main__":
    main()
