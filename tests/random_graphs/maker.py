"""Grows one graph from a seed: odd shapes, broadcasts, shared values, ranges, large images and large means.

ONNX Runtime runs each node as it is added, at every size in `RUNS`, and so decides what is valid. What it takes, we
must take too.

Inputs are multiples of 1/8. A tensor that only selects among such numbers is *exact*, and only exact tensors meet a
comparison or a cast, so no rounding difference can flip a result.
"""

import math
import random
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.engines import reference
from sketchfuse.compiler.frontends.bindings import Bindings
from sketchfuse.compiler.frontends.onnx import read_onnx
from sketchfuse.ir import UserError, index

from . import hosted, quantised, stateful, steps
from .steps import EXTENTS, WIDE, Unsuitable

onnxruntime.set_default_logger_severity(4)  # Its refusals are expected here.

OPSET = 20
STEPS = steps.STEPS + hosted.STEPS + quantised.STEPS + stateful.STEPS
RANGES = {"A": range(1, 6), "B": range(2, 41), "C": range(1, 301)}
RUNS = ({"A": 1, "B": 2, "C": 1}, {"A": 3, "B": 17, "C": 131}, {"A": 5, "B": 40, "C": 300})
SYMBOLS = {name: index.symbol(name, sizes[0], sizes[-1]) for name, sizes in RANGES.items()}
MOST_ELEMENTS = 300_000
MOST_ELEMENTS_OF_IMAGES = 3_000_000
MOST_MULTIPLICATIONS = 400_000_000


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple
    """Ints, and expressions in `SYMBOLS` and the lengths of states."""
    arrays: tuple
    """ONNX Runtime's value in each of `RUNS`."""
    exact: bool = False

    @property
    def rank(self):
        return len(self.shape)

    @property
    def largest(self):
        return max(array.size for array in self.arrays)


@dataclass(frozen=True)
class Case:
    seed: int
    nodes: tuple
    constants: tuple
    inputs: tuple
    outputs: tuple
    state: dict = field(default_factory=dict)
    """Inputs by the outputs that they follow, as `compile` takes them."""
    settled: tuple = ()
    """Codes that ONNX Runtime has exactly, though they come from a product."""

    def __str__(self):
        return f"seed {self.seed}:\n{onnx.printer.to_text(model_of([self], with_constants=False).graph)}"


