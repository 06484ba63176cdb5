"""Writes shapes that no formula was fitted to. Once one is, it moves to another file and a new one takes its place.

Usage: held_out_models.py FOLDER
"""

import sys
from collections.abc import Callable
from pathlib import Path

from builder import Q8_0, Model
from current_models import gemma4, qwen35
from models import dense, gemma, write_all
from more_models import mamba2_mixer
from side_models import gemma4_projector


def qwen3_235b() -> Model:
    m = Model("qwen3moe", layers=94, embd=4096, ff=12288, heads=64, kv=4, head=128, vocab=151936, ctx=262144)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        m.attention(i, qk_norm=True)
        m.experts(i, 128, 8, 1536)
    return m


def olmoe_7b() -> Model:
    m = Model("olmoe", layers=16, embd=2048, ff=1024, heads=16, kv=16, head=128, vocab=50304, ctx=65536, quant=Q8_0)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm", "attn_q_norm", "attn_k_norm")
        m.attention(i)
        m.experts(i, 64, 8, m.ff)
    return m


def granite_h_small() -> Model:
    kv = [8 * (i % 10 == 5) for i in range(40)]
    m = Model(
        "granitehybrid", layers=40, embd=4096, ff=768, heads=32, kv=kv, head=128, vocab=100352, ctx=131072, tied=True
    )
    m.set(expert_shared_feed_forward_length=1536, logit_scale=16.0, residual_scale=0.22)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        if kv[i]:
            m.attention(i)
        else:
            mamba2_mixer(m, i, 8192, 1, 128)
        m.experts(i, 72, 10, m.ff)
        m.mlp(i, 1536, "_shexp")
    return m


def latent_32_heads() -> Model:
    """DeepSeek V3's blocks, at half their width."""
    m = Model("deepseek2", layers=30, embd=3584, ff=9216, heads=32, kv=1, head=128, vocab=129280, ctx=163840)
    m.set(attention__key_length=576, attention__value_length=512, attention__key_length_mla=192)
    m.set(attention__value_length_mla=128, attention__kv_lora_rank=512, attention__q_lora_rank=1536)
    m.set(rope__dimension_count=64, leading_dense_block_count=3, expert_shared_count=1, expert_gating_func=2)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        m.norms(i, "attn_q_a_norm", size=1536)
        m.norms(i, "attn_kv_a_norm", size=512)
        m.weight(i, "attn_q_a", m.embd, 1536)
        m.weight(i, "attn_q_b", 1536, m.heads * 192)
        m.weight(i, "attn_kv_a_mqa", m.embd, 576)
        m.weight(i, "attn_k_b", 128, 512, m.heads)
        m.weight(i, "attn_v_b", 512, 128, m.heads)
        m.weight(i, "attn_output", m.heads * 128, m.embd)
        if i < 3:
            m.mlp(i)
        else:
            m.experts(i, 128, 8, 1024)
            m.add(f"blk.{i}.exp_probs_b.bias", 128)
            m.mlp(i, 1024, "_shexp")
    return m


# fmt: off
MODELS: dict[str, Callable[[], Model]] = {
    "qwen3-235b-a22b-Q4_K_M": qwen3_235b,
    "olmoe-7b-Q8_0": olmoe_7b,
    "granite-4.0-h-small-Q4_K_M": granite_h_small,
    "latent-32-heads-Q4_K_M": latent_32_heads,
    "qwen2.5-32b-Q4_K_M": lambda: dense("qwen2", bias=True, layers=64, embd=5120, ff=27648, heads=40, kv=8, head=128, vocab=152064, ctx=131072),
    "llama-3.2-3b-Q4_K_M": lambda: dense("llama", tied=True, layers=28, embd=3072, ff=8192, heads=24, kv=8, head=128, vocab=128256, ctx=131072),
    "gemma-3-4b-Q8_0": lambda: gemma("gemma3", 1024, quant=Q8_0, layers=34, embd=2560, ff=10240, heads=8, kv=4, head=256, vocab=262208, ctx=131072),
    "qwen3.5-4b-mtp-Q4_K_M": lambda: qwen35(32, mtp=1, tied=True, layers=33, embd=2560, ff=9216, heads=16, kv=4, head=256, vocab=248320, ctx=262144),
    "gemma-4-12b-Q4_K_M": lambda: gemma4(1024, layers=48, embd=3840, ff=15360, heads=16, kv=[8, 8, 8, 8, 8, 2] * 8, head=512, vocab=262144, ctx=262144, tied=True),
    "mmproj-gemma-4-12b-F16": lambda: gemma4_projector(24, 1024, 4096, 3840),
}
# fmt: on

if __name__ == "__main__":
    write_all(Path(sys.argv[1]), MODELS, merges=1)
