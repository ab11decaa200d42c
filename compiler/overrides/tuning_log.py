"""The tuning log: what was chosen, and every measurement behind it, as TOML."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from sketchfuse.codegen.schedule import Schedule
from sketchfuse.ir.errors import UserError

from ..system.documents import check_keys, read_document, toml_text
from ..system.files import write_text
from .tuning_keys import FUSION, SKETCH, Site

FORMAT = 1
_HEADER = """\
# A sketchfuse tuning log, for --tuning. An entry takes effect through its own `schedule` and `config`, or `fuse`.
# `tried` is the record from which `sketchfuse tune` goes on. Times are in microseconds."""
_MICROSECONDS = 1e6
_TOP_KEYS = {"format": int, "confirmed": list, SKETCH: list, FUSION: list}
_ENTRY_KEYS = {"key": str, "target": str, "about": str, "machine": str, "tried": list}
_OPTION_KEYS: Mapping[str, Mapping[str, type]] = {SKETCH: {"schedule": str, "config": dict}, FUSION: {"fuse": bool}}
_TIMES = ("estimated", "measured", "untuned")
_CONFIRMED_TIMES = ("measured", "untuned")
_CONFIRMED_KEYS = {"model": str, "plan": str, "machine": str}


class Config(NamedTuple):
    """A schedule as text, which stays readable when its template has changed or gone."""

    schedule: str
    values: tuple[tuple[str, Any], ...]
    """Sorted by name."""

    @staticmethod
    def of(schedule: Schedule) -> "Config":
        return Config(schedule.name, tuple(sorted(asdict(schedule).items())))

    @property
    def table(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in self.values}


Option: TypeAlias = Config | bool
"""For a sketch its config; for a fusion, whether to make it."""

Changes: TypeAlias = Mapping[Site, Option]


@dataclass(frozen=True)
class Attempt:
    """Seconds are summed over the kernels that the site covers in the model."""

    option: Option
    estimated: float = 0.0
    measured: float = 0.0
    untuned: float = 0.0
    """What the same part of the untuned model took in the same rounds."""
    failure: str = ""
    among: int = 1
    """How many changes the failed trial held. Only one that fails alone is known to be at fault."""

    @property
    def ratio(self) -> float:
        return math.inf if self.failure or self.untuned <= 0 else self.measured / self.untuned


@dataclass(frozen=True)
class Entry:
    about: str = ""
    chosen: Option | None = None
    machine: str = ""
    tried: tuple[Attempt, ...] = ()

    @property
    def default(self) -> Option | None:
        """Of a sketch: the heuristic's choice when it was tuned, which is measured first."""
        return next((attempt.option for attempt in self.tried if not attempt.failure), None)

    def attempts(self, option: Option) -> list[Attempt]:
        return [attempt for attempt in self.tried if attempt.option == option]

    def score(self, option: Option) -> float:
        """Time relative to the untuned model. One lucky measurement does not outweigh another."""
        attempts = self.attempts(option)
        if not attempts or attempts[-1].failure:
            return math.inf
        return statistics.median_high(attempt.ratio for attempt in attempts if not attempt.failure)


class Confirmation(NamedTuple):
    """Whole-model seconds, with the log's choices and without."""

    model: str
    machine: str
    measured: float
    untuned: float


@dataclass(frozen=True)
class Log:
    entries: Mapping[Site, Entry] = field(default_factory=dict)
    confirmed: Mapping[str, Confirmation] = field(default_factory=dict)
    """By a digest of the untuned plan."""

    def __getitem__(self, site: Site) -> Entry:
        return self.entries.get(site, Entry())

    def updated(self, entries: Mapping[Site, Entry]) -> "Log":
        merged = {**self.entries, **entries}
        return replace(
            self, entries={site: entry for site, entry in merged.items() if entry.tried or entry.chosen is not None}
        )

    @property
    def choices(self) -> dict[Site, Option]:
        return {site: entry.chosen for site, entry in self.entries.items() if entry.chosen is not None}


def option_table(option: Option) -> dict[str, Any]:
    if isinstance(option, bool):
        return {"fuse": option}
    return {"schedule": option.schedule, "config": option.table}


def option_text(option: Option) -> str:
    if isinstance(option, bool):
        return "fused" if option else "apart"
    return " ".join((option.schedule, *(f"{name}={toml_text(value)}" for name, value in option.values)))


def write_log(path: Path, log: Log) -> None:
    write_text(path, "\n".join(_lines(log)) + "\n")


