//! A GGUF model, as far as memory is concerned.

#[derive(Clone, Debug, Default)]
pub struct Model {
    pub architecture: String,
    /// Offloadable layers: the blocks and the output layer.
    pub layers: u32,
    pub trained_context: u64,
    /// One past the last block that has routed experts; 0 for a dense model.
    pub expert_blocks: u32,
    /// The size of all shards, as their headers imply it.
    pub file_bytes: u64,
    /// A shard is shorter than its header says.
    pub incomplete: bool,
}
