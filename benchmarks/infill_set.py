"""Write gaps to fill, with their true text, as a file for `denoised tune`.

    python -m benchmarks.infill_set gaps.jsonl

The text is the Python language reference that ships with the interpreter. Each gap is whole words
of its prose, and no two rows overlap.
"""

import argparse
import json
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

SIDE = 12  # words on each side of a gap


def passages():
    """Runs of plain prose, without code, tables or the paragraphs that topics repeat."""
    paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
    length = 2 * SIDE + 8
    for paragraph in paragraphs:
        words = paragraph.split()
        for start in range(0, len(words) - length + 1, length):
            passage = words[start : start + length]
            if sum(bool(re.fullmatch(r"[A-Za-z]+[,.]?", word)) for word in passage) >= length - 3:
                yield passage


def rows(tokenizer, gap):
    for words in passages():
        for stop in range(SIDE + 1, len(words) - SIDE + 1):
            expected = " ".join(words[SIDE:stop])
            if len(tokenizer.encode(f" {expected}", add_special_tokens=False)) == gap:
                params = {"suffix": " " + " ".join(words[stop : stop + SIDE]), "max_tokens": gap}
                prompt = " ".join(words[:SIDE])
                yield {"prompt": prompt, "expected": expected, "sampling_params": params}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="answerdotai/ModernBERT-base", help="for its tokenizer")
    parser.add_argument("--gap", type=int, default=4, help="in tokens")
    args = parser.parse_args()
    found = list(rows(AutoTokenizer.from_pretrained(args.model), args.gap))
    random.Random(0).shuffle(found)
    args.output.write_text("".join(json.dumps(row) + "\n" for row in found))
    print(f"{args.output} has {len(found)} rows.")


if __name__ == "__main__":
    main()
