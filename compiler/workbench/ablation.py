"""Times a model under variants of the options, against the first."""

import csv
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sketchfuse.ir.types import Array
from sketchfuse.runtime import Model
from sketchfuse.runtime.observing import Replay, hardware

from ..driver.api import Progress, compile_graphs, read_graphs, silent
from ..driver.loading import LoadOptions
from ..driver.options import Options
from ..driver.tensors import example_of_package, seeded, widest_first
from ..system.files import replacing
from .timing import Clocks, ratio_interval, sample_alternately, summarise, versions
from .verify import largest_difference

BUSY_SHARE = 0.1
"""If other work takes more than this of the CPUs, timings are suspect."""

Row = dict[str, Any]


@dataclass(frozen=True)
class Ablation:
    rows: list[Row]
    """One for each variant."""
    samples: list[Row]
    """One for each timed call."""

    @property
    def warning(self) -> str | None:
        model, share = self.rows[0]["model"], self.rows[0]["other_load"]
        text = f"warning: the machine was busy: other work took {share:.0%} of the CPUs while {model} was timed"
        return text if share > BUSY_SHARE else None


def ablate(
    path: Path,
    variants: Mapping[str, Options],
    rounds: int,
    progress: Progress = silent,
    threads: int | None = None,
    device: str | None = None,
) -> Ablation:
    """`threads` and `device` are as in `load`."""
    with ExitStack() as stack:
        models, twins = _load_distinct(path, variants, LoadOptions(threads, device), progress, stack)
        progress("Timing", 0, 1)
        replays = {name: Replay(model, seeded(example_of_package(model))) for name, model in models.items()}
        start = Clocks.now()
        samples = sample_alternately({name: replay.run for name, replay in replays.items()}, rounds)
        other_load = Clocks.now().others_share_since(start)
        timings = {name: summarise(own) for name, own in samples.items()}
        outputs: dict[str, dict[str, Array]] = {name: replay.results() for name, replay in replays.items()}
        first, rows = next(iter(variants)), []
        for name, twin in twins.items():
            model, timing = models[twin], timings[twin]
            built = widest_first(model)[0]
            low, high = ratio_interval(samples[twin], samples[first]) or (None, None)
            row = {
                "model": path.stem,
                "variant": name,
                "median_ms": round(timing.median * 1e3, 4),
                "lower_quartile_ms": round(timing.lower_quartile * 1e3, 4),
                "upper_quartile_ms": round(timing.upper_quartile * 1e3, 4),
                "relative_time": round(timing.median / timings[first].median, 3),
                "relative_time_low": low and round(low, 3),
                "relative_time_high": high and round(high, 3),
                "calls": timing.calls,
                "kernels": len(built["kernels"]),
                "workspace_bytes": built["workspace_bytes"],
                "difference": float(f"{largest_difference(outputs[twin], outputs[first]):.2g}"),
                "same_package_as": "" if twin == name else twin,
                "threads": model.threads,
                "other_load": round(other_load, 2),
                "hardware": model.device or hardware(),
                "versions": ", ".join(map(" ".join, versions().items())),
            }
            rows.append(row)
    calls = [
        {"model": path.stem, "variant": name, "round": number, "seconds": seconds}
        for name, own in samples.items()
        for number, one_round in enumerate(own, 1)
        for seconds in one_round
    ]
    return Ablation(rows, calls)


def _load_distinct(
    path: Path, variants: Mapping[str, Options], loading: LoadOptions, progress: Progress, stack: ExitStack
) -> tuple[dict[str, Model], dict[str, str]]:
    """The models to time, which the stack closes, and for each variant the name of the one that stands for it.

    Variants that compile to the same package are timed once: any difference between them would be noise.
    """
    folder = stack.enter_context(TemporaryDirectory())
    models: dict[str, Model] = {}
    twins: dict[str, str] = {}
    for number, (name, options) in enumerate(variants.items()):
        package = Path(folder, str(number))
        compile_graphs(read_graphs(path, options, progress), package, options, progress)
        model = stack.enter_context(loading.load(package))
        twins[name] = next((other for other, earlier in models.items() if earlier.manifest == model.manifest), name)
        if twins[name] == name:
            models[name] = model
        else:
            model.close()
            shutil.rmtree(package)
    return models, twins


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
