"""Measures what each policy, and each kind of fusion, gains on the benchmark models."""

from pathlib import Path

import click

from sketchfuse.compiler.driver.options import Options
from sketchfuse.compiler.fusion.kinds import MERGES
from sketchfuse.compiler.workbench.ablation import ablate, write_csv

from . import suite

POLICIES = {name: {"fusion": name} for name in ("cost", "most", "acl", "none")}
MECHANISMS = ("index-maps", "concat", "hoist-selections", "fold-diagonals", "masks", "thin", "splits", "layouts")
KINDS = {f"no {kind}": {"disable": kind} for kind in (*MERGES, *MECHANISMS)}


def report(models, variants, target, threads, rounds, csv_path):
    """`models` gives each one's name, file and input shapes."""
    placement = {"threads": threads} if target == "cpu" else {}
    click.echo("Time over that of `cost`, with the kernel count. A dash marks the same package as `cost`.\n")
    click.echo(f"| model | {' | '.join(variants)} |\n|:--{'|--:' * len(variants)}|")
    rows = []
    for name, path, shapes in models:
        options = {label: Options(target=target, shapes=shapes, **each) for label, each in variants.items()}
        ablation = ablate(path, options, rounds, **placement)
        first, *others = ablation.rows
        cells = (
            "-" if row["same_package_as"] == "cost" else f"{row['relative_time']:.2f} ({row['kernels']})"
            for row in others
        )
        click.echo(f"| {name} | {first['median_ms']:.2f} ms ({first['kernels']}) | {' | '.join(cells)} |")
        if ablation.warning:
            click.echo(ablation.warning, err=True)
        rows += ablation.rows
        if csv_path:
            write_csv(csv_path, rows)


@click.command(help=__doc__)
@suite.models_argument
@suite.batch_option
@click.option("--target", default="cpu", type=click.Choice(["cpu", "opencl"]), show_default=True)
@click.option("--threads", default=2, type=click.IntRange(1), show_default=True, help="On a CPU.")
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True)
@click.option("--policies-only", is_flag=True, help="Leave out the kinds of fusion.")
@click.option("--csv", "csv_path", type=click.Path(path_type=Path), help="Write every figure here too.")
def main(models, batch, target, threads, rounds, policies_only, csv_path):
    cases = (suite.case(name, batch) for name in suite.names_of(models))
    variants = POLICIES if policies_only else POLICIES | KINDS
    report(((case.name, case.path, case.shapes) for case in cases), variants, target, threads, rounds, csv_path)


if __name__ == "__main__":
    main()
