"""python chat.py QUESTION: prints the model's answer as it comes."""

import codecs
import re
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

from sketchfuse.runtime import load

LONGEST_RUN, LONGEST_ANSWER = 512, 200
WORD = r"\d|'(?:s|t|re|ve|m|ll|d)| ?[^\W\d_]+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+"

vocabulary = [bytes.fromhex(line) for line in Path("vocabulary.txt").read_text("ascii").split()]
numbers = {piece: number for number, piece in enumerate(vocabulary)}
START, END = numbers[b"<|im_start|>"], numbers[b"<|im_end|>"]


def encode(text):
    """Byte-pair encoding: in each word, the neighbours that make the earliest token are joined first."""
    for word in re.findall(WORD, text):
        pieces = [bytes([byte]) for byte in word.encode()]
        while joins := [(numbers[a + b], at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in numbers]:
            token, at = min(joins)
            pieces[at : at + 2] = [vocabulary[token]]
        yield from (numbers[piece] for piece in pieces if piece in numbers)


prompt = [START, *encode(f"user\n{sys.argv[1]}"), END, *encode("\n"), START, *encode("assistant\n")]
decoder = codecs.getincrementaldecoder("utf-8")("replace")  # A token may end within a character.

with load("smol") as model:
    # The model keeps its cache, so a run is given only the tokens that are new.
    for start in range(0, len(prompt), LONGEST_RUN):
        logits = model.run({"input_ids": np.array([prompt[start : start + LONGEST_RUN]])})["logits"]
    for _ in range(LONGEST_ANSWER):
        if (token := int(logits.argmax())) == END:
            break
        print(decoder.decode(vocabulary[token]), end="", flush=True)
        logits = model.run({"input_ids": np.array([[token]])})["logits"]
print()
