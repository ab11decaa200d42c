"""A report as one HTML page that needs no network."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

from .layout import lay_out


def render_page(report: dict[str, Any], sources: Mapping[str, str]) -> str:
    """`sources` holds each kernel's generated code by the kernel's name."""
    numbers = {text: number for number, text in enumerate(dict.fromkeys(sources.values()))}
    shared = {"texts": list(numbers), "numbers": {name: numbers[text] for name, text in sources.items()}}
    folder = resources.files(__name__)
    script, style, page = (folder.joinpath(name).read_text("utf-8") for name in ("page.js", "page.css", "page.html"))
    # The report is only data to the script, which writes it as text. With no "<", it cannot end its element.
    data = json.dumps({"report": report, "drawing": _drawing(report), "sources": shared}).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(page).substitute(script=script, style=style, data=data, digest=digest)


def _drawing(report: dict[str, Any]) -> dict[str, Any]:
    """A box for each input, concatenation and component, and a line for each tensor that joins two."""
    boxes: list[dict[str, Any]] = [
        {
            "sketch": None,
            "result": name,
            "operator": "input",
            "operands": [],
            "type": type,
            "nodes": [],
            "memory": "user",
        }
        for name, type in report["inputs"].items()
    ]
    boxes += [{"sketch": None, **each} for each in report["concatenations"]]
    for number, sketch in enumerate(report["sketches"]):
        boxes += [{"sketch": number, **each} for each in sketch["components"]]
    # Several sketches may each hold an index map, so an operand is first looked for in the reader's own.
    # A kernel that packs weights may reuse a name, so only earlier boxes count, except for a concatenation.
    stored = {box["result"]: number for number, box in reversed(list(enumerate(boxes))) if box["memory"] != "virtual"}
    within: dict[tuple[int | None, str], int] = {}
    edges = {}
    for number, box in enumerate(boxes):
        for operand in box["operands"]:
            source = within.get((box["sketch"], operand), stored.get(operand, number))
            if source < number or (source > number and box["sketch"] is None):
                edges[source, number] = operand
        within[box["sketch"], box["result"]] = number
    places, routes = lay_out(len(boxes), edges)
    return {
        "boxes": [box | {"at": place} for box, place in zip(boxes, places, strict=True)],
        "lines": [{"ends": ends, "tensor": tensor, "route": routes[ends]} for ends, tensor in edges.items()],
    }
