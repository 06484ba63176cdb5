//! The flags that matter to a plan. A build's `--help` adds its other aliases, and has the last word on arity.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Prints something and exits.
    Info,
    /// Loads what cannot be seen from here.
    Opaque,
    /// llama-cli only talks to a server that is running.
    OtherServer,
    ModelsDir,
    ModelsPreset,
    ModelsMax,
    Model,
    ModelUrl,
    Shard,
    Repo,
    RepoFile,
    RepoToken,
    Offline,
    Metadata,
    Context,
    ContextPerSlot,
    /// Stretches the length that the model was trained for.
    Rope,
    Slots,
    Unified,
    FullWindows,
    CacheKey,
    CacheValue,
    CacheOnGpu,
    Flash,
    Batch,
    MicroBatch,
    Embeddings,
    Layers,
    Split,
    SplitMode,
    MainGpu,
    Devices,
    Override,
    AllExperts,
    Experts,
    FeedForward,
    ExpertCache,
    OpOffload,
    Projector,
    ProjectorUrl,
    ProjectorAuto,
    ProjectorOnGpu,
    ProjectorDevice,
    ImageTokens,
    Lora,
    LoraScaled,
    Draft,
    DraftRepo,
    DraftLayers,
    DraftDevices,
    DraftContext,
    DraftCacheKey,
    DraftCacheValue,
    DraftOverride,
    DraftAllExperts,
    DraftExperts,
    DraftKind,
    DraftTokens,
    DraftBatch,
    /// Turns on a kind of speculation that needs no model.
    DraftByDefault,
    Mmap,
    Mlock,
    DirectIo,
    LoadMode,
    LazyMode,
    PromptCache,
    Checkpoints,
    Fit,
    FitTarget,
    FitContext,
    Host,
    Port,
    ApiPrefix,
    Certificate,
    IdleSleep,
}

pub struct Known {
    pub role: Role,
    /// Separated by spaces. The first that a build accepts is the one we write.
    pub names: &'static str,
    /// The names that turn a switch off.
    pub off: &'static str,
    /// In the newest release.
    pub values: usize,
    /// In the newest release, after `LLAMA_ARG_`.
    pub env: &'static str,
}

const fn valued(role: Role, names: &'static str, env: &'static str) -> Known {
    Known { role, names, off: "", values: 1, env }
}

const fn switch(role: Role, names: &'static str, off: &'static str, env: &'static str) -> Known {
    Known { role, names, off, values: 0, env }
}

