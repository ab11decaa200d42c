"""What plans and tuning logs share: both are TOML that people read and edit."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sketchfuse.ir.errors import UserError

_KIND_NAMES = {int: "a whole number", bool: "true or false", str: "text in quotes", list: "a list", dict: "a table"}


def read_document(path: Path, what: str, format: int, remedy: str) -> dict[str, Any]:
    """A TOML file of the given format or an earlier one. `what` is "a plan", say, and `remedy` tells how to get one."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text, as {what} must be; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML, as {what} must be: {error}") from error
    if type(document.get("format")) is not int:
        raise UserError(f"{path} has no line `format = {format}`; {remedy}")
    if not 1 <= document["format"] <= format:
        raise UserError(f"{path} has format {document['format']}, but this sketchfuse reads formats 1 to {format}")
    return document


def check_keys(table: Mapping[str, Any], kinds: Mapping[str, type], place: str) -> None:
    for key, value in table.items():
        if key not in kinds:
            raise UserError(f"{place}: unknown key {key!r}; the keys are {', '.join(kinds) or 'none'}")
        if type(value) is not kinds[key]:
            raise UserError(f"{place}: {key} must be {_KIND_NAMES.get(kinds[key], kinds[key].__name__)}, not {value!r}")


def toml_text(value: Any) -> str:
    """On one line. TOML writers would spread a config over a table of its own."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml_text(item)}" for key, item in value.items()) + " }" if value else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_text, value))}]"
    if isinstance(value, str):
        escaped = (
            letter if letter.isprintable() and letter not in '"\\' else f"\\U{ord(letter):08x}" for letter in value
        )
        return f'"{"".join(escaped)}"'
    return json.dumps(value)
