"""Reads stored plans, to compare them."""

import tomllib

from command_line import written


def sketches(plan):
    return sorted(tomllib.loads(plan.read_text("utf-8"))["sketch"], key=lambda sketch: sketch["components"])


def without_schedules(plan, path):
    """Writes a plan of the same format and the same kernels, whose schedules a tuning log may choose."""
    document = tomllib.loads(plan.read_text("utf-8"))
    groups = "".join(f"[[sketch]]\ncomponents = {sketch['components']}\n" for sketch in document["sketch"])
    return written(path, f"format = {document['format']}\n{groups}")
