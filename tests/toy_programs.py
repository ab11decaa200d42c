"""Programs with kernels written in C, which reach corners of the runtime that compiled models seldom do.

Each computes `y = (x * w)[:, order] + 2 * w` over `rows` of WIDTH floats, where `2 * w` is prepared at load.
"""

import functools
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from c_tools import need

from sketchfuse.codegen.package.toolchain import compiler_command
from sketchfuse.codegen.program import (
    Argument,
    CpuLaunch,
    Image,
    Kernel,
    OpenClLaunch,
    OpenClSource,
    Program,
    Space,
    Variant,
    Weight,
)
from sketchfuse.codegen.target.cpu import CpuTarget
from sketchfuse.codegen.target.device import DESKTOP
from sketchfuse.ir import index
from sketchfuse.ir.types import DType, TensorType

WIDTH = 32
BASELINE = CpuTarget("x86-64", "x86_64", "x86-64", (), 16, 16)

C_KERNELS = """
#include <stdint.h>
#define REST SIZES int64_t task, int64_t previous, void *scratch, int64_t *status
void NAME_double(float *w, float *twice, REST) { twice[task] = 2 * w[task]; }
void NAME_scale(float *x, float *w, float *product, REST) {
    /* Both promises about scratch: it is this thread's alone, and `previous` used it last. */
    if (previous >= 0 && *(int64_t *)scratch != previous) __builtin_trap();
    *(int64_t *)scratch = task;
    for (int at = 0; at < 32; at++) product[task * 32 + at] = x[task * 32 + at] * w[at];
}
void NAME_gather(float *product, int32_t *order, float *twice, float *y, REST) {
    int32_t from = order[task];
    if (from < 0 || from >= 32) *status = 32 + 1, from = 0;
    for (int64_t row = 0; row < ROWS; row++) y[row * 32 + task] = product[row * 32 + from] + twice[task];
}
"""


OPENCL_KERNELS = """
#define TENSOR(type, name) __global type *name, int name##_offset
#define REST SIZES TENSOR(int, status)
#ifdef IMAGES
#define CONSTANT(name) __read_only image2d_array_t name
float pick(float4 four, int at) { return at == 0 ? four.x : at == 1 ? four.y : at == 2 ? four.z : four.w; }
#define READ(name, at) pick(read_imagef(name, (int4)(at / 4 % 2, at / 8, 0, 0)), at % 4)
#else
#define CONSTANT(name) TENSOR(float, name)
#define READ(name, at) name[name##_offset + at]
#endif
__kernel void twice(TENSOR(float, w), TENSOR(float, result), REST) {
    result[get_global_id(0)] = 2 * w[get_global_id(0)];
}
__kernel void scale(TENSOR(float, x), CONSTANT(w), TENSOR(float, product), REST) {
    int at = get_global_id(0), row = get_global_id(1);
    product[product_offset + row * 32 + at] = x[row * 32 + at] * READ(w, at);
}
__kernel void gather(TENSOR(float, product), TENSOR(int, order), CONSTANT(doubled), TENSOR(float, y), REST) {
    int at = get_global_id(0), from = order[at];
    if (from < 0 || from >= 32) status[status_offset] = 32 + 1, from = 0;
    for (int row = 0; row < ROWS; row++)
        y[row * 32 + at] = product[product_offset + row * 32 + from] + READ(doubled, at);
}
"""


def weights(seed=0):
    return np.random.default_rng(seed).standard_normal(WIDTH, np.float32)


def inputs(rows, seed=1):
    random = np.random.default_rng(seed)
    return {"x": random.standard_normal((rows, WIDTH), np.float32), "order": random.permutation(WIDTH).astype("i4")}


def expected(given, seed=0):
    return (given["x"] * weights(seed))[:, given["order"]] + 2 * weights(seed)


