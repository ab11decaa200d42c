"""The files that a C programmer reads: the header, the example and the CMake configuration."""

import re
from pathlib import Path

from sketchfuse.runtime.opencl import C_SOURCES

from ..program import Program
from .interface import Port, ports, workspace_bytes
from .spelling import c_string

_TEMPLATES = Path(__file__).parent / "templates"


def source_files(program: Program, weights_bytes: int) -> dict[str, str]:
    """Their text, by file name."""
    name = program.name

    def named(path: Path) -> str:
        """Templates spell the package's name as `package_`, `PACKAGE_`, `package.h` or `@package@`."""
        spellings = {
            "package_": f"{name}_",
            "PACKAGE_": f"{name.upper()}_",
            "package.h": f"{name}.h",
            "@package@": name,
        }
        return re.sub("|".join(map(re.escape, spellings)), lambda match: spellings[match[0]], path.read_text("utf-8"))

    types = (C_SOURCES / "types.h").read_text(encoding="utf-8")
    header = named(C_SOURCES / "package.h").replace(
        '#include "types.h"\n', f"{types}\n{_sizes(program, weights_bytes)}"
    )
    return {
        f"{name}.h": header,
        "example.c": named(_TEMPLATES / "example.c"),
        f"{name}Config.cmake": named(_TEMPLATES / "config.cmake"),
    }


def _sizes(program: Program, weights_bytes: int) -> str:
    prefix = program.name.upper()

    def constants(kind: str, tensors: list[Port]) -> list[str]:
        lines = [f"#define {prefix}_{kind}_COUNT {len(tensors)}"]
        for number, port in enumerate(tensors):
            # Escaped, and with no asterisk next to a slash, a name cannot end its comment.
            comment = c_string(f"{port.name}: {port.dtype}[{', '.join(map(str, port.shape))}]")[1:-1]
            lines += [
                f"/* {comment.replace('*/', '* /').replace('/*', '/ *')} */",
                f"#define {prefix}_{kind}_{number}_ELEMENTS {port.largest_bytes // port.dtype.size}",
                f"#define {prefix}_{kind}_{number}_BYTES {port.largest_bytes}",
            ]
        return lines

    inputs, outputs = ports(program)
    lines = [
        "/* Sizes. Where shapes vary, these are the largest. */",
        f"#define {prefix}_WORKSPACE_BYTES {workspace_bytes(program)}",
        f"#define {prefix}_WEIGHTS_BYTES {weights_bytes}",
        *constants("INPUT", inputs),
        *constants("OUTPUT", outputs),
    ]
    return "\n".join(lines) + "\n"
