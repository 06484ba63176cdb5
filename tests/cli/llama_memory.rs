//! What llama-server's current build takes for speculation, splits and images, against logs and the lab.

use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::support::fake_tool::FakeTool;
use crate::support::gguf::{F16, Gguf, Q4_K, Q8_0, Shape};
use crate::support::server::{Reply, Server};

/// Large cards, with the 8B model as `m.gguf`, and a stand-in for one build.
fn machine(cards: usize, build: u32) -> (Sandbox, FakeTool) {
    let mut sandbox = Sandbox::with_cards(&vec!["3090"; cards]);
    let tool = FakeTool::install(&mut sandbox, "llama-server");
    tool.llama_build(build);
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    (sandbox, tool)
}

fn asked(sandbox: &Sandbox, flags: &str) -> Value {
    sandbox.run(&format!("check --measure never --format json llama-server -ngl 99 {flags}")).json()["asked"].take()
}

/// One of the `*_bytes` of each GPU, in MiB.
fn mib(sandbox: &Sandbox, part: &str, flags: &str) -> Vec<u64> {
    let rounded = |gpu: &Value| (gpu[format!("{part}_bytes")].as_u64().unwrap() + (1 << 19)) >> 20;
    asked(sandbox, flags)["gpus"].as_array().unwrap().iter().map(rounded).collect()
}

/// Qwen3.6 27B: 16 blocks of attention, 48 recurrent ones, and one that predicts.
fn qwen_with_mtp() -> Gguf {
    Gguf::dense("qwen35", Shape::of([65, 5120, 17408, 24, 4, 256, 248_320, 262_144]), Q4_K)
        .set("nextn_predict_layers", 1)
        .set("ssm.conv_kernel", 4)
        .set("ssm.state_size", 128)
        .set("ssm.group_count", 16)
        .set("ssm.inner_size", 6144)
}

fn projector(kind: &str, embedding: u32, feed_forward: u32, patch: u32) -> Gguf {
    Gguf::new("clip")
        .set("projector_type", kind)
        .set("vision.image_size", 224)
        .set("vision.patch_size", patch)
        .set("vision.embedding_length", embedding)
        .set("vision.feed_forward_length", feed_forward)
        .set("vision.attention.head_count", 16)
        .tensor("v.blk.0.ffn_gate.weight", &[embedding, feed_forward], F16)
}

/// ggml-org/llama.cpp issue 23472 logs 9152 MiB for the model's caches, and 544 for the draft's.
#[test]
fn the_prediction_cache_has_the_drafts_types_and_the_state_is_kept_for_each_drafted_token() {
    let (sandbox, _tool) = machine(1, 11669);
    qwen_with_mtp().write(sandbox.path("q.gguf"));
    let cache = |flags| mib(&sandbox, "kv", &format!("-m q.gguf -c 262144 -np 1 -ctk q8_0 -ctv q8_0 {flags}"))[0];
    assert_eq!(cache("--spec-type draft-mtp --spec-draft-n-max 2 -ctkd q8_0 -ctvd q8_0"), 9153 + 544);
    assert_eq!(cache("--spec-type draft-mtp --spec-draft-n-max 2"), 9153 + 1024);
    assert_eq!(cache(""), 8704 + 150);
    assert_eq!(cache("-ctk f8_e4m3 -ctv f8_e4m3"), 8192 + 150);
}

#[test]
fn prediction_weights_are_loaded_only_to_draft() {
    let (sandbox, _tool) = machine(1, 11669);
    qwen_with_mtp().write(sandbox.path("q.gguf"));
    let weights = |flags| mib(&sandbox, "weights", &format!("-m q.gguf -c 4096 {flags}"))[0];
    assert_eq!(weights("--spec-type ngram-mod"), weights(""));
    assert!((180..260).contains(&(weights("--spec-type draft-mtp") - weights(""))));
}

#[test]
fn a_repositorys_draft_head_is_loaded_and_not_a_second_whole_model() {
    let (mut sandbox, _tool) = machine(1, 11669);
    let head = Gguf::dense("dflash", Shape::of([2, 4096, 14336, 32, 8, 128, 128_256, 131_072]), Q8_0).tensor(
        "fc.weight",
        &[8192, 4096],
        Q8_0,
    );
    head.write(sandbox.path("d.gguf"));
    let files = [("m-Q4_K_M.gguf", Gguf::llama_8b()), ("dflash-m-Q8_0.gguf", head)]
        .map(|(name, file)| (name, file.header(), file.size()));
    let server = Server::start(move |request| match files.iter().find(|file| request.path.ends_with(file.0)) {
        Some((_, header, size)) => Reply::file(header, *size, request.range()),
        None => Reply::ok(json!(files.each_ref().map(|file| json!({"type": "file", "path": file.0}))).to_string()),
    });
    sandbox.unset("HF_HUB_OFFLINE").set("HF_ENDPOINT", server.url());
    let weights = |flags| mib(&sandbox, "weights", &format!("-c 4096 {flags}"));
    let with_head = weights("-m m.gguf -md d.gguf");
    assert_eq!(weights("-hf org/model --spec-type draft-dflash"), with_head);
    assert_eq!(weights("-m m.gguf -hfd org/model"), with_head);
    assert_eq!(weights("-hf org/model"), weights("-m m.gguf"));
    assert!(with_head > weights("-m m.gguf"));
}

