"""The text: the source of Python's standard library, about 4 MB that every worker already has.

It is copyright the Python Software Foundation and others, under the PSF License Agreement:
https://docs.python.org/3/license.html
"""

import json
import random
import sysconfig
from pathlib import Path

import torch

VOCABULARY = 128  # A token is an ASCII character.
PADDING = 0
SHARDS = 48


def write_shards(folder):
    """Deals the shuffled passages into files of JSON lines. Returns those to train on, and one held out."""
    passages = []
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = module.read_text(encoding="ascii", errors="ignore").replace("    ", "\t")
        passages += [passage + "\n\n" for passage in text.split("\n\n")]
    random.Random(0).shuffle(passages)
    Path(folder).mkdir(exist_ok=True)
    paths = [Path(folder, f"{number:02}.jsonl") for number in range(SHARDS)]
    for number, path in enumerate(paths):
        path.write_text("".join(json.dumps(passage) + "\n" for passage in passages[number::SHARDS]))
    return paths[1:], paths[:1]


def read_windows(path, context):
    """Yields each passage in windows of `context` tokens and the one after. Its last window is padded."""
    with open(path) as lines:
        for line in lines:
            tokens = encode(json.loads(line))
            for start in range(0, len(tokens) - 1, context):
                window = tokens[start : start + context + 1]
                yield torch.tensor(window + [PADDING] * (context + 1 - len(window)))


def encode(text):
    return list(text.encode("ascii"))


def decode(tokens):
    return bytes(tokens).decode("ascii")
