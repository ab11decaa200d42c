"""Brings the parts of a package together."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sketchfuse.ir.errors import UserError
from sketchfuse.runtime.manifest import MANIFEST, digest

from ..program import Program, Weight
from ..target import Target
from ..target.cpu import CpuTarget
from .folder import staged
from .interface import manifest, target_kind
from .objects import defined_symbols, rename_symbols, write_archive
from .sources import source_files
from .tables import embedded_weights_symbol, tables_source
from .toolchain import Toolchain
from .weights import WeightsFile, write_weights

_COMMON_FILES = ("model", "shapes", "kept", "host", "system", "pool", "weights")
_OPENCL_FILES = ("opencl", "opencl_driver", "opencl_launches", "opencl_limits", "opencl_programs", "opencl_stretches")
_RUNTIME_FILES = {"cpu": (*_COMMON_FILES, "cpu"), "opencl": (*_COMMON_FILES, *_OPENCL_FILES)}
_PUBLIC = "package_"
# With these, NAME_create, NAME_destroy or libNAME would displace a part of the C library.
_RESERVED_NAMES = ("c", "m", "dl", "pthread", "timer", "sem", "memfd", "epoll", "thrd", "mtx", "cnd", "tss")
_MOST_EMBEDDED_BYTES = 2000 << 20


def write_package(
    program: Program,
    folder: str | os.PathLike[str],
    cc: str | None = None,
    embed_weights: bool = False,
    runner: bool = False,
    architecture: str | None = None,
) -> None:
    """Write the package, or leave `folder` as it was.

    `architecture`, `x86_64` or `aarch64`, is that of an OpenCL package's host; by default this machine's.
    """
    targets = [variant.target for variant in program.variants]
    with drafted(program.name, targets, folder, cc, embed_weights, runner, architecture) as draft:
        weights = draft.write_weights([variant.weights for variant in program.variants])
        draft.finish(program, weights, draft.compile_runtime())


@dataclass(frozen=True)
class Draft:
    """A package that is being written. Its weights and its runtime need no kernel, nor each other."""

    name: str
    folder: Path
    toolchain: Toolchain
    library_files: tuple[str, ...]
    """The runtime's C files that go into the libraries."""
    runner_files: tuple[str, ...]
    """Those that the runner needs as well; none without a runner."""
    embed_weights: bool

    def write_weights(self, variants: Sequence[Sequence[Weight]]) -> WeightsFile:
        weights = write_weights(variants, self._weights_path)
        if self.embed_weights:
            _check_embedded_size(weights.size)
        return weights

    def has_cached_runtime(self) -> bool:
        return self.toolchain.is_warm((*self.library_files, *self.runner_files))

    def compile_runtime(self) -> dict[str, bytes]:
        return self.toolchain.prepare((*self.library_files, *self.runner_files))

    def finish(self, program: Program, weights: WeightsFile, runtime: Mapping[str, bytes]) -> None:
        name = self.name
        tables = self.toolchain.compile("tables", tables_source(program, weights, self.embed_weights))
        self._link(program, runtime, tables)
        for file_name, text in source_files(program, weights.size).items():
            (self.folder / file_name).write_text(text, encoding="utf-8")
        with (self.folder / f"lib{name}.so").open("rb") as library:
            sha256 = hashlib.file_digest(library, "sha256").hexdigest()
        entries = manifest(program, self.toolchain.architecture) | {
            "library": {"file": f"lib{name}.so", "sha256": sha256},
            "weights": {"file": None if self.embed_weights else self._weights_path.name, "bytes": weights.size},
            "files": sorted(path.name for path in self.folder.iterdir()),
        }
        (self.folder / MANIFEST).write_text(json.dumps(entries | {"id": digest(entries)}, indent=1) + "\n", "utf-8")

    @property
    def _weights_path(self) -> Path:
        return self.toolchain.folder / "weights" if self.embed_weights else self.folder / f"{self.name}.weights"

    def _link(self, program: Program, compiled: Mapping[str, bytes], tables: Path) -> None:
        """Writes the two libraries, and the runner."""
        name, toolchain, work = self.name, self.toolchain, self.toolchain.folder
        runtime = [*(compiled[file] for file in self.library_files), tables.read_bytes()]
        kernels = list(dict.fromkeys(content for variant in program.variants for content in variant.objects))
        names = _new_names(name, runtime, kernels)
        members = {}
        for number, content in enumerate(runtime + kernels):
            renamed = rename_symbols(content, names)
            (work / f"{number}.o").write_bytes(renamed)
            members[work / f"{number}.o"] = defined_symbols(renamed)
        if self.embed_weights:
            symbol = embedded_weights_symbol(name)
            members[toolchain.compile("embedded", _embedding(symbol, self._weights_path.name))] = [symbol]
        write_archive(self.folder / f"lib{name}.a", members)

        exported = "".join(f"{new}; " for old, new in names.items() if old.startswith(_PUBLIC))
        (work / "exports").write_text(f"{{ global: {exported}local: *; }};\n", encoding="utf-8")
        flags = ["-shared", f"-Wl,-soname,lib{name}.so", "-Wl,--version-script=exports", "-Wl,--no-undefined"]
        toolchain.link(list(members), self.folder / f"lib{name}.so", flags)
        if self.runner_files:
            for file in self.runner_files:
                (work / f"{file}.o").write_bytes(rename_symbols(compiled[file], names))
            toolchain.link(
                [*(work / f"{file}.o" for file in self.runner_files), *members], self.folder / f"{name}-runner"
            )


