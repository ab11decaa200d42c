"""The blocks as a benchmark. No test here judges a time."""

from click.testing import CliRunner

from benchmarks import blocks


def rows_of(*arguments):
    result = CliRunner().invoke(blocks.main, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    rows = (line.strip("| ").split(" | ") for line in result.output.splitlines()[2:])
    return {name: cells for name, *cells in rows}


def test_the_default_policy_finds_each_mechanism():
    counts = {"rope_only": 1, "attention_op_causal": 1, "decode_gqa": 1, "decode_append": 2, "logsoftmax_xent": 2}
    rows = rows_of("kernels", *counts)
    assert {name: int(cells[0]) for name, cells in rows.items()} == counts | {"all": sum(counts.values())}


def test_a_block_agrees_with_onnx_runtime():
    assert max(map(float, rows_of("agree", "lstm_cell")["lstm_cell"])) < 1e-5
