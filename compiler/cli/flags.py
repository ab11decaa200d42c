"""The options that several commands share."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from ..driver.loading import LoadOptions
from ..driver.options import MOST_CORES, PRECISIONS, TARGETS, Options
from ..passes.quantised.weights import SCHEMES
from ..planning import KINDS
from .process import notify

Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)


def _by_name(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in given:
        # A name may hold "=", and a size never does.
        name, equals, value = pair.rpartition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} has no name; write it as {option.metavar}")
        if found.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r} is given twice, as {found[name]} and as {value}")
    return found


def _not_a_model(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """For a file that a command writes, so that a mistyped command does not overwrite a model."""
    if path is not None and path.suffix.lower() in (".onnx", ".sf", ".safetensors"):
        raise click.BadParameter(f"{path} is the name of a model's file; choose another")
    return path


def _unless_empty(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """An unset variable in a script gives the likes of `--cc ""`."""
    if text == "":
        notify(f"warning: {option.opts[0]} is empty, so its default applies")
    return text


def _word(name: str, metavar: str, help: str) -> Callable[[Command], Command]:
    return click.option(name, metavar=metavar, help=help, callback=_unless_empty)


def _all_of(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


binding = _all_of(
    click.option(
        "--shape", "shapes", multiple=True, metavar="INPUT=1x3x224x224", callback=_by_name, help="An input's shape."
    ),
    click.option(
        "--dim",
        "dims",
        multiple=True,
        metavar="NAME=8|1,4,16|1..512",
        callback=_by_name,
        help="A named dimension's size, list of sizes, range (with a :STEP), or formula in others.",
    ),
    click.option(
        "--constant",
        "constants",
        multiple=True,
        metavar="INPUT=VALUE",
        callback=_by_name,
        help="Fix an input to a number, true, false or a .npy file.",
    ),
    click.option("--outputs", multiple=True, metavar="A,B", help="Keep only these tensors, which may be inner ones."),
    click.option(
        "--data-bound", type=click.IntRange(1), metavar="N", help="Bounds each size from data that no shape bounds."
    ),
    click.option("--weights", type=PATH, metavar="FILE", help="A .sf model's weights: .safetensors or .npz."),
    click.option(
        "--plugin", "plugins", multiple=True, metavar="MODULE", help="Load operators, rewrites, policies and more."
    ),
)

compiling = _all_of(
    click.option("--target", type=click.Choice(TARGETS, case_sensitive=False), help="By default cpu."),
    click.option(
        "--arch",
        multiple=True,
        metavar="CPU",
        help="native (the default), x86-64-v3, x86-64-v4, aarch64 or LLVM's name. Of several, loading picks the best.",
    ),
    click.option(
        "--cores",
        type=click.IntRange(1, MOST_CORES),
        metavar="N",
        help="The machine to schedule for. By default a CPU package scales from 1 to 16 cores.",
    ),
    _word("--device-profile", metavar="NAME|FILE", help="The OpenCL device to schedule for; see `devices`."),
    binding,
    click.option(
        "--state", multiple=True, metavar="OUTPUT=INPUT", help="Keep a tensor from run to run; * matches any text."
    ),
    _word("--name", metavar="NAME", help="Starts the package's files and C symbols. By default model."),
    click.option("--precision", type=click.Choice(PRECISIONS, case_sensitive=False), help="By default f32."),
    click.option(
        "--quantize-weights",
        type=click.Choice(list(SCHEMES), case_sensitive=False),
        help="Store matmul weights and embedding tables in blocks of codes.",
    ),
    click.option("--fast-math", is_flag=True, help="Let kernels bend IEEE arithmetic."),
    _word("--fusion", metavar="cost|most|acl|none|PLAN_FILE|POLICY", help="Who decides what fuses. By default cost."),
    click.option("--tuning", type=PATH, metavar="FILE", help="Follow a log that `tune` wrote."),
    click.option("--disable", multiple=True, metavar="KIND", help=f"Turn off one of: {', '.join(KINDS)}."),
    click.option("--dump-ir", type=PATH, metavar="DIR", help="Write each pass's graph there, and the tile programs."),
    click.option("--pack-at-load", is_flag=True, help="Keep the weights file small, and pack the weights at load."),
    click.option("--embed-weights", is_flag=True, help="Put the weights in the library."),
    click.option("--runner", is_flag=True, help="Add an executable that checks and times the package."),
    _word("--cc", metavar="COMMAND", help="The C compiler. By default the one that pip installed."),
    click.option("--no-cache", is_flag=True, help="Build even if the cache has the package."),
)

loading = _all_of(
    click.option("--threads", type=int, metavar="N", help="For a CPU package. By default every core that is allowed."),
    click.option("--device", metavar="D", help="For an OpenCL package: gpu, cpu, a number, or part of a name."),
)


rounds = click.option("--rounds", default=5, type=click.IntRange(1), help="Each has at least 5 calls. By default 5.")


def written(*names: str, metavar: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, type=PATH, callback=_not_a_model, metavar=metavar, help=help)


inputs = click.option(
    "--input",
    "input_files",
    multiple=True,
    metavar="NAME=FILE.npy",
    help="Or one .npz file for all inputs. Without any, inputs are seeded.",
)


def given_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Options` that the user set."""
    return {field.name: flags[field.name] for field in dataclasses.fields(Options) if flags.get(field.name)}


def options_of(flags: Mapping[str, Any]) -> Options:
    return Options(**given_options(flags))


def load_options_of(flags: Mapping[str, Any]) -> LoadOptions:
    return LoadOptions(flags["threads"], flags["device"])


def flag_of(name: str) -> str:
    """How the running command spells an option."""
    return next(option.opts[0] for option in click.get_current_context().command.params if option.name == name)


def warn_of_idle(flags: Mapping[str, Any], names: Iterable[str], reason: str) -> None:
    """Warn that these options have no effect. They are not refused, so that one list suits every command."""
    for name in names:
        if flags.get(name):
            notify(f"warning: {flag_of(name)} has no effect: {reason}")


def warn_of_unkept_package(flags: Mapping[str, Any]) -> None:
    warn_of_idle(flags, ("name", "runner"), "this command keeps no package; give it to `compile`")


def warn_of_no_package(flags: Mapping[str, Any], command: str) -> None:
    names = ["name", "runner", "embed_weights", "cc", "no_cache"]
    if flags.get("target") == "opencl":
        names.append("arch")  # It then names only the host that the package is linked for.
    warn_of_idle(flags, names, f"{command} builds no package")
