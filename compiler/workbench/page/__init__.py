"""A report as one HTML page that needs no network."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

from .folding import representatives
from .layout import lay_out


def render_page(report: dict[str, Any], sources: Mapping[str, str]) -> str:
    """`sources` holds each kernel's generated code by the kernel's name."""
    numbers = {text: number for number, text in enumerate(dict.fromkeys(sources.values()))}
    shared = {"texts": list(numbers), "numbers": {name: numbers[text] for name, text in sources.items()}}
    folder = resources.files(__name__)
    script, style, page = (folder.joinpath(name).read_text("utf-8") for name in ("page.js", "page.css", "page.html"))
    # The report is only data to the script, which writes it as text. With no "<", it cannot end its element.
    data = json.dumps({"report": report, **_drawings(report), "sources": shared}).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(page).substitute(script=script, style=style, data=data, digest=digest)


def _drawings(report: dict[str, Any]) -> dict[str, Any]:
    """The model with its layers folded and without, and the inside of each kernel."""
    boxes, links = _kernel_graph(report)
    kinds = [
        (box["role"], box["title"]) if box["role"] in ("kernel", "concat") else number
        for number, box in enumerate(boxes)
    ]
    return {
        "boxes": boxes,
        "folded": _drawing(representatives(kinds), links),
        "whole": _drawing(range(len(boxes)), links),
        "insides": list(map(_inside, report["sketches"])),
    }


def _kernel_graph(report: dict[str, Any]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A box for each input, kernel, concatenation and output, after all that it reads; and the tensors between."""
    boxes: list[dict[str, Any]] = []
    links: list[dict[str, Any]] = []
    # The boxes' numbers, by whether each is a kernel and by its name. A tensor may have a kernel's name.
    places: dict[tuple[bool, str], int] = {}

    def key(read: dict[str, Any]) -> tuple[bool, str]:
        return read["writer"] is not None, read["writer"] or read["tensor"]

    def add(box: dict[str, Any], reads: Sequence[dict[str, Any]] = (), returns: Sequence[str] = ()) -> None:
        places[box["role"] == "kernel", box["name"]] = own = len(boxes)
        boxes.append(box)
        links.extend(read | {"ends": (places[key(read)], own)} for read in reads)
        for name in returns:
            links.append({"tensor": name, "type": report["outputs"][name], "ends": (own, len(boxes))})
            boxes.append({"role": "output", "title": "output", "name": name, "type": report["outputs"][name]})

    for name, type in report["inputs"].items():
        add({"role": "input", "title": "input", "name": name, "type": type})
    waiting = report["concatenations"]
    for number, sketch in enumerate(report["sketches"]):
        box = {"role": "kernel", "title": sketch["title"], "name": sketch["name"], "sketch": number}
        add(box, sketch["reads"], sketch["returns"])
        for joined in waiting:
            if all(key(read) in places for read in joined["reads"]):
                box = {"role": "concat", "title": "concat", "name": joined["result"], "type": joined["type"]}
                add(box, joined["reads"], joined["returns"])
        waiting = [joined for joined in waiting if (False, joined["result"]) not in places]
    return boxes, links


def _drawing(stand_ins: Sequence[int], links: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Only the boxes that stand for themselves are drawn. A link from one repeat of a layer to the next is left out."""
    shown = {box: number for number, box in enumerate(sorted(set(stand_ins)))}
    lines: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for link in links:
        start, end = link["ends"]
        source, reader = shown[stand_ins[start]], shown[stand_ins[end]]
        is_between_repeats = start - stand_ins[start] < end - stand_ins[end]
        if source < reader and not (is_between_repeats and (source, reader) not in lines):
            lines.setdefault((source, reader), []).append(link)
    places, routes = lay_out(len(shown), lines)
    return {
        "stand_ins": list(stand_ins),
        "places": dict(zip(shown, places, strict=True)),
        "lines": [
            {"route": [places[ends[0]], *routes[ends], places[ends[1]]], "links": own} for ends, own in lines.items()
        ],
    }


def _inside(sketch: dict[str, Any]) -> dict[str, Any]:
    numbers: dict[str, int] = {}
    edges: dict[tuple[int, int], None] = {}
    for number, component in enumerate(sketch["components"]):
        edges |= {(numbers[operand], number): None for operand in component["operands"] if operand in numbers}
        numbers[component["result"]] = number
    places, routes = lay_out(len(sketch["components"]), edges)
    return {"places": places, "routes": [[places[ends[0]], *routes[ends], places[ends[1]]] for ends in edges]}
