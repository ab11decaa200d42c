"""Runs a recording's package in the place of the function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sketchfuse.ir.errors import UserError
from sketchfuse.ir.types import Array
from sketchfuse.runtime import Model, PackageError

from .recording import Argument, Output, Recording
from .trees import rebuild


@dataclass(frozen=True)
class Compiled:
    recording: Recording
    model: Model | None
    """None if there is nothing to compute."""

    def run(self, leaves: Sequence[Any], arrays: Sequence[Any], exported: Callable[[Array], Any] | None) -> Any:
        """`leaves` are the caller's own, and `arrays` the same in NumPy. `exported` converts a result back."""
        recording = self.recording
        if recording.changes:
            self._refuse_overlap(arrays)
        try:
            outputs = self.model.run({name: arrays[at] for name, at in recording.inputs}) if self.model else {}
        except PackageError as error:
            raise UserError(f"{recording.graph.name}: {error}") from None
        for name, position in recording.changes:
            leaf = leaves[position]
            leaf[...] = outputs[name] if exported is None or isinstance(leaf, np.ndarray) else exported(outputs[name])
        results = []
        for result in recording.results:
            if isinstance(result, Output):
                array = outputs[result.name]
                if exported and result.python_type not in (int, float):
                    results.append(exported(array))
                else:
                    results.append(array if result.python_type is np.ndarray else result.python_type(array[()]))
            elif isinstance(result, Argument):
                results.append(leaves[result.position])
            else:
                results.append(result.value)
        return rebuild(recording.form, iter(results))

    def _refuse_overlap(self, arrays: Sequence[Any]) -> None:
        """The function was traced as if its arguments had nothing in common."""
        names = {position: name for name, position in self.recording.inputs}
        for _, changed in self.recording.changes:
            array, place = arrays[changed], f"{self.recording.graph.name} changes {names[changed]!r} in place"
            if not array.flags.writeable:
                raise UserError(f"{place}, but it is read-only")
            for other, name in names.items():
                may_overlap = other != changed and np.may_share_memory(array, arrays[other])
                if may_overlap and np.shares_memory(array, arrays[other]):
                    raise UserError(f"{place}, but it shares memory with {name!r}; pass a copy of one")
