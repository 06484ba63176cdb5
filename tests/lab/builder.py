"""Builds GGUF files with no weights in them.

The tensor data is a hole, so a 40 GB model takes a few MB of disk, and real engines load it.
"""

import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict, Unpack

# ggml type: id, elements a block, bytes a block.
F32, F16 = (0, 1, 4), (1, 1, 2)
Q8_0, MXFP4 = (8, 32, 34), (39, 32, 17)
Q4_K, Q6_K = (12, 256, 144), (14, 256, 210)
Type = tuple[int, int, int]
Tensor = tuple[str, tuple[int, ...], Type]


class Short(int):
    """An integer that is stored in 16 bits."""


class Signed(int):
    """An integer that is stored with a sign."""


def text(value: str) -> bytes:
    raw = value.encode()
    return struct.pack("<Q", len(raw)) + raw


def scalar(value: object) -> tuple[int, bytes]:
    if isinstance(value, str):
        return 8, text(value)
    formats: dict[type, tuple[int, str]] = {
        bool: (7, "<?"),
        Short: (2, "<H"),
        int: (4, "<I"),
        Signed: (5, "<i"),
        float: (6, "<f"),
    }
    kind, code = formats[type(value)]
    return kind, struct.pack(code, value)


def encode(value: object) -> bytes:
    if not isinstance(value, list):
        kind, raw = scalar(value)
        return struct.pack("<I", kind) + raw
    kind = 5 if type(value[0]) is int else scalar(value[0])[0]
    return struct.pack("<IIQ", 9, kind, len(value)) + b"".join(scalar(v)[1] for v in value)


