"""Writes further shapes for the current build: shared experts, wide latent attention and other sizes of hybrids.

Usage: wider_models.py FOLDER
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

from builder import Q8_0, Model, Shape
from current_models import gemma4, qwen35
from models import dense, gemma, write_all
from more_models import mamba2_mixer
from side_models import gemma4_projector, qwen_projector


def olmo_3_32b() -> Model:
    m = Model("olmo2", layers=64, embd=5120, ff=27648, heads=40, kv=8, head=128, vocab=100278, ctx=65536)
    m.set(attention__sliding_window=4096)
    for i in range(m.layers):
        m.attention(i)
        m.norms(i, "attn_q_norm", "post_attention_norm", "post_ffw_norm")
        m.norms(i, "attn_k_norm", size=1024)
        m.mlp(i)
    return m


def glm_4_32b() -> Model:
    m = Model("glm4", layers=61, embd=6144, ff=23040, heads=48, kv=2, head=128, vocab=151552, ctx=32768)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm")
        m.attention(i)
        m.weight(i, "ffn_up", m.embd, 2 * m.ff)
        m.weight(i, "ffn_down", m.ff, m.embd, type=m.mixed(i))
    return m


def qwen1_5_moe() -> Model:
    m = Model("qwen2moe", layers=24, embd=2048, ff=5632, heads=16, kv=16, head=128, vocab=151936, ctx=32768)
    m.set(expert_shared_feed_forward_length=m.ff)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm", "ffn_gate_inp_shexp")
        m.attention(i, bias=True)
        m.experts(i, 60, 4, 1408)
        m.mlp(i, suffix="_shexp")
    return m


def minimax_m2() -> Model:
    m = Model("minimax-m2", layers=62, embd=3072, ff=1536, heads=48, kv=8, head=128, vocab=200064, ctx=196608)
    m.set(expert_gating_func=2, rope__dimension_count=64)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        m.attention(i)
        m.norms(i, "attn_q_norm", size=48 * 128)
        m.norms(i, "attn_k_norm", size=8 * 128)
        m.experts(i, 256, 8, m.ff)
        m.add(f"blk.{i}.exp_probs_b.bias", 256)
    return m


def glm_4_7_flash() -> Model:
    m = Model("deepseek2", layers=47, embd=2048, ff=10240, heads=20, kv=1, head=128, vocab=154880, ctx=202752)
    m.set(attention__key_length=576, attention__value_length=512, attention__key_length_mla=256)
    m.set(attention__value_length_mla=256, attention__kv_lora_rank=512, attention__q_lora_rank=768)
    m.set(rope__dimension_count=64, leading_dense_block_count=1, expert_shared_count=1, expert_gating_func=2)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        m.norms(i, "attn_q_a_norm", size=768)
        m.norms(i, "attn_kv_a_norm", size=512)
        m.weight(i, "attn_q_a", m.embd, 768)
        m.weight(i, "attn_q_b", 768, 20 * 256)
        m.weight(i, "attn_kv_a_mqa", m.embd, 576)
        m.weight(i, "attn_k_b", 192, 512, 20)
        m.weight(i, "attn_v_b", 512, 256, 20)
        m.weight(i, "attn_output", 20 * 256, m.embd)
        if i == 0:
            m.mlp(i)
        else:
            m.experts(i, 64, 4, 1536)
            m.add(f"blk.{i}.exp_probs_b.bias", 64)
            m.mlp(i, 1536, "_shexp")
    return m


def qwen3_moe(experts: int, width: int, **shape: Unpack[Shape]) -> Model:
    m = Model("qwen3moe", **shape)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        m.attention(i, qk_norm=True)
        m.experts(i, experts, 8, width)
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


def latent(experts: int, width: int, **shape: Unpack[Shape]) -> Model:
    """Blocks like DeepSeek V3's."""
    m = Model("deepseek2", **shape)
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
            m.experts(i, experts, 8, width)
            m.add(f"blk.{i}.exp_probs_b.bias", experts)
            m.mlp(i, width, "_shexp")
    return m


# fmt: off
MODELS: dict[str, Callable[[], Model]] = {
    "olmo-3-32b-Q4_K_M": olmo_3_32b,
    "glm-4-32b-Q4_K_M": glm_4_32b,
    "qwen1.5-moe-a2.7b-Q4_K_M": qwen1_5_moe,
    "minimax-m2-Q4_K_M": minimax_m2,
    "glm-4.7-flash-Q4_K_M": glm_4_7_flash,
    "mistral-nemo-12b-Q8_0": lambda: dense("llama", quant=Q8_0, layers=40, embd=5120, ff=14336, heads=32, kv=8, head=128, vocab=131072, ctx=131072),
    "qwen3.5-9b-mtp-Q4_K_M": lambda: qwen35(32, mtp=1, layers=33, embd=4096, ff=12288, heads=16, kv=4, head=256, vocab=248320, ctx=262144),
    "qwen3.5-122b-a10b-mtp-Q4_K_M": lambda: qwen35(64, 256, mtp=1, layers=49, embd=3072, ff=1024, heads=32, kv=2, head=256, vocab=248320, ctx=262144),
    "gemma-4-e2b-Q4_K_M": lambda: gemma4(512, shared=18, per_block=256, layers=36, embd=1536, ff=6144, heads=8, kv=1, head=512, vocab=262144, ctx=131072, tied=True),
    "mmproj-qwen3.5-9b-F16": lambda: qwen_projector("qwen3vl_merger", 24, 1024, 4096, 16, 4096),
    "qwen3-235b-a22b-Q4_K_M": lambda: qwen3_moe(128, 1536, layers=94, embd=4096, ff=12288, heads=64, kv=4, head=128, vocab=151936, ctx=262144),
    "olmoe-7b-Q8_0": olmoe_7b,
    "granite-4.0-h-small-Q4_K_M": granite_h_small,
    "latent-32-heads-Q4_K_M": lambda: latent(128, 1024, layers=30, embd=3584, ff=9216, heads=32, kv=1, head=128, vocab=129280, ctx=163840),
    "qwen2.5-32b-Q4_K_M": lambda: dense("qwen2", bias=True, layers=64, embd=5120, ff=27648, heads=40, kv=8, head=128, vocab=152064, ctx=131072),
    "llama-3.2-3b-Q4_K_M": lambda: dense("llama", tied=True, layers=28, embd=3072, ff=8192, heads=24, kv=8, head=128, vocab=128256, ctx=131072),
    "gemma-3-4b-Q8_0": lambda: gemma("gemma3", 1024, quant=Q8_0, layers=34, embd=2560, ff=10240, heads=8, kv=4, head=256, vocab=262208, ctx=131072),
    "qwen3.5-4b-mtp-Q4_K_M": lambda: qwen35(32, mtp=1, tied=True, layers=33, embd=2560, ff=9216, heads=16, kv=4, head=256, vocab=248320, ctx=262144),
    "gemma-4-12b-Q4_K_M": lambda: gemma4(1024, layers=48, embd=3840, ff=15360, heads=16, kv=[8, 8, 8, 8, 8, 2] * 8, head=512, vocab=262144, ctx=262144, tied=True),
    "mmproj-gemma-4-12b-F16": lambda: gemma4_projector(24, 1024, 4096, 3840),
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
