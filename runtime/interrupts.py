"""Lets Python's signal handlers run while a model's loop does, so that Ctrl-C ends one that never would."""

import ctypes
from collections.abc import Iterator


class Interrupts:
    """Python runs a pending handler as soon as any of its code does. Were that at the start of a callback, ctypes
    would print the handler's exception and drop it. A generator can instead resume within its `try`."""

    def __init__(self) -> None:
        self._caught: list[BaseException] = []
        answers = _answers(self._caught)
        next(answers)
        self.should_stop = ctypes.CFUNCTYPE(ctypes.c_int)(answers.__next__)
        """For the C function `set_interrupt`. It has no use for the context."""

    def caught(self) -> BaseException:
        """What the handler raised that ended a run."""
        return self._caught.pop()


def _answers(caught: list[BaseException]) -> Iterator[bool]:
    should_stop = False
    while True:
        try:
            while True:
                yield should_stop
                should_stop = False
        except GeneratorExit:
            raise
        except BaseException as error:
            caught.append(error)
            should_stop = True
