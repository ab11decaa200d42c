"""Draws the speed ratios of `benchmarks.compare --json` files as one bar chart."""

import json
from pathlib import Path

import click
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure


@click.command(help=__doc__)
@click.argument("reports", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-o", "output", required=True, type=click.Path(path_type=Path), help="An .svg or .png file.")
def main(reports, output):
    runs = [json.loads(path.read_text()) for path in reports]
    models = [result["model"] for result in runs[0]["models"]]
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(runs)
    for number, run in enumerate(runs):
        ratios = {result["model"]: result["speed_ratio"] for result in run["models"]}
        places = np.arange(len(models)) + (number - (len(runs) - 1) / 2) * height
        label = f"batch {run['batch']}, {run['threads']} thread{'s' * (run['threads'] > 1)}"
        axes.barh(places, [ratios[model] for model in models], height, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(models)), models)
    axes.invert_yaxis()
    axes.set(xlabel="speed ratio: the faster of ONNX Runtime and OpenVINO over sketchfuse", title=runs[0]["hardware"])
    figure.legend(loc="outside lower center", ncols=len(runs))
    # Text stays text and nothing is random, so that the file is small and changes only with the figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "sketchfuse"}):
        figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main()
