"""ONNX Runtime and OpenVINO, set up for the lowest latency on fixed shapes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import onnx
import onnxruntime

from sketchfuse.runtime.observing import difference

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(3)


@dataclass(frozen=True)
class Engine:
    run: Callable[[], dict]
    """One inference, from the caller's arrays to outputs by name."""
    kernels: int | None = None


def reference(path, inputs):
    """ONNX Runtime's outputs with its optimiser off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return _session(path, options, inputs).run()


def relative_error(outputs, expected):
    """The largest relative L2 error among the outputs."""
    return max(difference(outputs[name], wanted) for name, wanted in expected.items())


def onnx_runtime(path, inputs, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Our packages are built for fixed shapes, so the peers learn them too.
    for value in onnx.load(path).graph.input:
        for extent, size in zip(value.type.tensor_type.shape.dim, inputs[value.name].shape, strict=True):
            if extent.dim_param:
                options.add_free_dimension_override_by_name(extent.dim_param, size)
    return _session(path, options, inputs)


def _session(path, options, inputs):
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return Engine(lambda: dict(zip(names, session.run(names, inputs), strict=True)))


def open_vino(path, inputs, threads, precision):
    # Importing OpenVINO's model converter sends telemetry. OpenVINO works without it, and reads ONNX by itself.
    sys.modules["openvino.tools.ovc"] = None
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    compiled = core.compile_model(model, "CPU", settings)
    request = compiled.create_infer_request()
    names = [output.name for output in onnx.load(path).graph.output]
    return Engine(
        lambda: dict(zip(names, request.infer(inputs, share_inputs=True).to_tuple(), strict=True)),
        kernels=_count_kernels(core.compile_model(model, "CPU", settings | {"PERF_COUNT": True}), inputs),
    )


def _count_kernels(profiled, inputs):
    """The nodes that run on each call. Views, and those that only reorder weights, do not."""
    profiled(inputs)
    nodes = profiled.get_runtime_model().get_ops()
    return sum(node.get_rt_info()["execTimeMcs"].astype(str) != "not_executed" for node in nodes)
