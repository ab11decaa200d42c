"""A compiled model before it is written: all that the package writer needs, and nothing of TVM."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum

from sketchfuse.ir.graph import State
from sketchfuse.ir.host import Buffer, Statement
from sketchfuse.ir.index import Dimension, Symbol, symbols
from sketchfuse.ir.types import Array, TensorType

from .target import Target

ALIGNMENT = 64
"""Of the arena, the prepared memory, each weight and each thread's scratch, in bytes."""


class Space(Enum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"
    ARENA = "arena"
    PREPARED = "prepared"
    """Written once, at load, by the prepare-stage kernels."""


@dataclass(frozen=True)
class Argument:
    """Where one tensor of a launch lies."""

    space: Space
    number: int
    """Which input, output, weight or prepared tensor of the variant; 0 for the arena."""
    offset: int
    """In bytes from the start of that."""
    element_bytes: int


@dataclass(frozen=True)
class CpuLaunch:
    """Calls, for each task from 0 to `tasks - 1`, on any thread and in any order:

        void function(void *tensor..., int64_t size..., int64_t task, int64_t previous,
                      void *scratch, int64_t *status);

    There is one size for each of the variant's symbols. `scratch` belongs to the calling thread. `previous` is
    the task that last used it in this launch, or -1, so that a kernel can keep what it packed there. A kernel
    that meets an index out of range goes on with a clamped one. `status` has a word for each of its `lookups`, and
    it writes there one more than the extent of the axis, which may differ from run to run.
    """

    function: str
    arguments: tuple[Argument, ...]
    tasks: Dimension
    scratch_bytes: int

    @property
    def counts(self) -> tuple[Dimension, ...]:
        return (self.tasks,)


@dataclass(frozen=True)
class Image:
    """Binds an argument, a whole weight or prepared tensor, as an RGBA `image2d_array_t` of one layer."""

    argument: int
    width: int
    height: int
    half: bool


@dataclass(frozen=True)
class OpenClLaunch:
    """Enqueues:

        __kernel void function(__global T *buffer, int offset, ..., int size..., __global int *status, int offset);

    Each tensor is a buffer and an offset in elements, or else one image. Sizes are as on the CPU, as is the
    status from its offset on.
    """

    function: str
    arguments: tuple[Argument, ...]
    groups: tuple[Dimension, ...]
    """How many work-groups, in one to three dimensions."""
    group_size: tuple[int, ...]
    local_bytes: int = 0
    images: tuple[Image, ...] = ()
    part: int = 0
    """If not 0, `function` is the kernel that runs stretches, and this is which of its parts does the work."""
    overlaps: bool = False
    """In a stretch: whether it need not wait for the launch before it, but only for what that one waits for."""

    @property
    def counts(self) -> tuple[Dimension, ...]:
        return self.groups


@dataclass(frozen=True)
class Kernel:
    """One fused sketch. Most are one launch; a split reduction, say, is two."""

    name: str
    nodes: tuple[str, ...]
    schedule: str
    launches: tuple[CpuLaunch, ...] | tuple[OpenClLaunch, ...]
    lookups: tuple[str, ...] = ()
    """For each word of `status`, the model's node whose indices it is about."""
    flops: int = 0
    bytes: int = 0
    """Read and written. This, the flops and the estimate are the cost model's, for profiles to show."""
    estimated_seconds: float = 0.0


@dataclass(frozen=True)
class OpenClSource:
    text: str
    functions: tuple[str, ...]
    options: str = ""
    extensions: tuple[str, ...] = ()
    """What the device must have, such as `cl_khr_fp64`."""
    helpers: tuple[str, ...] = ()
    """Definitions that must come before the text, once in a program."""
    as_part: str = ""
    """The kernel as a function that a stretch can call, if it may join one."""


@dataclass(frozen=True)
class Weight:
    type: TensorType
    compute: Callable[[], Array]
    """Packing happens here, as the file is written, so that only one packed weight is in memory at a time."""


@dataclass(frozen=True)
class Agreement:
    """Two sizes that kernels take to be equal."""

    actual: Dimension
    assumed: Dimension
    node: str


@dataclass(frozen=True)
class BlockKernels:
    """The kernels of one block, and what must hold before they run."""

    kernels: range
    agreements: tuple[Agreement, ...]


@dataclass(frozen=True)
class HostProgram:
    statements: tuple[Statement, ...]
    blocks: tuple[BlockKernels, ...]
    buffers: Mapping[Buffer, Argument]
    """Where those lie that the host itself reads."""


@dataclass(frozen=True)
class Variant:
    """The model for one set of shapes on one target. Inputs and outputs are dense and row-major."""

    target: Target
    symbols: tuple[Symbol, ...]
    """Each follows from one axis of an input, or else the host program sets it."""
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    weights: tuple[Weight, ...]
    prepared_bytes: tuple[int, ...]
    arena_bytes: int
    prepare: tuple[Kernel, ...]
    kernels: tuple[Kernel, ...]
    objects: tuple[bytes, ...] = ()
    """Position-independent ELF objects that define the CPU functions. They need nothing beyond libc and libm."""
    sources: tuple[OpenClSource, ...] = ()
    host: HostProgram | None = None
    """Without one, each kernel runs once, in order."""
    state: tuple[State, ...] = ()
    """Its tensors are the last inputs and outputs. Their types are the model's, however their axes are stored."""

    @property
    def given_symbols(self) -> list[Symbol]:
        """Those that the inputs' shapes give."""
        given = symbols(*(extent for tensor in self.inputs.values() for extent in tensor.shape))
        return [symbol for symbol in self.symbols if symbol in given]

    def is_computed(self, extent: Dimension) -> bool:
        """Whether only a run can tell it."""
        return not set(self.given_symbols).issuperset(symbols(extent))


@dataclass(frozen=True)
class Program:
    name: str
    """A C identifier. Every function's name starts with it; variants that share a name share the code."""
    metadata: Mapping[str, str]
    variants: tuple[Variant, ...]
