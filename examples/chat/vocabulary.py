"""Writes vocabulary.txt from tokenizer.json: a line for each token, with its bytes in hexadecimal."""

import json
from pathlib import Path

# The file spells a printable byte as the character of that number, and the others as the characters from 256 on.
printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
others = [byte for byte in range(256) if byte not in printable]
bytes_of = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}

numbers = json.loads(Path("tokenizer.json").read_bytes())["model"]["vocab"]
lines = (bytes(map(bytes_of.get, token)).hex() + "\n" for token in sorted(numbers, key=numbers.get))
Path("vocabulary.txt").write_text("".join(lines), encoding="ascii")
