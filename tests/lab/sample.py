#!/usr/bin/env python3
"""Writes samples/llama-3.1-8b-Q4_K_M.gguf: the lab's 8B model without its tokenizer and its weights."""

from pathlib import Path

from builder import header
from models import MODELS

NAME = "llama-3.1-8b-Q4_K_M"

if __name__ == "__main__":
    model = MODELS[NAME]()
    raw, _ = header(model.meta | {"general.name": NAME}, model.tensors)
    (Path(__file__).parents[2] / f"samples/{NAME}.gguf").write_bytes(raw)
