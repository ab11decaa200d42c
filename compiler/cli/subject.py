"""Opens what a command was given, a package or a model, and gathers its inputs."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sketchfuse.codegen.opencl.profiles import NATIVE
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.types import Array, TensorType
from sketchfuse.runtime import Model

from ..driver import api, tensors
from ..driver.loading import LoadOptions
from ..driver.options import Options
from ..system.limits import require_memory
from ..workbench.timing import profile_kernels
from . import flags
from .process import notify
from .terminal import progress_bar


def graphs_of(subject: Path, options: Options) -> list[Graph]:
    if not subject.exists():
        raise UserError(f"{subject} does not exist; give a package's folder, or a .onnx or .sf file")
    with progress_bar() as progress:
        return api.read_graphs(subject, options, progress)


@contextmanager
def compiled(graphs: Sequence[Graph], options: Options, loading: LoadOptions) -> Iterator[Model]:
    loading.check(options.target, "--")
    with TemporaryDirectory(prefix="sketchfuse-") as folder:
        with progress_bar() as progress:
            api.compile_graphs(graphs, Path(folder, "package"), options, progress)
        with _loaded(Path(folder, "package"), loading) as model:
            yield model


def _loaded(folder: Path, loading: LoadOptions) -> Model:
    model = loading.load(folder)
    ports = (*model.inputs.values(), *model.outputs.values())
    # A lower bound: a variant for a range of sizes touches only as much of its workspace as a run needs.
    needed = sum(math.prod(port.example_shape) * port.dtype.itemsize for port in ports)
    if model.device is None:
        needed += min(0 if variant["symbols"] else variant["workspace_bytes"] for variant in model.manifest["variants"])
    require_memory(needed, "a run, with its inputs, outputs and workspace,")
    return model


def package(folder: Path, given: Mapping[str, Any]) -> Model:
    # Sizes still have a use: they choose among the shapes that the package takes, for seeded inputs.
    allowed = () if given["input_files"] else ("shapes", "dims")
    if refused := [flags.flag_of(name) for name in flags.given_options(given) if name not in allowed]:
        raise UserError(
            f"{refused[0]} is for compiling, but {folder} is a package already; give the model's file instead"
        )
    return _loaded(folder, flags.load_options_of(given))


@contextmanager
def opened(subject: Path, given: Mapping[str, Any]) -> Iterator[tuple[Model, dict[str, Array]]]:
    """The loaded model and its inputs. A fault in the inputs is found before time goes into compiling."""
    if subject.is_dir():
        with package(subject, given) as model:
            yield model, package_inputs(model, given)
    else:
        flags.warn_of_unkept_package(given)
        loading = flags.load_options_of(given)
        options = _for_this_device(flags.options_of(given), loading)
        graphs = graphs_of(subject, options)
        inputs = graph_inputs(given["input_files"], graphs[api.first_asked_for(graphs, options)])
        with compiled(graphs, options, loading) as model:
            yield model, inputs


def _for_this_device(options: Options, loading: LoadOptions) -> Options:
    """A model that is compiled only to run here is scheduled for the device here, unless the user says more."""
    has_chosen = options.device_profile or options.tuning or Path(options.fusion).is_file()
    if has_chosen or not loading.takes_default_device(options.target):
        return options
    return replace(options, device_profile=NATIVE)


def profiled(model: Model, inputs: Mapping[str, Array], rounds: int) -> list[dict[str, Any]]:
    """Each kernel's time and rates. A package holds one count of each kernel's work, whatever the sizes of a run."""
    if any(variant["symbols"] for variant in model.manifest["variants"]):
        notify(
            "warning: where sizes have ranges, estimates and rates are right only at the sizes that kernels were "
            "priced for; compile for one size to see others"
        )
    return profile_kernels(model, inputs, rounds)


def package_inputs(model: Model, given: Mapping[str, Any]) -> dict[str, Array]:
    bindings, *others = flags.options_of(given).bindings
    if others or not all(isinstance(size, int) for size in bindings.dimensions.values()):
        raise UserError("--dim: a package runs on one size at a time; give a single number")
    return _inputs_of(given["input_files"], tensors.example_of_package(model, bindings), model.state)


def graph_inputs(files: Sequence[str], graph: Graph) -> dict[str, Array]:
    """With the state, which is as in a new instance unless it is given or seeded."""
    state = [graph.inputs[kept.input].name for kept in graph.state]
    return tensors.with_first_state(graph, _inputs_of(files, tensors.example_of_graph(graph), state))


def _inputs_of(files: Sequence[str], example: Mapping[str, TensorType], optional: Collection[str]) -> dict[str, Array]:
    if files:
        arrays = tensors.read_arrays(files, example, "input")
        wanted = {name: type for name, type in example.items() if name in arrays or name not in optional}
        return tensors.conform(arrays, wanted, notify)
    if example:
        notify(f"No --input given, so using seeded ones: {tensors.summarised(example)}.")
    return tensors.seeded(example)