#[test]
fn a_draft_follows_the_devices_and_can_have_a_smaller_batch() {
    let flags = "-m m.gguf -md m.gguf -c 4096 -dev CUDA1";
    for (build, gpus) in [(7880, 2), (11669, 1)] {
        assert_eq!(mib(&machine(2, build).0, "weights", flags).len(), gpus, "{build}");
    }
    let (sandbox, _tool) = machine(2, 11669);
    let compute = |more| mib(&sandbox, "compute", &format!("{flags} {more}"))[0];
    assert!(compute("--spec-draft-n-ubatch 64") + 100 < compute(""));
}

#[test]
fn a_zero_context_is_the_trained_length_for_each_slot_with_a_cache_of_its_own() {
    let cache = |build, flags| mib(&machine(1, build).0, "kv", &format!("-m m.gguf -c 0 -np 4 {flags}"))[0];
    assert_eq!(cache(11669, ""), 4 * 16384);
    assert_eq!([cache(11669, "-kvu"), cache(11669, "-fit off"), cache(7880, "")], [16384; 3]);
}

/// The lab logs 2202 MiB of weights on each card for the first, and 4096 MiB of rows over two cards for the second.
#[test]
fn tensors_are_cut_evenly_and_rows_by_cudas_own_numbers() {
    assert_eq!(mib(&machine(2, 11669).0, "weights", "-m m.gguf -c 4096 -sm tensor"), [2202, 2202]);
    let rows = mib(&machine(3, 7880).0, "weights", "-m m.gguf -c 4096 -sm row -dev CUDA2,CUDA1 -ts 0,1,1");
    assert_eq!(rows, [2201, 2202]);
}

/// Build 7880 logs a buffer of 3106 MiB in the lab: 402 below the output matrix and the logits.
#[test]
fn older_builds_put_the_logits_above_a_matrix_borrowed_from_ram() {
    let (sandbox, _tool) = machine(1, 7880);
    Gguf::dense("llama", Shape::of([8, 8192, 32768, 64, 8, 128, 262_144, 8192]), Q4_K).write(sandbox.path("v.gguf"));
    let compute = mib(&sandbox, "compute", "-m v.gguf -ngl 0 -c 4096 -ub 1024")[0];
    assert!((3106..3400).contains(&compute), "{compute}");
}

/// Build 11669 logs a buffer of 980 MiB for this shape in the lab. Scratch adds the experts' input at 8 bits.
#[test]
fn a_shared_expert_leaves_no_room_for_the_weighted_results() {
    let (sandbox, _tool) = machine(1, 11669);
    let mut file = Gguf::dense("qwen35moe", Shape::of([12, 3584, 1536, 16, 2, 256, 512, 131_072]), Q4_K)
        .experts(64, 8, 1536)
        .set("expert_shared_feed_forward_length", 1536)
        .set("ssm.conv_kernel", 4)
        .set("ssm.state_size", 128)
        .set("ssm.group_count", 16)
        .set("ssm.inner_size", 8192);
    for block in 0..12 {
        file = file.tensor(&format!("blk.{block}.ffn_down_shexp.weight"), &[1536, 3584], Q4_K);
    }
    file.write(sandbox.path("e.gguf"));
    let compute = mib(&sandbox, "compute", "-m e.gguf -c 32768 -ub 2048")[0];
    assert!((1050..1250).contains(&compute), "{compute}");
}

#[test]
fn a_split_by_rows_is_refused_on_a_build_that_dropped_it() {
    let check = |build, flags| machine(2, build).0.run(&format!("check llama-server -m m.gguf -c 4096 {flags}"));
    let refused = check(11669, "-sm row");
    assert_eq!(refused.status, Some(3), "{refused}");
    assert!(refused.to_string().contains("cannot split by rows; use `-sm layer` or `-sm tensor`"), "{refused}");
    assert_eq!(check(11669, "-sm row -dev none").status, Some(0));
    assert_eq!(check(7880, "-sm row").status, Some(0));
}

