//! A Hugging Face checkpoint: `config.json` and safetensors headers.
