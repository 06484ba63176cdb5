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
    "qwen3-1.7b-Q8_0": lambda: dense("qwen3", qk_norm=True, tied=True, quant=Q8_0, layers=28, embd=2048, ff=6144, heads=16, kv=8, head=128, vocab=151936, ctx=40960),
    "qwen2.5-72b-Q4_K_M": lambda: dense("qwen2", bias=True, layers=80, embd=8192, ff=29568, heads=64, kv=8, head=128, vocab=152064, ctx=131072),
    "gemma-2-2b-Q4_K_M": lambda: gemma("gemma2", 4096, layers=26, embd=2304, ff=9216, heads=8, kv=4, head=256, vocab=256000, ctx=8192),
    "qwen3-moe-40-heads-Q4_K_M": lambda: qwen3_moe(96, 1280, layers=56, embd=4608, ff=10240, heads=40, kv=4, head=128, vocab=151936, ctx=262144),
    "latent-48-heads-Q4_K_M": lambda: latent(160, 1536, layers=44, embd=5120, ff=12288, heads=48, kv=1, head=128, vocab=102400, ctx=131072),
    "qwen3.5-0.8b-mtp-Q8_0": lambda: qwen35(16, mtp=1, tied=True, quant=Q8_0, layers=25, embd=1024, ff=3584, heads=8, kv=2, head=256, vocab=248320, ctx=262144),
    "qwen3.5-narrow-experts-mtp-Q4_K_M": lambda: qwen35(48, 384, mtp=1, layers=49, embd=2560, ff=768, heads=24, kv=2, head=256, vocab=248320, ctx=262144),
    "gemma-4-wide-experts-Q4_K_M": lambda: gemma4(1024, experts=96, layers=36, embd=3328, ff=2496, heads=16, kv=[8, 8, 8, 8, 8, 2] * 6, head=512, vocab=262144, ctx=262144, tied=True),
    "falcon3-10b-Q4_K_M": lambda: dense("llama", layers=40, embd=3072, ff=23040, heads=12, kv=4, head=256, vocab=131072, ctx=32768),
    "mmproj-qwen3.5-0.8b-F16": lambda: qwen_projector("qwen3vl_merger", 12, 768, 3072, 12, 1024),
}
# fmt: on

if __name__ == "__main__":
    write_all(Path(sys.argv[1]), MODELS, merges=1)