def model_of(cases, with_constants=True):
    def declared(tensor):
        shape = [extent if isinstance(extent, int) else str(extent) for extent in tensor.shape]
        return helper.make_tensor_value_info(
            tensor.name, helper.np_dtype_to_tensor_dtype(tensor.arrays[0].dtype), shape
        )

    constants = [tensor for case in cases for tensor in case.constants if with_constants or tensor.largest <= 12]
    graph = helper.make_graph(
        [node for case in cases for node in case.nodes],
        "random",
        [declared(tensor) for case in cases for tensor in case.inputs],
        [onnx.ValueInfoProto(name=tensor.name) for case in cases for tensor in case.outputs],
        [numpy_helper.from_array(tensor.arrays[0], tensor.name) for tensor in constants],
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def symbols_in(cases):
    extents = (extent for case in cases for tensor in case.inputs for extent in tensor.shape)
    return {str(extent): extent for extent in extents if not isinstance(extent, int)}


def make_case(seed):
    maker = Maker(seed)
    for _ in range(maker.random.randint(1, maker.most_steps)):
        maker.grow()
    return maker.finish()


class Maker:
    """Offers steps f32 tensors only. A step that visits another type casts back."""

    def __init__(self, seed):
        self.random, self.seed = random.Random(seed), seed
        self.nodes, self.constants, self.inputs, self._names = [], [], [], 0
        self.kept, self.settled = [], []
        self.widths, self.most_elements, self.most_steps = EXTENTS, MOST_ELEMENTS, 14
        self.mean = self.pick(0, 0, 0, 0, 3, 100, -1000)
        self.tensors = [self.input(self._first_shape(), self.mean)]

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def generator(self):
        return np.random.default_rng(self.random.getrandbits(32))

    def input(self, shape, mean=0, scale=1):
        if not all(isinstance(extent, int) or extent in SYMBOLS.values() for extent in shape):
            raise Unsuitable("an input's extent is a number or a name")
        if not self._may_be_input(shape):
            raise Unsuitable("too large")
        sizes = [tuple(extent if isinstance(extent, int) else run[str(extent)] for extent in shape) for run in RUNS]
        numbers = {size: (self.generator().integers(-16, 17, size) / 8 + mean) * scale for size in dict.fromkeys(sizes)}
        arrays = {size: np.asarray(array, np.float32) for size, array in numbers.items()}
        self.inputs.append(Tensor(self.name(), tuple(shape), tuple(arrays[size] for size in sizes), scale == 1))
        return self.inputs[-1]

    def given(self, array, as_input=False, exact=True):
        """The same array in every run."""
        array = np.asarray(array)
        tensors = self.inputs if as_input else self.constants
        tensors.append(Tensor(self.name(), array.shape, (array,) * len(RUNS), exact))
        return tensors[-1]

    def state_input(self, shape, arrays, exact):
        self.inputs.append(Tensor(self.name(), tuple(shape), tuple(arrays), exact))
        return self.inputs[-1]

    def keep(self, output, input):
        """Make `output` the next run's `input`."""
        self.kept.append((output, input))
        return output

    def settle(self, codes):
        self.settled.append(codes)
        return replace(codes, exact=True)

    def integers(self, *numbers):
        return self.given(np.array(numbers, np.int64))

    def operand(self, shape, scale=1):
        """A constant, mostly, or else a new input."""
        tensor = self.input(shape, self.pick(0, 0, 0, 2), scale)
        if all(isinstance(extent, int) for extent in shape) and self.chance(0.8):
            self.constants.append(self.inputs.pop())
        return tensor

    def add(self, operator, *operands, exact=False, multiplications=0, **attributes):
        return self.add_all(operator, *operands, exact=exact, multiplications=multiplications, **attributes)[0]

    def add_all(self, operator, *operands, results=1, exact=False, multiplications=0, captured=(), **attributes):
        """An operand that is None is left out. `captured` are the tensors that a body reads."""
        if multiplications > MOST_MULTIPLICATIONS:
            raise Unsuitable("too slow")
        names, given = [self.name() for _ in range(results)], [tensor for tensor in (*operands, *captured) if tensor]
        node = helper.make_node(operator, [tensor.name if tensor else "" for tensor in operands], names, **attributes)
        runs = _run(node, dict.fromkeys(given))
        for array in (run[name] for run in runs for name in names):
            if array.ndim > 6 or array.size > self.most_elements or not (np.abs(array.astype(float)) < 1e12).all():
                raise Unsuitable("too large")
        self.nodes.append(node)
        arrays = {name: tuple(run[name] for run in runs) for name in names}
        shapes, is_exact = self._shapes(arrays), exact and all(tensor.exact for tensor in given)
        return [Tensor(name, shapes[name], arrays[name], is_exact) for name in names]

    def grow(self):
        """Try steps until one suits the tensor that it is offered."""
        for _ in range(10):
            x = self.pick(self.tensors[-1], self.tensors[-1], self.pick(*self.tensors))
            records = self.nodes, self.constants, self.inputs, self.kept, self.settled
            lengths = list(map(len, records))
            try:
                self.tensors.append(self.pick(*STEPS)(self, x))
                return
            except Unsuitable:
                for record, length in zip(records, lengths, strict=True):
                    del record[length:]

    def finish(self):
        read = {name for node in self.nodes for name in node.input} - {self.tensors[-1].name}
        outputs = [tensor for tensor in self.tensors if tensor.name not in read or self.chance(0.12)]
        case = self._case(dict.fromkeys([*outputs, *(output for output, _ in self.kept)]))
        state = {output.name: input.name for output, input in self.kept}
        return replace(case, state=state, settled=tuple(self.settled))

    def _case(self, outputs):
        return Case(self.seed, tuple(self.nodes), tuple(self.constants), tuple(self.inputs), tuple(outputs))

    def name(self):
        self._names += 1
        return f"s{self.seed}_{self._names}"

    def _may_be_input(self, shape):
        return math.prod(map(index.largest, shape)) <= 2 * self.most_elements

    def _first_shape(self):
        kind = self.random.choices(("small", "layer", "image", "long"), (60, 25, 7, 8))[0]
        if kind == "small":
            shape = [self.pick(*EXTENTS) for _ in range(self.pick(0, 1, 2, 2, 3, 3, 4, 4, 4, 4, 5))]
            while math.prod(shape) > MOST_ELEMENTS // 50:
                shape[self.random.randrange(len(shape))] = self.pick(1, 2, 3)
            for axis in range(len(shape)):
                ranged = [*shape[:axis], self.pick(*SYMBOLS.values()), *shape[axis + 1 :]]
                if self.chance(0.15) and math.prod(map(index.largest, ranged)) <= MOST_ELEMENTS // 3:
                    shape = ranged
            return shape
        self.widths = WIDE
        if kind == "layer":
            batch = self.pick(1, 1, 2, SYMBOLS["A"])
            sides = [self.random.randint(6, 45 if batch == 1 else 24) for _ in "hw"]
            shape = [batch, self.pick(*WIDE), *(SYMBOLS["B"] if self.chance(0.2) else side for side in sides)]
            return shape if self._may_be_input(shape) else [1, *shape[1:]]
        self.most_elements, self.most_steps = MOST_ELEMENTS_OF_IMAGES, 5
        if kind == "long":
            shape = [self.pick(1, 2, 5, 16), self.random.randint(3000, 60_000)]
            return [1] * self.pick(0, 1) + self.random.sample(shape, 2)
        self.widths = (4, 8, 16)
        return [1, self.pick(1, 3, 3, 8), self.random.randint(200, 400), self.random.randint(300, 460)]

    def _shapes(self, arrays):
        """The last node's shapes. Where a range has a part in them, only our importer can spell them."""
        if not symbols_in([self._case([])]):
            return {name: runs[0].shape for name, runs in arrays.items()}
        case = self._case([Tensor(name, (), runs) for name, runs in arrays.items()])
        try:
            graph = read_onnx(model_of([case]), Bindings({}, symbols_in([case])))
        except UserError as error:
            if "list of sizes" in str(error):
                raise Unsuitable("a documented limit of ranges") from error
            raise AssertionError(f"valid ONNX is refused: {error}\n{case}") from error
        return {name: value.shape for name, value in graph.outputs.items()}


def _run(node, operands):
    """ONNX Runtime's results in each run."""
    results, known = [], {}
    for number in range(len(RUNS)):
        arrays = {tensor.name: tensor.arrays[number] for tensor in operands}
        key = tuple(map(id, arrays.values()))
        if key not in known:
            fixed = [Tensor(name, array.shape, (array,)) for name, array in arrays.items()]
            outputs = [Tensor(name, (), ()) for name in node.output]
            try:
                known[key] = reference(model_of([Case(0, (node,), (), fixed, outputs)]).SerializeToString(), arrays)
            except Exception as error:  # ONNX Runtime's errors share no other base.
                raise Unsuitable("not valid") from error
        results.append(known[key])
    return results
