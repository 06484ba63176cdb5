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
    "qwen2.5-1.5b-Q8_0": lambda: dense("qwen2", bias=True, tied=True, quant=Q8_0, layers=28, embd=1536, ff=8960, heads=12, kv=2, head=128, vocab=151936, ctx=32768),
    "qwen2.5-14b-Q4_K_M": lambda: dense("qwen2", bias=True, layers=48, embd=5120, ff=13824, heads=40, kv=8, head=128, vocab=152064, ctx=131072),
    "codestral-22b-Q4_K_M": lambda: dense("llama", layers=56, embd=6144, ff=16384, heads=48, kv=8, head=128, vocab=32768, ctx=32768),
    "gemma-3-middle-Q4_K_M": lambda: gemma("gemma3", 1024, layers=42, embd=3072, ff=12288, heads=12, kv=6, head=256, vocab=262208, ctx=131072),
    "qwen3-moe-24-heads-Q4_K_M": lambda: qwen3_moe(64, 1024, layers=36, embd=3072, ff=8192, heads=24, kv=4, head=128, vocab=151936, ctx=262144),
    "latent-16-heads-Q4_K_M": lambda: latent(96, 1280, layers=36, embd=2560, ff=10240, heads=16, kv=1, head=128, vocab=129280, ctx=131072),
    "qwen3.5-14b-mtp-Q4_K_M": lambda: qwen35(32, mtp=1, layers=45, embd=4608, ff=14336, heads=16, kv=4, head=256, vocab=248320, ctx=262144),
    "qwen3.5-few-experts-mtp-Q4_K_M": lambda: qwen35(32, 128, mtp=1, layers=37, embd=3584, ff=1024, heads=16, kv=2, head=256, vocab=248320, ctx=262144),
    "gemma-4-18b-Q4_K_M": lambda: gemma4(1024, layers=54, embd=4096, ff=16384, heads=16, kv=[8, 8, 8, 8, 8, 2] * 9, head=512, vocab=262144, ctx=262144, tied=True),
    "mmproj-qwen3.5-14b-F16": lambda: qwen_projector("qwen3vl_merger", 26, 1280, 5120, 16, 4608),
}
# fmt: on

if __name__ == "__main__":
    write_all(Path(sys.argv[1]), MODELS, merges=1)
