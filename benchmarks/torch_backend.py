"""Times `torch.compile(backend="sketchfuse")` beside Inductor with `freezing`, and eager PyTorch.

The models are transformers' own, at their default sizes unless a name says otherwise, with seeded weights, at batch 1.
The speed ratio is the faster peer's median time over ours, in alternating rounds. The error is relative L2, against
eager PyTorch.
"""

import copy
import statistics
import time
from functools import partial

import click

from sketchfuse.compiler.workbench.timing import time_alternately, versions
from sketchfuse.runtime.observing import hardware

TOLERANCE = 1e-4
TOKENS, PIXELS = 128, 224

MINI_LM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
SMOL_LM = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
MODELS = {
    "resnet-50": ("resnet", {}),
    # With the default spread of weights, its activations vanish within a few layers.
    "mobilenet-v2": ("mobilenet_v2", {"initializer_range": 0.2}),
    "convnext-t": ("convnext", {}),
    "vit-small": ("vit", {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}),
    "minilm": ("bert", MINI_LM),
    "distilbert": ("distilbert", {}),
    "distilgpt2": ("gpt2", {"n_layer": 6, "use_cache": False}),
    "llama-8-layers": ("llama", {**SMOL_LM, "num_hidden_layers": 8, "use_cache": False}),
}


def model_and_inputs(name):
    import torch
    import transformers

    torch.manual_seed(0)
    kind, settings = MODELS[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(1, 3, PIXELS, PIXELS)}
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def measure(name, peers, rounds):
    import torch

    torch.compiler.reset()
    model, inputs = model_and_inputs(name)
    makers = {
        "sketchfuse": partial(torch.compile, backend="sketchfuse"),
        "inductor": partial(torch.compile, options={"freezing": True}),
        "eager": lambda module: module,
    }
    calls = {entrant: partial(makers[entrant](copy.deepcopy(model)), **inputs) for entrant in ("sketchfuse", *peers)}
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        start = time.perf_counter()
        actual = calls["sketchfuse"]().last_hidden_state
        compile_seconds = time.perf_counter() - start
        wanted = model(**inputs).last_hidden_state
        for call in calls.values():
            call()
        seconds = {entrant: timing.median for entrant, timing in time_alternately(calls, rounds).items()}
    return seconds, float((actual - wanted).double().norm() / wanted.double().norm()), compile_seconds


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--peer", "peers", multiple=True, default=("inductor", "eager"), type=click.Choice(["inductor", "eager"]))
@click.option("--threads", default=2, type=click.IntRange(1), show_default=True)
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True, help="Each has at least 5 calls.")
def main(names, peers, threads, rounds):
    import torch

    torch.set_num_threads(threads)
    click.echo(
        f"{hardware()}, {threads} threads; " + ", ".join(map(" ".join, versions(["torch", "transformers"]).items()))
    )
    click.echo(f"\n| model | ours, ms | {' | '.join(peers)} | speed ratio | error | first call, s |")
    click.echo(f"|:--|{'--:|' * (len(peers) + 4)}")
    ratios, wrong = [], []
    for name in names or MODELS:
        seconds, error, compile_seconds = measure(name, peers, rounds)
        ratios.append(min(seconds[peer] for peer in peers) / seconds["sketchfuse"])
        wrong += [] if error <= TOLERANCE else [name]
        times = " | ".join(f"{median * 1e3:.1f}" for median in seconds.values())
        click.echo(f"| {name} | {times} | {ratios[-1]:.2f} | {error:.0e} | {compile_seconds:.0f} |")
    click.echo(f"\nSpeed ratio, geomean: {statistics.geometric_mean(ratios):.2f}")
    if wrong:
        raise click.ClickException(f"the error is above {TOLERANCE:g} for {', '.join(wrong)}")


if __name__ == "__main__":
    main()
