//! vLLM's memory: weights split across ranks, and a KV cache in pages.
