"""Writes the shapes of models that only recent builds can load: Qwen3.6 with its MTP block, and Gemma 4.

Usage: current_models.py FOLDER
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

from builder import F32, Q8_0, Model, Shape
from models import write_all


def qwen35(value_heads: int, experts: int = 0, mtp: int = 0, **shape: Unpack[Shape]) -> Model:
    """Three recurrent blocks to one of attention. `layers` includes the `mtp` blocks that predict ahead."""
    m = Model("qwen35moe" if experts else "qwen35", **shape)
    inner = 128 * value_heads
    m.set(ssm__conv_kernel=4, ssm__state_size=128, ssm__group_count=16, ssm__time_step_rank=value_heads)
    m.set(ssm__inner_size=inner, rope__dimension_count=64, rope__dimension_sections=[11, 11, 10, 0])
    m.set(attention__key_length=m.head, attention__value_length=m.head, full_attention_interval=4)
    if mtp:
        m.set(nextn_predict_layers=mtp)
    for i in range(m.layers):
        predicts = i >= m.layers - mtp
        m.norms(i, "attn_norm", "post_attention_norm")
        if predicts or i % 4 == 3:
            m.attention(i, qk_norm=True, gated=True)
        else:
            m.weight(i, "attn_qkv", m.embd, 4096 + inner)
            m.weight(i, "attn_gate", m.embd, inner)
            m.weight(i, "ssm_conv1d", 4, 4096 + inner, type=F32)
            m.weight(i, "ssm_norm", 128)
            m.weight(i, "ssm_out", inner, m.embd)
            for name in ("ssm_alpha", "ssm_beta"):
                m.weight(i, name, m.embd, value_heads)
            for name in ("ssm_dt.bias", "ssm_a"):
                m.add(f"blk.{i}.{name}", value_heads)
        if experts:
            m.set(expert_shared_feed_forward_length=m.ff)
            m.experts(i, experts, 8, m.ff)
            m.weight(i, "ffn_gate_inp_shexp", m.embd)
        m.mlp(i, suffix="_shexp" if experts else "")
        if predicts:
            m.weight(i, "nextn.eh_proj", 2 * m.embd, m.embd)
            m.norms(i, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    return m


def gemma4(window: int, shared: int = 0, per_block: int = 0, experts: int = 0, **shape: Unpack[Shape]) -> Model:
    m = Model("gemma4", **shape)
    windowed = [i % 6 != 5 for i in range(m.layers)]
    m.set(attention__sliding_window=window, attention__sliding_window_pattern=windowed)
    m.set(attention__key_length_swa=256, attention__value_length_swa=256, attention__shared_kv_layers=shared)
    m.set(embedding_length_per_layer_input=per_block, rope__dimension_count=512, rope__dimension_count_swa=256)
    m.add("rope_freqs.weight", 256)
    if per_block:
        m.add("per_layer_token_embd.weight", per_block * m.layers, m.vocab)
        m.add("per_layer_model_proj.weight", m.embd, per_block * m.layers)
        m.add("per_layer_proj_norm.weight", per_block)
    for i in range(m.layers):
        m.head = 256 if windowed[i] else 512
        m.norms(i, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        m.attention(i, qk_norm=True)
        m.mlp(i)
        if per_block:
            m.weight(i, "inp_gate", m.embd, per_block)
            m.weight(i, "proj", per_block, m.embd)
            m.norms(i, "post_norm")
        if experts:
            m.experts(i, experts, 8, 704)
            m.add(f"blk.{i}.ffn_gate_inp.scale", m.embd)
            m.norms(i, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    return m


# fmt: off
MODELS: dict[str, Callable[[], Model]] = {
    "qwen3.6-27b-mtp-Q4_K_M": lambda: qwen35(48, mtp=1, layers=65, embd=5120, ff=17408, heads=24, kv=4, head=256, vocab=248320, ctx=262144),
    "qwen3.6-35b-a3b-mtp-Q4_K_M": lambda: qwen35(32, 256, mtp=1, layers=41, embd=2048, ff=512, heads=16, kv=2, head=256, vocab=248320, ctx=262144),
    "qwen3.5-35b-a3b-Q8_0": lambda: qwen35(32, 256, layers=40, embd=2048, ff=512, heads=16, kv=2, head=256, vocab=248320, ctx=262144, quant=Q8_0),
    "gemma-4-e4b-Q4_K_M": lambda: gemma4(512, shared=18, per_block=256, layers=42, embd=2560, ff=10240, heads=8, kv=2, head=512, vocab=262144, ctx=131072, tied=True),
    "gemma-4-26b-a4b-Q4_K_M": lambda: gemma4(1024, experts=128, layers=30, embd=2816, ff=2112, heads=16, kv=[8, 8, 8, 8, 8, 2] * 5, head=512, vocab=262144, ctx=262144, tied=True),
    "gemma-4-31b-Q4_K_M": lambda: gemma4(1024, layers=60, embd=5376, ff=21504, heads=32, kv=[16, 16, 16, 16, 16, 4] * 10, head=512, vocab=262144, ctx=262144, tied=True),
}
# fmt: on

if __name__ == "__main__":
    write_all(Path(sys.argv[1]), MODELS)
