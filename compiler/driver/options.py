"""What a user may ask of a compilation, and the targets, bindings and settings that follow from it."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

from sketchfuse.codegen.cpu.architectures import cpu_target
from sketchfuse.codegen.opencl.profiles import device_profile, with_tf32
from sketchfuse.codegen.target import Target
from sketchfuse.ir.errors import UserError
from sketchfuse.ir.types import DType

from ..frontends.bindings import Bindings
from ..frontends.state import patterns_of
from ..frontends.variants import Sizes, variant_bindings
from ..fusion.policies import POLICIES, Policy
from ..overrides.plan_file import read_plan
from ..overrides.plugins import Plugins, load_plugins
from ..overrides.tuning_log import Log, read_log
from ..passes.quantised.weights import SCHEMES
from ..planning import Settings

PathName: TypeAlias = str | os.PathLike[str]

TARGETS = ("cpu", "opencl")
PRECISIONS = ("f32", "bf16", "f16", "tf32")
MOST_CORES = 1024


@dataclass(frozen=True)
class Options:
    """Each field is the command line's option of that name. docs/cli.md describes them."""

    target: str = "cpu"
    arch: str | Sequence[str] = "native"
    device_profile: PathName | None = None
    shapes: Mapping[str, Sequence[int | str] | str] = field(default_factory=dict)
    dims: Mapping[str, Sizes] = field(default_factory=dict)
    weights: PathName | None = None
    name: str = "model"
    precision: str = "f32"
    fast_math: bool = False
    pack_at_load: bool = False
    fusion: PathName = "cost"
    tuning: PathName | None = None
    disable: str | Sequence[str] = ()
    plugins: str | Sequence[PathName] = ()
    dump_ir: PathName | None = None
    cc: str | None = None
    embed_weights: bool = False
    runner: bool = False
    no_cache: bool = False
    cores: int | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    outputs: str | Sequence[str] = ()
    data_bound: int | None = None
    quantize_weights: str | None = None
    state: str | Sequence[str] | Mapping[str, str] = ()

    def __post_init__(self) -> None:
        for option, given, choices in (("target", self.target, TARGETS), ("precision", self.precision, PRECISIONS)):
            if given not in choices:
                raise UserError(f"--{option}: {given!r} is not one of {', '.join(choices)}")
        for keyword, by_name in (("shapes", self.shapes), ("dims", self.dims), ("constants", self.constants)):
            if not (isinstance(by_name, Mapping) and _are_names(by_name)):
                raise UserError(f"{keyword}= takes a dict whose keys are names, not {by_name!r:.60}")
        if not _are_names(self.outputs):
            raise UserError(f"outputs= takes a name or a list of names, not {self.outputs!r:.60}")
        if self.quantize_weights not in (None, *SCHEMES):
            raise UserError(f"--quantize-weights: {self.quantize_weights!r} is not one of {', '.join(SCHEMES)}")
        if self.device_profile is not None and self.target != "opencl":
            raise UserError("--device-profile describes an OpenCL device; add --target opencl")
        if self.precision == "tf32" and self.target != "opencl":
            raise UserError("--precision tf32 is for NVIDIA's tensor cores; add --target opencl")
        if self.cores is not None and not (isinstance(self.cores, Integral) and 1 <= self.cores <= MOST_CORES):
            raise UserError(f"--cores: {self.cores!r} is not a whole number from 1 to {MOST_CORES}")
        if self.cores is not None and self.target != "cpu":
            raise UserError("--cores is for the cpu target; an OpenCL device's --device-profile has its compute units")

    @cached_property
    def targets(self) -> tuple[Target, ...]:
        if self.target == "opencl":
            profile = device_profile(self.device_profile)
            return (with_tf32(profile) if self.precision == "tf32" else profile,)
        cores = None if self.cores is None else int(self.cores)
        return tuple(dict.fromkeys(replace(cpu_target(arch), cores=cores) for arch in _words(self.arch) or ["native"]))

    @property
    def host_architecture(self) -> str | None:
        """Of the machine that runs the package, if it is not this one."""
        found = {cpu_target(arch).architecture for arch in _words(self.arch) if arch != "native"}
        if len(found) > 1:
            raise UserError(f"--arch: one package cannot hold both {' and '.join(sorted(found))}; compile one for each")
        return next(iter(found), None)

    @cached_property
    def bindings(self) -> tuple[Bindings, ...]:
        """One for each combination of the listed sizes."""
        variants = variant_bindings(self.shapes, self.dims, self.constants, self.outputs, self.data_bound)
        return tuple(replace(bindings, keeps_state=bool(self.state)) for bindings in variants)

    @cached_property
    def state_patterns(self) -> tuple[tuple[str, str], ...]:
        return patterns_of(self.state)

    def first_target(self) -> "Options":
        return replace(self, arch=_words(self.arch)[:1])

    @cached_property
    def loaded_plugins(self) -> Plugins:
        return load_plugins([self.plugins] if isinstance(self.plugins, str | os.PathLike) else self.plugins)

    @cached_property
    def tuning_log(self) -> Log | None:
        return None if self.tuning is None else read_log(Path(self.tuning))

    @cached_property
    def settings(self) -> Settings:
        """Without the tuning log, whose choices depend on the target."""
        plugins = self.loaded_plugins
        settings = Settings(
            disable=frozenset(_words(self.disable)),
            precision=DType.F32 if self.precision == "tf32" else DType(self.precision),
            fast_math=self.fast_math,
            pack_at_load=self.pack_at_load,
            rules=plugins.rules,
            templates=plugins.templates,
            cost_model=plugins.cost_model,
        )
        if self.plan_file is None:
            return replace(settings, fusion=self._policies[str(self.fusion)])
        if not self.plan_file.is_file():
            names = ", ".join(self._policies)
            raise UserError(f"--fusion: {str(self.fusion)!r} is neither a plan file nor one of {names}")
        return read_plan(self.plan_file).imposed_on(settings)

    @property
    def plan_file(self) -> Path | None:
        return None if self.fusion in self._policies else Path(self.fusion)

    @property
    def _policies(self) -> Mapping[str, Policy]:
        return {**POLICIES, **self.loaded_plugins.policies}


def _are_names(given: object) -> bool:
    return isinstance(given, Collection) and all(isinstance(name, str) for name in given)


def _words(given: str | Sequence[str]) -> list[str]:
    """Each option that repeats also takes a list with commas."""
    return (given if isinstance(given, str) else ",".join(given)).replace(",", " ").split()
