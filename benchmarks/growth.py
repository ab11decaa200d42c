"""Compiles and runs each thing that can grow, at a usual size and at ten times that."""

import resource
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnx

from sketchfuse.compiler import compile, jit
from sketchfuse.runtime import load
from sketchfuse.runtime.observing import hardware

WIDTH = 128


def _floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def _loaded(folder, model, **options):
    return load(compile(model, folder / "package", no_cache=True, **options))


def loop_turns(folder, turns):
    """steps of an LSTM"""
    text = f"g (float[{turns}, 1, {WIDTH}] x) => (y) {{ y = LSTM <hidden_size = {WIDTH}> (x, w, r) }}"
    weights = _floats(1, 4 * WIDTH, WIDTH) / 16
    return partial(_loaded(folder, _model(text, w=weights, r=-weights)).run, {"x": _floats(turns, 1, WIDTH)})


def _attending(folder, layers, positions):
    pasts = ", ".join(f"float[1, 4, past, 64] past{at}" for at in range(layers))
    presents = ", ".join(f"present{at}" for at in range(layers))
    body = " ".join(
        f"present{at} = Concat <axis = 2> (past{at}, x{at})  x{at + 1} = Attention(x{at}, present{at}, present{at})"
        for at in range(layers)
    )
    model = _model(f"g (float[1, 4, 1, 64] x0, {pasts}) => (x{layers}, {presents}) {{ {body} }}")
    loaded = _loaded(folder, model, dims={"past": range(positions + 1)}, state="present*=past*")
    loaded.set_state(dict.fromkeys((f"past{at}" for at in range(layers)), _floats(1, 4, positions, 64)))
    inputs = {"x0": _floats(1, 4, 1, 64)}

    def last_token():
        loaded.run(inputs)
        loaded.reset(keep=positions)

    return last_token


def state_positions(folder, positions):
    """positions in each of 8 caches"""
    return _attending(folder, 8, positions)


def state_tensors(folder, tensors):
    """caches of 256 positions"""
    return _attending(folder, tensors, 256)


def _masking(folder, masks, elements):
    body = " ".join(
        f"""m{at} = Less(x{at}, zero)  n{at} = NonZero(m{at})  p{at} = Transpose(n{at})  v{at} = GatherND(x{at}, p{at})
            t{at} = Tanh(v{at})  x{at + 1} = ScatterND(x{at}, p{at}, t{at})"""
        for at in range(masks)
    )
    model = _model(f"g (float[{elements}] x0) => (x{masks}) {{ {body} }}", zero=np.float32(0))
    return partial(_loaded(folder, model).run, {"x0": _floats(elements)})


def data_elements(folder, elements):
    """elements under a mask, as in `x[x < 0] = ...`"""
    return _masking(folder, 1, elements)


def data_sizes(folder, masks):
    """such masks in turn, on 1,000 elements"""
    return _masking(folder, masks, 1000)


def traced_turns(folder, turns):
    """turns of a Python loop under `jit`, of 4 operators each"""

    @jit(no_cache=True)
    def diffuse(x):
        for _ in range(turns):
            x = np.tanh(x + 0.1 * x.mean(-1, keepdims=True))
        return x

    x = _floats(64, WIDTH)
    diffuse(x)
    return lambda: diffuse(x)


# Each takes a folder and a size, compiles, and gives a call that makes one run.
USUAL = {
    loop_turns: 1000,
    state_positions: 2048,
    state_tensors: 30,
    data_elements: 100_000,
    data_sizes: 10,
    traced_turns: 250,
}
KINDS = {kind.__name__: kind for kind in USUAL}


def _peak_mebibytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _measure(kind, size):
    with tempfile.TemporaryDirectory() as folder:
        loop_turns(Path(folder), 2)()  # Loads what any compilation needs.
        memory, start = _peak_mebibytes(), time.perf_counter()
        run = kind(Path(folder), size)
        compiling = time.perf_counter() - start
        running = statistics.median(timeit.repeat(run, number=1, repeat=21))
        return f"{compiling:.1f} s, {1000 * running:.3g} ms, {_peak_mebibytes() - memory:.0f} MiB"


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(KINDS)), metavar="[KIND]...")
def main(names):
    click.echo(f"{hardware()}. Each cell has the time to compile, the time of a run, and the growth of peak memory.\n")
    click.echo("| what grows | usual size | at that size | at ten times that |\n|---|--:|--:|--:|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for kind in map(KINDS.get, names or KINDS):
            cells = (fresh.submit(_measure, kind, USUAL[kind] * factor).result() for factor in (1, 10))
            click.echo(f"| {kind.__doc__} | {USUAL[kind]:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