def tokenizer(vocab: int, merges: int) -> dict[str, object]:
    """A byte-level BPE vocabulary with as many bytes of header as a real one."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(c) for c in visible] + [chr(256 + i) for i in range(256 - len(visible))]
    tokens = letters + [f"t{i:05x}" for i in range(vocab - 258)] + ["<s>", "<|endoftext|>"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * (vocab - 2) + [3, 3],
        "tokenizer.ggml.merges": [f"m{i:05x} {i % 97}" for i in range(merges)],
        "tokenizer.ggml.bos_token_id": vocab - 2,
        "tokenizer.ggml.eos_token_id": vocab - 1,
    }


def header(keys: dict[str, object], tensors: Sequence[Tensor]) -> tuple[bytes, int]:
    """The header, and the size of the file that it begins."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))]
    parts += [text(key) + encode(value) for key, value in keys.items()]
    offset = 0
    for name, shape, (type_id, block, size) in tensors:
        parts.append(text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type_id, offset))
        offset += aligned(math.prod(shape) // block * size)
    raw = b"".join(parts)
    return raw, aligned(len(raw)) + offset


def aligned(size: int) -> int:
    return -(-size // 32) * 32


def write_file(path: Path, keys: dict[str, object], tensors: Sequence[Tensor]) -> None:
    raw, size = header(keys, tensors)
    with path.open("wb") as file:
        file.write(raw)
        file.truncate(size)


class Shape(TypedDict):
    layers: int
    embd: int
    ff: int
    heads: int
    kv: int | list[int]
    head: int
    vocab: int
    ctx: int
    tied: NotRequired[bool]
    quant: NotRequired[Type]


class Model:
    """A transformer under construction, quantised as Q4_K_M is unless `quant` says otherwise."""

    def __init__(self, arch: str, **shape: Unpack[Shape]) -> None:
        self.arch, self.layers, self.ff, self.kv = arch, shape["layers"], shape["ff"], shape["kv"]
        self.embd, self.vocab = embd, vocab = shape["embd"], shape["vocab"]
        self.heads, self.head = heads, head = shape["heads"], shape["head"]
        self.trained = shape["ctx"]
        self.quant, tied = shape.get("quant", Q4_K), shape.get("tied", False)
        self.fine = Q6_K if self.quant == Q4_K else self.quant
        self.meta: dict[str, object] = {"general.architecture": arch, "general.quantization_version": 2}
        self.tensors: list[Tensor] = []
        self.set(
            block_count=self.layers,
            context_length=self.trained,
            embedding_length=embd,
            feed_forward_length=self.ff,
            attention__head_count=heads,
            attention__head_count_kv=self.kv,
            vocab_size=vocab,
            attention__layer_norm_rms_epsilon=1e-5,
            rope__freq_base=500000.0,
        )
        if heads and head != embd // heads:
            self.set(attention__key_length=head, attention__value_length=head)
        self.add("token_embd.weight", embd, vocab, type=self.fine if tied else self.quant)
        self.add("output_norm.weight", embd)
        if not tied:
            self.add("output.weight", embd, vocab, type=self.fine)

    def set(self, **keys: object) -> None:
        self.meta |= {f"{self.arch}.{key.replace('__', '.')}": value for key, value in keys.items()}

    def has(self, key: str) -> bool:
        return f"{self.arch}.{key}" in self.meta

    def add(self, name: str, *shape: int, type: Type | None = None) -> None:
        type = type or (F32 if len(shape) == 1 else self.quant)
        self.tensors.append((name, shape, Q8_0 if shape[0] % type[1] else type))

    def remove(self, name: str) -> None:
        self.tensors = [tensor for tensor in self.tensors if tensor[0] != name]

    def kv_heads(self, i: int) -> int:
        return self.kv[i] if isinstance(self.kv, list) else self.kv

    def weight(self, i: int, name: str, *shape: int, type: Type | None = None) -> None:
        self.add(f"blk.{i}.{name}.weight", *shape, type=type)

    def norms(self, i: int, *names: str, size: int = 0) -> None:
        for name in names:
            self.weight(i, name, size or self.embd)

    def mixed(self, i: int) -> Type:
        eighth = self.layers // 8
        return self.fine if i < eighth or i >= 7 * self.layers // 8 or (i - eighth) % 3 == 2 else self.quant

    def attention(self, i: int, *, bias: bool = False, qk_norm: bool = False, gated: bool = False) -> None:
        q = self.heads * self.head
        kv = self.kv_heads(i) * self.head
        for name, rows in (("attn_q", q * (1 + gated)), ("attn_k", kv), ("attn_v", kv)):
            self.weight(i, name, self.embd, rows, type=self.mixed(i) if name == "attn_v" else None)
            if bias:
                self.add(f"blk.{i}.{name}.bias", rows)
        self.weight(i, "attn_output", q, self.embd)
        if qk_norm:
            self.norms(i, "attn_q_norm", "attn_k_norm", size=self.head)

    def mlp(
        self, i: int, ff: int = 0, suffix: str = "", experts: tuple[int, ...] = (), type: Type | None = None
    ) -> None:
        ff = ff or self.ff
        self.weight(i, "ffn_gate" + suffix, self.embd, ff, *experts, type=type)
        self.weight(i, "ffn_up" + suffix, self.embd, ff, *experts, type=type)
        self.weight(i, "ffn_down" + suffix, ff, self.embd, *experts, type=type or self.mixed(i))

    def experts(self, i: int, count: int, used: int, ff: int, type: Type | None = None) -> None:
        self.set(expert_count=count, expert_used_count=used, expert_feed_forward_length=ff)
        self.weight(i, "ffn_gate_inp", self.embd, count, type=F32)
        self.mlp(i, ff, "_exps", (count,), type)

    def keys(self, name: str, merges: int = 300_000) -> dict[str, object]:
        words = tokenizer(self.vocab, min(2 * self.vocab, merges)) if self.vocab else {}
        return self.meta | {"general.name": name} | words

    def write(self, path: Path, merges: int = 300_000) -> None:
        write_file(path, self.keys(path.stem, merges), self.tensors)