pub static KNOWN: &[Known] = &[
    switch(Role::Info, "-h --help --usage --version --list-devices", "", ""),
    switch(Role::Info, "--license -cl --cache-list --completion-bash", "", ""),
    valued(Role::Opaque, "--rpc", "RPC"),
    valued(Role::Opaque, "-dr --docker-repo", "DOCKER_REPO"),
    valued(Role::OtherServer, "--server-base", ""),
    valued(Role::ModelsDir, "--models-dir", "MODELS_DIR"),
    valued(Role::ModelsPreset, "--models-preset", "MODELS_PRESET"),
    valued(Role::ModelsMax, "--models-max", "MODELS_MAX"),
    valued(Role::Model, "-m --model", "MODEL"),
    valued(Role::Shard, "--shard --ple", "SHARD"),
    valued(Role::ModelUrl, "-mu --model-url", "MODEL_URL"),
    valued(Role::Repo, "-hf -hfr --hf-repo", "HF_REPO"),
    valued(Role::RepoFile, "-hff --hf-file", "HF_FILE"),
    valued(Role::RepoToken, "-hft --hf-token", ""),
    switch(Role::Offline, "--offline", "", "OFFLINE"),
    valued(Role::Metadata, "--override-kv", ""),
    valued(Role::Context, "-c --ctx-size", "CTX_SIZE"),
    valued(Role::ContextPerSlot, "--kv-unified-per-slot", "KV_UNIFIED_PER_SLOT"),
    valued(Role::Rope, "--rope-scaling", "ROPE_SCALING_TYPE"),
    valued(Role::Rope, "--rope-scale", "ROPE_SCALE"),
    valued(Role::Rope, "--rope-freq-scale", "ROPE_FREQ_SCALE"),
    valued(Role::Rope, "--rope-freq-base", "ROPE_FREQ_BASE"),
    valued(Role::Slots, "-np --parallel", "N_PARALLEL"),
    switch(Role::Unified, "-kvu --kv-unified", "-no-kvu --no-kv-unified", "KV_UNIFIED"),
    switch(Role::FullWindows, "--swa-full", "", "SWA_FULL"),
    valued(Role::CacheKey, "-ctk --cache-type-k", "CACHE_TYPE_K"),
    valued(Role::CacheValue, "-ctv --cache-type-v", "CACHE_TYPE_V"),
    switch(Role::CacheOnGpu, "-kvo --kv-offload", "-nkvo --no-kv-offload", "KV_OFFLOAD"),
    valued(Role::Flash, "-fa --flash-attn", "FLASH_ATTN"),
    // Only ik_llama.cpp has these.
    switch(Role::Flash, "", "-no-fa --no-flash-attn", ""),
    valued(Role::Batch, "-b --batch-size", "BATCH"),
    valued(Role::MicroBatch, "-ub --ubatch-size", "UBATCH"),
    switch(Role::Embeddings, "--embedding --embeddings", "", "EMBEDDINGS"),
    switch(Role::Embeddings, "--rerank --reranking", "", "RERANKING"),
    valued(Role::Layers, "-ngl --gpu-layers --n-gpu-layers", "N_GPU_LAYERS"),
    valued(Role::Split, "-ts --tensor-split", "TENSOR_SPLIT"),
    valued(Role::SplitMode, "-sm --split-mode", "SPLIT_MODE"),
    valued(Role::MainGpu, "-mg --main-gpu", "MAIN_GPU"),
    valued(Role::Devices, "-dev --device", "DEVICE"),
    valued(Role::Override, "-ot --override-tensor", "OVERRIDE_TENSOR"),
    switch(Role::AllExperts, "-cmoe --cpu-moe", "", "CPU_MOE"),
    valued(Role::Experts, "-ncmoe --n-cpu-moe", "N_CPU_MOE"),
    valued(Role::FeedForward, "-ncffn --n-cpu-ffn", "N_CPU_FFN"),
    valued(Role::ExpertCache, "--moe-cache-mib", "MOE_CACHE_MIB"),
    switch(Role::OpOffload, "--op-offload", "--no-op-offload", ""),
    valued(Role::Projector, "-mm --mmproj", "MMPROJ"),
    valued(Role::ProjectorUrl, "-mmu --mmproj-url", "MMPROJ_URL"),
    switch(Role::ProjectorAuto, "--mmproj-auto", "--no-mmproj --no-mmproj-auto", "MMPROJ_AUTO"),
    switch(Role::ProjectorOnGpu, "--mmproj-offload", "--no-mmproj-offload", "MMPROJ_OFFLOAD"),
    valued(Role::ProjectorDevice, "-mmdev --mmproj-device", ""),
    valued(Role::ImageTokens, "--image-max-tokens", "IMAGE_MAX_TOKENS"),
    valued(Role::Lora, "--lora", ""),
    valued(Role::LoraScaled, "--lora-scaled", ""),
    valued(Role::Draft, "-md --model-draft --spec-draft-model", "SPEC_DRAFT_MODEL"),
    valued(Role::DraftRepo, "-hfd -hfrd --hf-repo-draft --spec-draft-hf", "SPEC_DRAFT_HF_REPO"),
    valued(Role::DraftLayers, "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl", "N_GPU_LAYERS_DRAFT"),
    valued(Role::DraftDevices, "-devd --device-draft --spec-draft-device", ""),
    valued(Role::DraftContext, "-cd --ctx-size-draft", ""),
    valued(Role::DraftCacheKey, "-ctkd --cache-type-k-draft --spec-draft-type-k", "SPEC_DRAFT_CACHE_TYPE_K"),
    valued(Role::DraftCacheValue, "-ctvd --cache-type-v-draft --spec-draft-type-v", "SPEC_DRAFT_CACHE_TYPE_V"),
    valued(Role::DraftOverride, "-otd --override-tensor-draft --spec-draft-override-tensor", ""),
    switch(Role::DraftAllExperts, "-cmoed --cpu-moe-draft --spec-draft-cpu-moe", "", "SPEC_DRAFT_CPU_MOE"),
    valued(Role::DraftExperts, "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe", "SPEC_DRAFT_N_CPU_MOE"),
    valued(Role::DraftKind, "--spec-type", "SPEC_TYPE"),
    valued(Role::DraftTokens, "--spec-draft-n-max", "SPEC_DRAFT_N_MAX"),
    valued(Role::DraftBatch, "--spec-draft-n-ubatch", "SPEC_DRAFT_N_UBATCH"),
    switch(Role::DraftByDefault, "--spec-default", "", ""),
    switch(Role::Mmap, "--mmap", "--no-mmap", "MMAP"),
    switch(Role::Mlock, "--mlock", "", "MLOCK"),
    switch(Role::DirectIo, "-dio --direct-io", "-ndio --no-direct-io", "DIO"),
    valued(Role::LoadMode, "-lm --load-mode", "LOAD_MODE"),
    valued(Role::LazyMode, "-lzm --lazy-mode", "LAZY_MODE"),
    valued(Role::PromptCache, "-cram --cache-ram", "CACHE_RAM"),
    valued(Role::Checkpoints, "-ctxcp --ctx-checkpoints --swa-checkpoints", "CTX_CHECKPOINTS"),
    valued(Role::Fit, "-fit --fit", "FIT"),
    valued(Role::FitTarget, "-fitt --fit-target", "FIT_TARGET"),
    valued(Role::FitContext, "-fitc --fit-ctx", "FIT_CTX"),
    valued(Role::Host, "--host", "HOST"),
    valued(Role::Port, "--port", "PORT"),
    valued(Role::ApiPrefix, "--api-prefix", "API_PREFIX"),
    valued(Role::Certificate, "--ssl-cert-file", "SSL_CERT_FILE"),
    valued(Role::IdleSleep, "--sleep-idle-seconds", ""),
];

impl Known {
    pub fn named(name: &str) -> Option<&'static Self> {
        KNOWN.iter().find(|known| known.all_names().any(|own| own == name))
    }

    pub fn all_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.names.split_ascii_whitespace().chain(self.off.split_ascii_whitespace())
    }

    pub fn turns_off(&self, name: &str) -> bool {
        self.off.split(' ').any(|off| off == name)
    }
}

/// A preset such as `--gpt-oss-20b-default` picks a model and its settings at once.
pub fn is_preset(name: &str) -> bool {
    let picks_model = name.ends_with("-default") || name.ends_with("-spec");
    name.starts_with("--") && picks_model && !name.starts_with("--spec-")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_has_two_meanings() {
        let mut names: Vec<_> = KNOWN.iter().flat_map(Known::all_names).collect();
        names.sort_unstable();
        assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}
