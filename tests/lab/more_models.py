"""Writes a second set of GGUF shapes, chosen to differ from those in models.py: other vocabularies, widths and
head sizes, fused weights, recurrent layers, embedding models and a LoRA adapter.

Usage: more_models.py FOLDER
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

from builder import F16, F32, Q8_0, Model, Shape
from models import dense, gemma, gpt_oss, write_all


def phi(**shape: Unpack[Shape]) -> Model:
    m = Model("phi3", **shape)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        m.weight(i, "attn_qkv", m.embd, (m.heads + 2 * m.kv_heads(i)) * m.head)
        m.weight(i, "attn_output", m.embd, m.embd)
        m.weight(i, "ffn_up", m.embd, 2 * m.ff)
        m.weight(i, "ffn_down", m.ff, m.embd)
    return m


def command_r_7b() -> Model:
    m = Model("cohere2", layers=32, embd=4096, ff=14336, heads=32, kv=8, head=128, vocab=256000, ctx=131072, tied=True)
    m.set(logit_scale=0.25, attention__layer_norm_epsilon=1e-5, attention__sliding_window=4096)
    for i in range(m.layers):
        m.norms(i, "attn_norm")
        m.attention(i)
        m.mlp(i)
    return m


def mixtral() -> Model:
    m = Model("llama", layers=32, embd=4096, ff=14336, heads=32, kv=8, head=128, vocab=32000, ctx=32768)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        m.attention(i)
        m.experts(i, 8, 2, m.ff)
    return m


def glm_air() -> Model:
    m = Model("glm4moe", layers=47, embd=4096, ff=10944, heads=96, kv=8, head=128, vocab=151552, ctx=131072)
    m.set(leading_dense_block_count=1, expert_shared_count=1, expert_weights_scale=1.0, nextn_predict_layers=1)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "post_attention_norm")
        m.attention(i, bias=True)
        if i == 0:
            m.mlp(i)
        else:
            m.experts(i, 128, 8, 1408)
            m.add(f"blk.{i}.exp_probs_b.bias", 128)
            m.mlp(i, 1408, "_shexp")
    m.weight(46, "nextn.eh_proj", 2 * m.embd, m.embd)
    m.norms(46, "nextn.enorm", "nextn.hnorm")
    return m


def mamba_2_8b() -> Model:
    m = Model("mamba", layers=64, embd=2560, ff=0, heads=0, kv=0, head=0, vocab=50280, ctx=1048576, tied=True)
    inner = 2 * m.embd
    m.set(ssm__conv_kernel=4, ssm__state_size=16, ssm__time_step_rank=160, ssm__inner_size=inner)
    for i in range(m.layers):
        m.norms(i, "attn_norm")
        m.weight(i, "ssm_in", m.embd, 2 * inner)
        m.weight(i, "ssm_conv1d", 4, inner, type=F32)
        m.weight(i, "ssm_x", inner, 192)
        m.weight(i, "ssm_dt", 160, inner)
        m.weight(i, "ssm_out", inner, m.embd)
        m.add(f"blk.{i}.ssm_a", 16, inner, type=F32)
        for name in ("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"):
            m.add(f"blk.{i}.{name}", inner)
    return m


def mamba2_mixer(m: Model, i: int, inner: int, groups: int, heads: int) -> None:
    m.set(ssm__conv_kernel=4, ssm__state_size=128, ssm__time_step_rank=heads)
    m.set(ssm__inner_size=inner, ssm__group_count=groups)
    mixed = inner + 2 * groups * 128
    m.weight(i, "ssm_in", m.embd, inner + mixed + heads)
    m.weight(i, "ssm_conv1d", 4, mixed, type=F32)
    m.weight(i, "ssm_norm", inner // groups, groups, type=F32)
    m.weight(i, "ssm_out", inner, m.embd)
    m.add(f"blk.{i}.ssm_conv1d.bias", mixed)
    m.add(f"blk.{i}.ssm_dt.bias", heads)
    for name in ("ssm_a", "ssm_d"):
        m.add(f"blk.{i}.{name}", 1, heads, type=F32)


def granite_h_tiny() -> Model:
    kv = [4 * (i % 10 == 5) for i in range(40)]
    m = Model(
        "granitehybrid", layers=40, embd=1536, ff=512, heads=12, kv=kv, head=128, vocab=100352, ctx=1048576, tied=True
    )
    m.set(expert_shared_feed_forward_length=1024, logit_scale=6.0, residual_scale=0.22)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        if kv[i]:
            m.attention(i)
        else:
            mamba2_mixer(m, i, 3072, 1, 48)
        m.experts(i, 64, 6, 512)
        m.mlp(i, 1024, "_shexp")
    return m


def nemotron_9b() -> Model:
    kv = [8 * (i in (14, 21, 30, 39)) for i in range(56)]
    ff = [15680 * (i % 2 == 1 and not kv[i]) for i in range(56)]
    m = Model("nemotron_h", layers=56, embd=4480, ff=0, heads=40, kv=kv, head=128, vocab=131072, ctx=131072)
    m.set(feed_forward_length=ff, attention__layer_norm_epsilon=1e-5)
    for i in range(m.layers):
        m.norms(i, "attn_norm")
        if kv[i]:
            m.attention(i)
        elif ff[i]:
            m.weight(i, "ffn_up", m.embd, ff[i])
            m.weight(i, "ffn_down", ff[i], m.embd)
        else:
            mamba2_mixer(m, i, 10240, 8, 128)
    return m


def lfm2() -> Model:
    kv = [8 * (i in (2, 5, 8, 10, 12, 14)) for i in range(16)]
    m = Model("lfm2", layers=16, embd=2048, ff=8192, heads=32, kv=kv, head=64, vocab=65536, ctx=128000, tied=True)
    m.set(shortconv__l_cache=3)
    m.remove("output_norm.weight")
    m.add("token_embd_norm.weight", m.embd)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        m.mlp(i)
        if kv[i]:
            m.attention(i, qk_norm=True)
        else:
            m.weight(i, "shortconv.conv", 3, m.embd, type=F32)
            m.weight(i, "shortconv.in_proj", m.embd, 3 * m.embd)
            m.weight(i, "shortconv.out_proj", m.embd, m.embd)
    return m


def bge_m3() -> Model:
    m = Model(
        "bert", layers=24, embd=1024, ff=4096, heads=16, kv=16, head=64, vocab=250002, ctx=8192, tied=True, quant=F16
    )
    m.set(attention__layer_norm_epsilon=1e-5, attention__causal=False, pooling_type=2)
    m.meta["tokenizer.ggml.token_type_count"] = 1
    m.remove("output_norm.weight")
    m.add("token_types.weight", m.embd)
    m.add("position_embd.weight", m.embd, 8192, type=F32)
    for part in ("weight", "bias"):
        m.add(f"token_embd_norm.{part}", m.embd)
    for i in range(m.layers):
        m.attention(i, bias=True)
        m.norms(i, "attn_output_norm", "layer_output_norm")
        m.weight(i, "ffn_up", m.embd, m.ff)
        m.weight(i, "ffn_down", m.ff, m.embd)
        for name in ("attn_output", "attn_output_norm", "layer_output_norm", "ffn_down", "ffn_up"):
            m.add(f"blk.{i}.{name}.bias", m.ff if name == "ffn_up" else m.embd)
    return m


def qwen3_embedding() -> Model:
    m = dense(
        "qwen3",
        qk_norm=True,
        tied=True,
        quant=Q8_0,
        layers=28,
        embd=1024,
        ff=3072,
        heads=16,
        kv=8,
        head=128,
        vocab=151669,
        ctx=32768,
    )
    m.set(pooling_type=3)
    return m


def mistral_7b() -> Model:
    return dense("llama", layers=32, embd=4096, ff=14336, heads=32, kv=8, head=128, vocab=32768, ctx=32768)


def mistral_adapter() -> Model:
    m = mistral_7b()
    matrices = [(name, shape) for name, shape, _ in m.tensors if name.startswith("blk.") and len(shape) == 2]
    m.meta = {
        "general.architecture": "llama",
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 16.0,
    }
    m.tensors, m.vocab = [], 0
    for name, (inputs, outputs) in matrices:
        m.add(f"{name}.lora_a", inputs, 64, type=F16)
        m.add(f"{name}.lora_b", 64, outputs, type=F16)
    return m


# fmt: off
MODELS: dict[str, Callable[[], Model]] = {
    "mistral-7b-Q4_K_M": mistral_7b,
    "lora-mistral-7b-F16": mistral_adapter,
    "llama-3.2-1b-Q8_0": lambda: dense("llama", tied=True, quant=Q8_0, layers=16, embd=2048, ff=8192, heads=32, kv=8, head=64, vocab=128256, ctx=131072),
    "llama-2-13b-Q4_K_M": lambda: dense("llama", layers=40, embd=5120, ff=13824, heads=40, kv=40, head=128, vocab=32000, ctx=16384),
    "open-llama-3b-F16": lambda: dense("llama", quant=F16, layers=26, embd=3200, ff=8640, heads=32, kv=32, head=100, vocab=32000, ctx=8192),
    "mistral-24b-Q4_K_M": lambda: dense("llama", layers=40, embd=5120, ff=32768, heads=32, kv=8, head=128, vocab=131072, ctx=131072),
    "qwen2.5-7b-Q4_K_M": lambda: dense("qwen2", bias=True, layers=28, embd=3584, ff=18944, heads=28, kv=4, head=128, vocab=152064, ctx=131072),
    "qwen3-4b-Q4_K_M": lambda: dense("qwen3", qk_norm=True, tied=True, layers=36, embd=2560, ff=9728, heads=32, kv=8, head=128, vocab=151936, ctx=262144),
    "phi-mini-3.8b-Q4_K_M": lambda: phi(layers=32, embd=3072, ff=8192, heads=32, kv=32, head=96, vocab=32064, ctx=131072),
    "phi-4-Q4_K_M": lambda: phi(layers=40, embd=5120, ff=17920, heads=40, kv=10, head=128, vocab=100352, ctx=16384),
    "gemma-2-9b-Q4_K_M": lambda: gemma("gemma2", 4096, layers=42, embd=3584, ff=14336, heads=16, kv=8, head=256, vocab=256000, ctx=8192),
    "gemma-3-1b-Q8_0": lambda: gemma("gemma3", 512, quant=Q8_0, layers=26, embd=1152, ff=6912, heads=4, kv=1, head=256, vocab=262144, ctx=32768),
    "gemma-3-27b-Q4_K_M": lambda: gemma("gemma3", 1024, layers=62, embd=5376, ff=21504, heads=32, kv=16, head=128, vocab=262208, ctx=131072),
    "command-r-7b-Q4_K_M": command_r_7b,
    "mixtral-8x7b-Q4_K_M": mixtral,
    "glm-4.5-air-Q4_K_M": glm_air,
    "gpt-oss-120b-MXFP4": lambda: gpt_oss(36, 128),
    "mamba-2.8b-Q4_K_M": mamba_2_8b,
    "granite-4.0-h-tiny-Q4_K_M": granite_h_tiny,
    "nemotron-nano-9b-Q4_K_M": nemotron_9b,
    "lfm2-1.2b-Q4_K_M": lfm2,
    "bge-m3-F16": bge_m3,
    "qwen3-embedding-0.6b-Q8_0": qwen3_embedding,
}
# fmt: on

if __name__ == "__main__":
    write_all(Path(sys.argv[1]), MODELS, merges=1)