@contextmanager
def drafted(
    name: str,
    targets: Sequence[Target],
    folder: str | os.PathLike[str],
    cc: str | None,
    embed_weights: bool,
    runner: bool,
    architecture: str | None,
) -> Iterator[Draft]:
    """Yields a draft for the block to finish. On success it takes `folder`'s place."""
    check_name(name)
    architecture = _architecture(targets, architecture)
    library_files = _RUNTIME_FILES[target_kind(targets[0])]
    # Any runner can write an OpenCL device's profile, which is wanted before compiling for that device.
    runner_files = tuple(file for file in ("runner", "opencl_driver") if runner and file not in library_files)
    with staged(Path(folder)) as (package, work):
        yield Draft(name, package, Toolchain.find(cc, architecture, work), library_files, runner_files, embed_weights)


def check_name(name: str) -> None:
    """Refuse a name that a package cannot have. Callers may ask before they spend time compiling."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise UserError(f"{name!r} cannot name a package: give --name a letter, then up to 99 letters, digits or _")
    if name in _RESERVED_NAMES or name == "sketchfuse":
        other = "the C library" if name in _RESERVED_NAMES else "the types in its own header"
        raise UserError(f"a package called '{name}' would clash with {other}; give --name another")


def check_embeddable(weights: Sequence[Weight]) -> None:
    """Refuse weights that a library cannot hold. Callers may ask before they spend time compiling."""
    if sum(weight.type.largest_bytes for weight in weights) <= _MOST_EMBEDDED_BYTES:
        return
    # Equal weights are stored once. Only those of equal size need computing to find out.
    by_size: dict[int, list[Weight]] = {}
    for weight in weights:
        by_size.setdefault(weight.type.largest_bytes, []).append(weight)
    _check_embedded_size(sum(size * _distinct_count(alike) for size, alike in by_size.items()))


def _distinct_count(weights: Sequence[Weight]) -> int:
    if len(weights) == 1:
        return 1
    return len({hashlib.sha256(weight.compute().tobytes()).digest() for weight in weights})


def _check_embedded_size(size: int) -> None:
    if size > _MOST_EMBEDDED_BYTES:
        raise UserError(
            f"--embed-weights: a library can embed {_MOST_EMBEDDED_BYTES >> 20} MiB of weights at most, and these take "
            f"{size / 2**20:.0f} MiB or more; leave the option out, to keep them in a file"
        )


def _architecture(targets: Sequence[Target], host: str | None) -> str:
    wanted = {target.architecture for target in targets if isinstance(target, CpuTarget)}
    if len(wanted) > 1:
        raise UserError(f"one package cannot hold both {' and '.join(sorted(wanted))}; compile one for each")
    architecture = wanted.pop() if wanted else host or os.uname().machine
    if architecture not in ("x86_64", "aarch64"):
        raise UserError(f"packages run on x86_64 and aarch64, not {architecture}; choose one with --arch")
    return architecture


def _new_names(name: str, runtime: list[bytes], kernels: list[bytes]) -> dict[str, str]:
    """Puts the package's name on every symbol that lacks it, such as the conversions that LLVM adds to kernels."""
    symbols = [symbol for content in runtime for symbol in defined_symbols(content)]
    public = {symbol: f"{name}_{symbol.removeprefix(_PUBLIC)}" for symbol in symbols if symbol.startswith(_PUBLIC)}
    symbols += [symbol for content in kernels for symbol in defined_symbols(content) if not symbol.startswith(name)]
    return {symbol: f"{name}__{symbol}" for symbol in symbols} | public


def _embedding(symbol: str, file_name: str) -> str:
    lines = (".pushsection .rodata", ".balign 64", f".globl {symbol}", f".hidden {symbol}", f"{symbol}:")
    return "__asm__(" + json.dumps("\n".join((*lines, f'.incbin "{file_name}"', ".popsection"))) + ");\n"