def _lines(log: Log) -> Iterator[str]:
    def pairs(table: Mapping[str, Any]) -> Iterator[str]:
        return (f"{key} = {toml_text(value)}" for key, value in table.items())

    yield from (_HEADER, f"format = {FORMAT}")
    for plan, confirmation in log.confirmed.items():
        yield "\n[[confirmed]]"
        yield from pairs(
            {"model": confirmation.model, "plan": plan, "machine": confirmation.machine}
            | _times_table(confirmation, _CONFIRMED_TIMES)
        )
    for site, entry in log.entries.items():
        yield f"\n[[{site.kind}]]"
        yield from pairs({"about": entry.about, "key": site.key, "target": site.target})
        yield from pairs({} if entry.chosen is None else option_table(entry.chosen))
        if entry.tried:
            yield from (*pairs({"machine": entry.machine}), "tried = [")
            yield from (f"  {toml_text(_attempt_table(attempt))}," for attempt in entry.tried)
            yield "]"


def _attempt_table(attempt: Attempt) -> dict[str, Any]:
    failure = {"failure": attempt.failure, "among": attempt.among}
    return (failure if attempt.failure else _times_table(attempt, _TIMES)) | option_table(attempt.option)


def _times_table(record: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: round(getattr(record, name) * _MICROSECONDS, 3) for name in names}


def as_stored(seconds: float) -> float:
    return round(float(seconds) * _MICROSECONDS, 3) / _MICROSECONDS


def read_log(path: Path) -> Log:
    document = read_document(path, "a tuning log", FORMAT, "`sketchfuse tune` writes one")
    if "disable" in document:
        raise UserError(f"{path} is a plan, not a tuning log; give it to --fusion")
    check_keys(document, _TOP_KEYS, str(path))
    entries: dict[Site, Entry] = {}
    for kind in (FUSION, SKETCH):
        for table, place in _tables(document, kind, f"{path}:"):
            site, entry = _entry(kind, table, place)
            if entries.setdefault(site, entry) != entry:
                raise UserError(f"{place}: the key {site.key!r} stands twice for {site.target}; remove one")
    confirmed = {}
    for table, place in _tables(document, "confirmed", f"{path}:"):
        times = _times(table, _CONFIRMED_TIMES, _CONFIRMED_KEYS, place)
        confirmed[table.get("plan", "")] = Confirmation(table.get("model", ""), table.get("machine", ""), *times)
    return Log(entries, confirmed)


def _tables(parent: Mapping[str, Any], name: str, within: str) -> Iterator[tuple[dict[str, Any], str]]:
    for number, table in enumerate(parent.get(name, ()), 1):
        if not isinstance(table, dict):
            raise UserError(f"{within} {name} {number} must be a table, not {table!r}")
        yield table, f"{within} {name} {number}"


def _entry(kind: str, table: dict[str, Any], place: str) -> tuple[Site, Entry]:
    check_keys(table, {**_ENTRY_KEYS, **_OPTION_KEYS[kind]}, place)
    if "key" not in table or "target" not in table:
        raise UserError(f"{place}: it needs the `key` and the `target` that `sketchfuse tune` wrote")
    tried = tuple(_attempt(kind, row, row_place) for row, row_place in _tables(table, "tried", f"{place},"))
    entry = Entry(table.get("about", ""), read_option(table, place), table.get("machine", ""), tried)
    return Site(table["target"].strip(), kind, table["key"].strip().lower()), entry


def _attempt(kind: str, table: dict[str, Any], place: str) -> Attempt:
    estimated, measured, untuned = _times(table, _TIMES, {"failure": str, "among": int, **_OPTION_KEYS[kind]}, place)
    if (option := read_option(table, place)) is None:
        raise UserError(f"{place}: it needs `{next(iter(_OPTION_KEYS[kind]))}`; add that, or remove the line")
    return Attempt(option, estimated, measured, untuned, table.get("failure", ""), table.get("among", 1))


def _times(table: Mapping[str, Any], names: tuple[str, ...], others: Mapping[str, type], place: str) -> list[float]:
    check_keys({key: value for key, value in table.items() if key not in names}, others, place)
    for name in names:
        if type(time := table.get(name, 0)) not in (int, float) or not 0 <= time < 1e30:
            raise UserError(f"{place}: {name} must be a number of microseconds, not {time!r}")
    return [table.get(name, 0) / _MICROSECONDS for name in names]


def read_option(table: Mapping[str, Any], place: str) -> Option | None:
    if "schedule" not in table:
        if "config" in table:
            raise UserError(f"{place}: a config belongs to a schedule; name the schedule, or remove the config")
        return table.get("fuse")
    values = {}
    for name, value in table.get("config", {}).items():
        items = value if isinstance(value, list) else [value]
        if not (name.isascii() and name.isidentifier() and all(isinstance(item, int | str) for item in items)):
            raise UserError(f"{place}: config holds whole numbers, text and lists of them, not {name} = {value!r}")
        values[name] = tuple(value) if isinstance(value, list) else value
    return Config(table["schedule"], tuple(sorted(values.items())))
