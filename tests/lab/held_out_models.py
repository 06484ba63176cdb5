"""Writes shapes that no formula was fitted to. Once one is, it moves to another file and a new one takes its place.

Usage: held_out_models.py FOLDER
"""

import sys
from collections.abc import Callable
from pathlib import Path

from builder import Q8_0, Model
from current_models import gemma4, qwen35
from models import dense, gemma, write_all
from side_models import qwen_projector
from wider_models import latent, qwen3_moe

# fmt: off
MODELS: dict[str, Callable[[], Model]] = {
    "qwen3-8b-Q8_0": lambda: dense("qwen3", qk_norm=True, quant=Q8_0, layers=36, embd=4096, ff=12288, heads=32, kv=8, head=128, vocab=151936, ctx=40960),
    "yi-34b-Q4_K_M": lambda: dense("llama", layers=60, embd=7168, ff=20480, heads=56, kv=8, head=128, vocab=64000, ctx=200000),
    "gemma-2-27b-Q4_K_M": lambda: gemma("gemma2", 4096, layers=46, embd=4608, ff=36864, heads=32, kv=16, head=128, vocab=256000, ctx=8192),
    "qwen3-coder-480b-Q4_K_M": lambda: qwen3_moe(160, 2560, layers=62, embd=6144, ff=8192, heads=96, kv=8, head=128, vocab=151936, ctx=262144),
    "latent-64-heads-Q4_K_M": lambda: latent(192, 2048, layers=32, embd=7168, ff=18432, heads=64, kv=1, head=128, vocab=163840, ctx=131072),
    "qwen3.5-2b-mtp-Q8_0": lambda: qwen35(16, mtp=1, tied=True, quant=Q8_0, layers=25, embd=2048, ff=6144, heads=8, kv=2, head=256, vocab=248320, ctx=262144),
    "qwen3.5-397b-a17b-mtp-Q4_K_M": lambda: qwen35(64, 512, mtp=1, layers=61, embd=4096, ff=1024, heads=32, kv=2, head=256, vocab=248320, ctx=262144),
    "gemma-4-narrow-experts-Q4_K_M": lambda: gemma4(1024, experts=64, layers=24, embd=2048, ff=1536, heads=16, kv=[4, 4, 4, 4, 4, 2] * 4, head=512, vocab=262144, ctx=131072, tied=True),
    "qwen2.5-3b-Q4_K_M": lambda: dense("qwen2", bias=True, tied=True, layers=36, embd=2048, ff=11008, heads=16, kv=2, head=128, vocab=151936, ctx=128000),
    "mmproj-qwen3.5-2b-F16": lambda: qwen_projector("qwen3vl_merger", 24, 1024, 4096, 16, 2048),
}
# fmt: on

if __name__ == "__main__":
    write_all(Path(sys.argv[1]), MODELS, merges=1)