#[test]
fn the_expert_cache_is_divided_among_the_gpus_whose_experts_are_in_ram() {
    let (sandbox, _tool) = machine(2, 11669);
    Gguf::moe().write(sandbox.path("e.gguf"));
    let added = |flags| {
        let weights =
            |size| mib(&sandbox, "weights", &format!("-m e.gguf -c 4096 -ts 3,1 {flags} --moe-cache-mib {size}"));
        weights(2000).iter().zip(weights(0)).map(|(with, without)| with - without).collect::<Vec<_>>()
    };
    assert_eq!([added("-cmoe"), added("-ncmoe 10"), added("")], [[1500, 500], [2000, 0], [0, 0]]);
}

/// ggml-org/llama.cpp issue 27953 has a table of 27 GiB.
#[test]
fn a_table_that_stays_in_ram_is_no_part_of_the_rule_and_a_lazy_one_takes_no_ram() {
    let (sandbox, _tool) = machine(1, 11669);
    Gguf::llama_8b().tensor("per_layer_token_embd.weight", &[160, 170_000_000], Q8_0).write(sandbox.path("t.gguf"));
    assert_eq!(mib(&sandbox, "rule", "-m t.gguf -c 4096"), mib(&sandbox, "rule", "-m m.gguf -c 4096"));
    let mapped_gib =
        |flags| asked(&sandbox, &format!("-m t.gguf -c 4096 {flags}"))["mapped_bytes"].as_u64().unwrap() >> 30;
    assert_eq!((mapped_gib(""), mapped_gib("--lazy-mode off")), (0, 27));
}

/// The lab logs a buffer of 1350 MiB for the largest image. Without flash attention, ggml-org/llama.cpp issue 13414
/// asked for 4514 MiB for one photograph.
#[test]
fn an_encoder_is_sized_for_its_largest_image_on_the_gpu_that_it_is_given() {
    let (sandbox, _tool) = machine(2, 11669);
    projector("qwen2.5vl_merger", 1280, 3420, 14).set("vision.n_wa_pattern", 8).write(sandbox.path("p.gguf"));
    let compute = |flags: &str| mib(&sandbox, "compute", &format!("-m m.gguf -c 8192 -ts 1,1 {flags}"));
    let added = |flags, gpu: usize| compute(&format!("--mmproj p.gguf {flags}"))[gpu] - compute(flags)[gpu];
    assert!((1350..1750).contains(&added("", 0)));
    assert!(added("-fa off", 0) > 4514);
    assert!(added("--image-max-tokens 1024", 0) < added("", 0) / 4);
    assert_eq!([added("-mmdev CUDA1", 0), added("-mmdev CUDA1", 1), added("-mmdev none", 0)], [0, added("", 0), 0]);
}

/// ggml-org/llama.cpp issue 24758 logs 2520 patches for 280 tokens. The lab logs 285 MiB for a batch of 512.
#[test]
fn gemma_4_has_nine_patches_to_a_token_and_no_more_tokens_than_a_batch() {
    let (sandbox, _tool) = machine(1, 11669);
    projector("gemma4v", 1152, 4304, 16).set("vision.projection_dim", 5376).write(sandbox.path("p.gguf"));
    let compute = |flags: &str| mib(&sandbox, "compute", &format!("-m m.gguf -c 8192 {flags}"))[0];
    let added = |flags| compute(&format!("--mmproj p.gguf {flags}")) - compute(flags);
    let patches = |count: u64| (count * (12 * (4304 + 1152 + 256) + 2 * (4304 + 1152)) + (1 << 19)) >> 20;
    assert!(added("--image-max-tokens 280").abs_diff(patches(2520)) <= 1);
    assert!((285..360).contains(&added("")));
    assert!(added("-ub 2048").abs_diff(patches(9 * 1120)) <= 1);
}

#[test]
fn latent_attention_with_one_head_has_no_flash_kernel() {
    let (sandbox, _tool) = machine(1, 11669);
    let compute = |heads, flags| {
        Gguf::dense("deepseek2", Shape::of([2, 2048, 2048, heads, 1, 128, 1024, 262_144]), Q4_K)
            .set("attention.key_length", 576)
            .set("attention.value_length", 512)
            .write(sandbox.path("l.gguf"));
        mib(&sandbox, "compute", &format!("-m l.gguf -c 262144 -np 1 {flags}"))[0]
    };
    assert!(compute(1, "") >= compute(1, "-fa off"));
    assert_eq!(compute(16, ""), compute(16, "-fa on"));
}
