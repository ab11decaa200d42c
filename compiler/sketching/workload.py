"""A configured sketch: built, loaded and ready to run."""

import os
import tempfile
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sketchfuse.codegen.emission import kernel_source, scheduled_loops, tensor_expression, tile_listing
from sketchfuse.codegen.opencl.profiles import NATIVE
from sketchfuse.codegen.plan.planner import Plan
from sketchfuse.codegen.program import ALIGNMENT, Space
from sketchfuse.codegen.step import Step
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.graph import Graph
from sketchfuse.ir.types import Array, TensorType
from sketchfuse.runtime import Model, load

from ..driver import cache
from ..driver.building import build_package
from ..driver.loading import LoadOptions
from ..driver.options import Options
from ..passes.decompose import decompose
from ..planning import plan_graph
from ..system.limits import memory_blamed
from .draft import AS_SKETCHED

_OPTIONS = ("arch", "cores", "device_profile", "precision", "fast_math", "pack_at_load", "disable", "no_cache")


@dataclass(frozen=True)
class AuxiliaryTensor:
    name: str
    type: TensorType
    bytes: int
    alignment: int
    stage: str
    """`prepare` if it is written once, as the workload is configured; `run` if at every run."""


class Workshop:
    """What one context's workloads are built with, and run on."""

    def __init__(self, target: str, loading: LoadOptions, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - _OPTIONS:
            raise UserError(
                f"a context has no option {min(unknown)!r}; it takes threads, device, {', '.join(_OPTIONS)}"
            )
        if loading.takes_default_device(target):
            # Unlike a package, a workload runs where it is built.
            options = {"device_profile": NATIVE, **options}
        self.options = Options(target, **options)
        self.target, *others = self.options.targets
        if others:
            raise UserError("a context builds for one arch")
        self.settings = replace(self.options.settings, fusion=AS_SKETCHED)
        self._loading = loading
        self._models: weakref.WeakSet[Model] = weakref.WeakSet()

    def identify(self, graph: Graph) -> str:
        options, settings = self.options, self.settings
        choices = (options.precision, options.fast_math, options.pack_at_load, sorted(settings.disable))
        return cache.fingerprint([graph], (AS_SKETCHED.name, self.target, options.host_architecture, choices))

    def load(self, package: Path | bytes, id: str | None = None) -> Model:
        if (other := next(iter(self._models), None)) is not None:
            model = load(package, share=other, id=id)
        else:
            model = self._loading.load(package, id)
        self._models.add(model)
        return model

    def close(self, model: Model) -> None:
        self._models.discard(model)
        model.close()


class Workload:
    """Comes from `Sketch.configure`."""

    def __init__(self, graph: Graph, workshop: Workshop, blob: bytes | None) -> None:
        # Decomposed once, so that the id and all that is built later agree even if a composite changes meanwhile.
        self._graph, self._workshop = decompose(graph), workshop
        self.id = workshop.identify(self._graph)
        if blob is not None:
            self._model = workshop.load(blob, self.id)
            return
        with tempfile.TemporaryDirectory(prefix="sketchfuse-") as folder:
            self.save(Path(folder, "package"))
            self._model = workshop.load(Path(folder, "package"))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Takes NumPy arrays or DLPack producers by name, and returns the outputs as new arrays."""
        return self._model.run(inputs)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write an ordinary package, as `compile` does."""
        if self._workshop.options.no_cache or not cache.is_covered(self._graph):
            self._write(Path(folder))
        else:
            cache.provide(self.id, folder, self._write)

    def cache_blob(self) -> bytes:
        """Bytes that `load` or `Sketch.configure` turns back into this workload, without TVM or a compiler."""
        return self._model.cache_blob(self.id)

    def auxiliary_tensors(self) -> list[AuxiliaryTensor]:
        """The memory that passes between kernels, such as packed weights. The workload allocates it."""
        stages = {Space.PREPARED: "prepare", Space.ARENA: "run"}
        return [
            AuxiliaryTensor(value.name, TensorType(view.dtype, value.shape), view.storage.bytes, ALIGNMENT, stage)
            for value, view in self._plan.views.items()
            if (stage := stages.get(view.storage.space))
        ]

    def tensor_expression(self) -> str:
        """What each kernel computes, unscheduled, as TVMScript."""
        return self._per_kernel(lambda _, step: tensor_expression(step))

    def tile_program(self) -> str:
        """How each kernel gets through its tensors, as a tile program."""
        return tile_listing(self._plan)

    def schedule(self) -> str:
        """Each kernel's template and config, and the loops that they give, as TVMScript."""
        return self._per_kernel(lambda plan, step: f"# {step.schedule}\n{scheduled_loops(plan, step)}")

    def source(self) -> str:
        """The generated code: assembly for a CPU, or OpenCL C."""
        return self._per_kernel(kernel_source)

    def close(self) -> None:
        self._workshop.close(self._model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _plan(self) -> Plan:
        return plan_graph(self._graph, self._workshop.target, self._workshop.settings)

    def _write(self, folder: Path) -> None:
        options = self._workshop.options
        with memory_blamed():
            build_package([self._plan], options, folder)

    def _per_kernel(self, show: Callable[[Plan, Step], str]) -> str:
        return "\n\n".join(show(self._plan, step) for step in (*self._plan.prepare, *self._plan.steps))
