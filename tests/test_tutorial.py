"""The tutorials' commands run as written, with small seeded networks in place of the exported ones."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_models
from c_tools import need, run
from command_line import sketchfuse
from PIL import Image

ROOT = Path(__file__).parents[1]
STAND_IN = """g (uint8[1, 224, 224, 3] picture) => (float[1, 10] probabilities) {
  floats = Cast<to=1>(picture)
  scaled = Div(floats, most)
  pixels = Transpose<perm=[0, 3, 1, 2]>(scaled)
  convolved = Conv<strides=[8, 8]>(pixels, w)
  active = Relu(convolved)
  flat = Flatten(active)
  logits = MatMul(flat, fc)
  probabilities = Softmax(logits)
}"""


def follow(page, monkeypatch, capsys):
    """Runs the page's commands, and gives what each program printed."""
    printed = {}
    for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S):
        for program, *arguments in map(shlex.split, block.replace("\\\n", "").splitlines()):
            if program == "sketchfuse":
                sketchfuse(*arguments)
            elif program == "python":
                monkeypatch.setattr(sys, "argv", arguments)
                runpy.run_path(arguments[0])
                printed[arguments[0]] = capsys.readouterr().out
            else:
                printed[program] = run(program, *arguments)
    return printed


def test_python_and_c_print_the_likeliest_classes(manual, tmp_path, monkeypatch, capsys):
    need("cc")
    shutil.copytree(manual / "examples/resnet", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    weights = {"w": onnx_models.random(4, 3, 3, 3), "fc": onnx_models.random(4 * 28 * 28, 10) / 100}
    model = onnx_models.parse(STAND_IN, most=np.float32(255), **weights)
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), "resnet50.onnx", save_as_external_data=True)
    Path("labels.txt").write_text("".join(f"class {number}, a name\n" for number in range(10)))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 451, 3), np.uint8)).save("photo.jpg")

    printed = follow(manual / "docs/tutorial.md", monkeypatch, capsys)
    with Image.open("picture.ppm") as picture:
        (wanted,) = onnx_models.expected(model, {"picture": np.asarray(picture)[None]})["probabilities"]
    best = np.argsort(-wanted)[:3]
    for program in ("classify.py", "./classify"):
        shares, names = zip(*(line.split("% ") for line in printed[program].splitlines()), strict=True)
        assert list(names) == [f"class {number}, a name" for number in best]
        np.testing.assert_allclose(list(map(float, shares)), 100 * wanted[best], atol=0.06)
    assert "PPM" in run("./classify", "photo.jpg", status=2)


TALKER = """g (int64[1, sequence_length] input_ids, float[1, past_sequence_length, 16] "past_key_values.0.key")
  => (logits, "present.0.key") <int64[1] along = {1}, int64[1] last = {-1}> {
  rows = Gather(table, input_ids)
  "present.0.key" = Concat <axis = 1> ("past_key_values.0.key", rows)
  sum = ReduceSum("present.0.key", along)
  mixed = Sin(sum)
  logits = MatMul(mixed, head)
}"""


def test_python_and_c_stream_the_same_answer(tmp_path, monkeypatch, capsys):
    """Each of the stand-in's tokens depends on all those before it."""
    need("cc")
    shutil.copytree(ROOT / "examples/chat", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # As in tokenizer.json, the characters 266 and 288 stand for a line break and a space.
    letters = sorted(set("user assistant What is the capital of France?") - {" "})
    pieces = ["<|im_start|>", "<|im_end|>", "\u010a", "\u0120", *letters, "is", "\u0120is", "an", "at", "ant", "it"]
    Path("tokenizer.json").write_text(json.dumps({"model": {"vocab": {piece: at for at, piece in enumerate(pieces)}}}))
    table, head = onnx_models.random(len(pieces), 16), onnx_models.random(16, len(pieces))
    onnx.save(onnx_models.parse(TALKER, table=table, head=head * (np.arange(len(pieces)) > 1)), "smol.onnx")

    printed = follow(ROOT / "docs/chat.md", monkeypatch, capsys)
    prompt = (
        "<|im_start|> u s e r \u010a W h at \u0120is \u0120 t h e \u0120 c a p it a l \u0120 o f \u0120 F r an c e ? "
        "<|im_end|> \u010a <|im_start|> a s s is t ant \u010a"
    )
    tokens = list(map(pieces.index, prompt.split()))
    for _ in range(12):
        tokens.append(2 + int((np.sin(table[tokens].sum(0)) @ head)[2:].argmax()))
    answer = "".join(pieces[token] for token in tokens[-12:]).translate({266: "\n", 288: " "})
    assert printed["chat.py"].startswith(answer)
    assert printed["./chat"] == printed["chat.py"]