def runner_arguments(folder, rows):
    """Saves inputs and the expected output, for the runner to check."""
    given = inputs(rows)
    for name, array in (given | {"y": np.asfortranarray(expected(given))}).items():
        np.save(folder / name, array)
    return ["--input", f"x={folder}/x.npy", "--input", f"order={folder}/order.npy", "--expect", f"y={folder}/y.npy"]


@functools.cache
def c_object(source, *command):
    """By default with zig, which pip installs."""
    need(*command[:1])
    command = command or (*compiler_command(None), "-mcpu=baseline")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernels.o")
        subprocess.run([*command, "-xc", "-", "-c", "-O1", "-fPIC", "-o", output], input=source, text=True, check=True)
        return output.read_bytes()


def argument(space, number=0, offset=0):
    return Argument(space, number, offset, 4)


DOUBLE = (argument(Space.WEIGHT), argument(Space.PREPARED, 1))
SCALE = (argument(Space.INPUT), argument(Space.WEIGHT, 1), argument(Space.ARENA, offset=64))
GATHER = (SCALE[2], argument(Space.INPUT, 1), DOUBLE[1], argument(Space.OUTPUT))


def variant(target, rows, launches, seed=0, **code):
    double, scale, gather = launches
    matrix = TensorType(DType.F32, (rows, WIDTH))
    return Variant(
        target=target,
        symbols=tuple(index.leaves(rows)),
        inputs={"x": matrix, "order": TensorType(DType.I32, (WIDTH,))},
        outputs={"y": matrix},
        weights=(Weight(TensorType(DType.F32, (WIDTH,)), lambda: weights(seed)),) * 2,
        prepared_bytes=(4, 4 * WIDTH),
        arena_bytes=64 + matrix.largest_bytes,
        prepare=(Kernel("double", (), "toy", (double,)),),
        kernels=(
            Kernel("scale", ("mul",), "toy", (scale,)),
            Kernel("gather", ("gather", "add"), f"toy for {target.name}", (gather,), lookups=("picked",)),
        ),
        **code,
    )


def cpu_variant(rows, name="model", target=BASELINE, seed=0, cc=()):
    is_fixed = isinstance(rows, int)
    prefix = f"{name}_{target.name.replace('-', '_')}_{rows if is_fixed else 'any'}"
    source = C_KERNELS.replace("NAME", prefix).replace("SIZES", "" if is_fixed else "int64_t rows,")
    launches = (
        CpuLaunch(f"{prefix}_double", DOUBLE, WIDTH, 0),
        CpuLaunch(f"{prefix}_scale", SCALE, rows, 8),
        CpuLaunch(f"{prefix}_gather", GATHER, WIDTH, 0),
    )
    content = c_object(source.replace("ROWS", str(rows) if is_fixed else "rows"), *cc)
    return variant(target, rows, launches, seed, objects=(content,))


def cpu_program(*rows, name="model", **options):
    return Program(name, {"author": "toy"}, tuple(cpu_variant(each, name, **options) for each in rows))


def opencl_variant(rows, images=False, scale_changes=None, **source_changes):
    is_fixed = isinstance(rows, int)
    text = OPENCL_KERNELS.replace("SIZES", "" if is_fixed else "int rows,")
    text = text.replace("ROWS", str(rows) if is_fixed else "rows")
    source = OpenClSource(text, ("twice", "scale", "gather"), "-DIMAGES" if images else "")
    scale = OpenClLaunch("scale", SCALE, (4, rows), (8, 1), images=(Image(1, 2, 4, False),) * images)
    launches = (
        OpenClLaunch("twice", DOUBLE, (1,), (WIDTH,)),
        replace(scale, **scale_changes or {}),
        OpenClLaunch("gather", GATHER, (2,), (16,), images=(Image(2, 2, 4, False),) * images),
    )
    return variant(DESKTOP, rows, launches, sources=(replace(source, **source_changes),))


def opencl_program(*rows, **options):
    return Program("model", {}, tuple(opencl_variant(each, **options) for each in rows))
