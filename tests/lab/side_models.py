"""Writes the shapes of what recent builds load beside a model: projectors for images of any size, and draft heads.

Usage: side_models.py FOLDER
"""

import sys
from collections.abc import Callable
from pathlib import Path

import current_models
from builder import F16, F32, Q8_0, Model
from models import dense, write_all


def encoder(kind: str, layers: int, embd: int, ff: int, patch: int, output: int, *, gated: bool, bias: bool) -> Model:
    m = Model("clip", layers=layers, embd=embd, ff=ff, heads=16, kv=16, head=embd // 16, vocab=0, ctx=0, quant=F16)
    m.meta, m.tensors = {"general.architecture": "clip", "general.type": "mmproj"}, []
    m.set(projector_type=kind, has_vision_encoder=True, vision__projection_dim=output, vision__block_count=layers)
    m.set(vision__image_size=48 * patch, vision__patch_size=patch)
    m.set(vision__embedding_length=embd, vision__feed_forward_length=ff, vision__attention__head_count=16)
    m.set(vision__attention__layer_norm_epsilon=1e-6, vision__image_mean=[0.5] * 3, vision__image_std=[0.5] * 3)
    m.add("v.patch_embd.weight", patch, patch, 3, embd)
    parts: dict[str, tuple[int, ...]] = {"ln1": (embd,), "ln2": (embd,), "attn_out": (embd, embd)}
    parts |= {"ffn_up": (embd, ff), "ffn_down": (ff, embd)} | ({"ffn_gate": (embd, ff)} if gated else {})
    is_fused = kind == "qwen3vl_merger"
    parts |= {"attn_qkv": (embd, 3 * embd)} if is_fused else {f"attn_{x}": (embd, embd) for x in "qkv"}
    for i in range(layers):
        for name, shape in parts.items():
            m.add(f"v.blk.{i}.{name}.weight", *shape)
            if bias:
                m.add(f"v.blk.{i}.{name}.bias", shape[-1])
    return m


def qwen_projector(kind: str, layers: int, embd: int, ff: int, patch: int, output: int) -> Model:
    has_windows = kind == "qwen2.5vl_merger"
    m = encoder(kind, layers, embd, ff, patch, output, gated=has_windows, bias=True)
    m.add("v.patch_embd.weight.1", patch, patch, 3, embd)
    m.add("v.post_ln.weight", embd)
    for number, width in ((0, 4 * embd), (2, output)):
        m.add(f"mm.{number}.weight", 4 * embd, width)
        m.add(f"mm.{number}.bias", width)
    if has_windows:
        m.set(vision__n_wa_pattern=8, use_silu=True)
    else:
        m.set(vision__spatial_merge_size=2, use_gelu=True)
        m.add("v.patch_embd.bias", embd)
        m.add("v.position_embd.weight", embd, 48 * 48, type=F32)
    return m


def gemma4_projector(layers: int, embd: int, ff: int, output: int) -> Model:
    m = encoder("gemma4v", layers, embd, ff, 16, output, gated=True, bias=False)
    m.add("v.position_embd.weight", embd, 10240, 2, type=F32)
    m.add("mm.input_projection.weight", embd, output)
    for i in range(layers):
        for name, size in {
            "attn_q_norm": m.head,
            "attn_k_norm": m.head,
            "attn_post_norm": embd,
            "ffn_post_norm": embd,
        }.items():
            m.add(f"v.blk.{i}.{name}.weight", size)
    return m


def reads_target(m: Model, blocks: list[int]) -> Model:
    """Makes a draft that takes the inputs of some of its target's blocks, and borrows its embeddings and output."""
    m.set(target_layers=blocks, target_hidden_size=m.embd)
    m.add("fc.weight", len(blocks) * m.embd, m.embd)
    m.remove("token_embd.weight")
    m.remove("output.weight")
    return m


def eagle3(embd: int, ff: int, vocab: int) -> Model:
    m = Model("eagle3", layers=1, embd=embd, ff=ff, heads=32, kv=8, head=128, vocab=vocab, ctx=131072, quant=Q8_0)
    m.norms(0, "attn_norm", "attn_norm_2", "ffn_norm")
    for name, rows in (("attn_q", 4096), ("attn_k", 1024), ("attn_v", 1024)):
        m.weight(0, name, 2 * embd, rows)
    m.weight(0, "attn_output", 4096, embd)
    m.mlp(0)
    return reads_target(m, [2, 16, 29])


def dflash(embd: int, ff: int, vocab: int) -> Model:
    m = dense(
        "dflash",
        qk_norm=True,
        layers=5,
        embd=embd,
        ff=ff,
        heads=32,
        kv=8,
        head=128,
        vocab=vocab,
        ctx=262144,
        quant=Q8_0,
    )
    m.set(block_size=16)
    m.meta["tokenizer.ggml.mask_token_id"] = 300
    m.add("enc.output_norm.weight", embd)
    return reads_target(m, [2, 10, 18, 26, 34])


def gemma4_assistant(target_embd: int, kv: list[int]) -> Model:
    """It has no keys or values, and attends over its target's last caches."""
    m = Model(
        "gemma4-assistant",
        layers=4,
        embd=1024,
        ff=8192,
        heads=32,
        kv=kv,
        head=512,
        vocab=262144,
        ctx=262144,
        tied=True,
        quant=Q8_0,
    )
    m.set(attention__sliding_window=1024, attention__sliding_window_pattern=[True, True, True, False])
    m.set(attention__key_length_swa=256, attention__value_length_swa=256, attention__shared_kv_layers=4)
    m.set(
        embedding_length_out=target_embd,
        nextn_predict_layers=4,
        rope__dimension_count=512,
        rope__dimension_count_swa=256,
    )
    m.add("nextn.pre_projection.weight", 2 * target_embd, m.embd)
    m.add("nextn.post_projection.weight", m.embd, target_embd)
    m.add("rope_freqs.weight", 256)
    for i, head in enumerate([256, 256, 256, 512]):
        m.norms(i, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        m.weight(i, "attn_q", m.embd, m.heads * head)
        m.weight(i, "attn_output", m.heads * head, m.embd)
        m.weight(i, "attn_q_norm", head)
        m.weight(i, "layer_output_scale", 1)
        m.mlp(i)
    return m


def prediction_block_of(name: str) -> Model:
    m = current_models.MODELS[name]()
    last = f"blk.{m.layers - 1}."
    m.tensors = [tensor for tensor in m.tensors if tensor[0].startswith(last) or not tensor[0].startswith("blk.")]
    return m


MODELS: dict[str, Callable[[], Model]] = {
    "mmproj-qwen2.5-vl-7b-F16": lambda: qwen_projector("qwen2.5vl_merger", 32, 1280, 3420, 14, 3584),
    "mmproj-qwen3.6-27b-F16": lambda: qwen_projector("qwen3vl_merger", 27, 1152, 4304, 16, 5120),
    "mmproj-gemma-4-31b-F16": lambda: gemma4_projector(27, 1152, 4304, 5376),
    "mmproj-gemma-4-e4b-F16": lambda: gemma4_projector(16, 1024, 3072, 2560),
    "draft-eagle3-llama-3.1-8b-Q8_0": lambda: eagle3(4096, 14336, 128256),
    "draft-dflash-qwen3.6-27b-Q8_0": lambda: dflash(5120, 17408, 248320),
    "draft-mtp-gemma-4-31b-Q8_0": lambda: gemma4_assistant(5376, [16, 16, 16, 4]),
    "draft-mtp-qwen3.6-35b-a3b-Q4_K_M": lambda: prediction_block_of("qwen3.6-35b-a3b-mtp-Q4_K_M"),
}

if __name__ == "__main__":
    write_all(Path(sys.argv[1]), MODELS, merges=1)
