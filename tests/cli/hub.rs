//! Models named by repository or URL: the caches, and headers read over HTTP.

use std::io::Read;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use insta::assert_snapshot;
use serde_json::json;
use vramguard::internals::{CacheLayout, Env, GIB, Hub, KIB, MIB, Source};

use crate::support::Sandbox;
use crate::support::fake_tool::FakeTool;
use crate::support::gguf::Gguf;
use crate::support::process::{Running, llama_on};
use crate::support::server::{Reply, Request, Server};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TIMEOUT: Duration = Duration::from_secs(60);

fn env(sandbox: &Sandbox, server: &Server) -> Env {
    [("HOME", sandbox.path("").into_os_string()), ("HF_ENDPOINT", server.url().into())].into_iter().collect()
}

fn remote(server: &Server) -> Source {
    Hub::new(&Env::default(), TIMEOUT).url(&format!("{}/m.gguf", server.url())).unwrap()
}

/// Bytes that differ from their neighbours near and far, so that a range out of place shows.
fn pattern(length: u64) -> Vec<u8> {
    (0..length).map(|at| (at % 251) as u8).collect()
}

fn listing(names: &[&str]) -> Reply {
    Reply::ok(json!(names.iter().map(|name| json!({"type": "file", "path": name})).collect::<Vec<_>>()).to_string())
}

/// Puts files in a Hugging Face cache, as links to blobs.
fn cache(sandbox: &Sandbox, root: &str, revision: &str, names: &[&str]) {
    let repo = format!("{root}/models--org--model");
    sandbox.write(format!("{repo}/refs/{revision}"), format!("{COMMIT}\n"));
    for name in names {
        let link = sandbox.path(format!("{repo}/snapshots/{COMMIT}/{name}"));
        std::fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(sandbox.write(format!("{repo}/blobs/{}", name.replace('/', "-")), name), link).unwrap();
    }
}

/// A hub whose one repository holds the 8B model, and a sandbox that uses it.
fn online() -> (Sandbox, Server) {
    let (header, size) = (Gguf::llama_8b().header(), Gguf::llama_8b().size());
    with_hub(move |request| match request.path.as_str() {
        "/api/models/org/model/tree/main?recursive=true" => listing(&["README.md", "m-Q2_K.gguf", "m-Q4_K_M.gguf"]),
        "/org/model/resolve/main/m-Q4_K_M.gguf" => Reply::file(&header, size, request.range()),
        _ => Reply::new(404, ""),
    })
}

fn with_hub(answer: impl FnMut(&Request) -> Reply + Send + 'static) -> (Sandbox, Server) {
    let (mut sandbox, server) = (Sandbox::new(), Server::start(answer));
    sandbox.unset("HF_HUB_OFFLINE").set("HF_ENDPOINT", server.url()).set("VRAMGUARD_VRAM", "8G");
    (sandbox, server)
}

#[test]
fn an_uncached_model_gets_the_verdict_of_a_local_one() {
    let (sandbox, server) = online();
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    let check = |model: &str| sandbox.run(&format!("check --format json llama-server {model} -c 32768 -ngl 99")).json();
    let local = check("-m m.gguf");
    assert_eq!(local["verdict"], "adjusted");
    for model in ["-hf org/model", &format!("-mu {}/org/model/resolve/main/m-Q4_K_M.gguf", server.url())] {
        assert_eq!(check(model)["planned"], local["planned"], "{model}");
    }
}

#[test]
fn a_first_launch_is_guarded_too() {
    let (mut sandbox, _server) = online();
    let tool = FakeTool::install(&mut sandbox, "llama-server");
    assert_eq!(sandbox.run("llama-server -hf org/model:q4_k_m -c 32768 -ngl 99").status, Some(0));
    assert!(tool.runs()[0].contains("q8_0"), "{:?}", tool.runs());
}

#[test]
fn a_header_out_of_reach_is_explained_and_the_command_runs_as_typed() {
    let mut said = String::new();
    let replies: [fn() -> Reply; 6] = [
        || Reply::new(401, ""),
        || Reply::new(404, ""),
        || Reply::new(429, ""),
        || Reply::ok("<html>Sign in to the Wi-Fi</html>"),
        || Reply::redirect("/again"),
        Reply::stall,
    ];
    for reply in replies {
        let (mut sandbox, server) = with_hub(move |_| reply());
        let tool = FakeTool::install(&mut sandbox, "llama-server");
        said += &sandbox.run("llama-server -hf org/model -c 32768").stderr.replace(&server.url(), "HUB");
        assert_eq!(tool.runs(), ["-hf org/model -c 32768"]);
    }
    assert_snapshot!(said, @r"
    vramguard: running llama-server as typed, unchecked: HUB/org/model: the server answered 401 Unauthorized; check the name, and set HF_TOKEN if the repository is gated or private
    vramguard: running llama-server as typed, unchecked: HUB/org/model: the server answered 404 Not Found
    vramguard: running llama-server as typed, unchecked: HUB/org/model: the server answered 429 Too Many Requests; try later, or set HF_TOKEN for a higher limit
    vramguard: running llama-server as typed, unchecked: HUB/org/model: the answer is not a list of files: expected value at line 1 column 1
    vramguard: running llama-server as typed, unchecked: HUB/org/model: more than 10 redirects
    vramguard: running llama-server as typed, unchecked: HUB/org/model: not read within 5 s
    ");
}

#[test]
fn check_cannot_tell_for_a_missing_quant_or_offline() {
    let (mut sandbox, server) = online();
    let run = sandbox.run("check llama-server -hf org/model:Q4_K");
    assert_eq!(run.status, Some(4));
    assert!(run.to_string().contains("org/model:Q4_K: no such quant; the repository has Q2_K, Q4_K_M"), "{run}");
    let asked = server.requests().len();
    let run = sandbox.set("HF_HUB_OFFLINE", "True").run("check llama-server -hf org/model");
    assert_eq!((run.status, server.requests().len()), (Some(4), asked));
    assert!(run.to_string().contains("org/model: not downloaded, and offline mode is on"), "{run}");
}

#[test]
fn ranges_start_small_and_grow() {
    let start = pattern(9 * MIB);
    let served = start.clone();
    let server = Server::start(move |request| Reply::file(&served, 40 * GIB, request.range()));
    let mut opened = remote(&server).open().unwrap();
    let mut read = vec![0; start.len()];
    let (first, rest) = read.split_at_mut(30_000);
    opened.reader.read_exact(first).unwrap();
    assert_eq!(server.requests().iter().map(Request::range).collect::<Vec<_>>(), [Some((0, 32 * KIB - 1))]);
    opened.reader.read_exact(rest).unwrap();
    assert!(read == start);
    assert_eq!((opened.length, server.requests().len()), (40 * GIB, 4));
}

#[test]
fn a_server_that_ignores_ranges_is_read_only_as_far_as_needed() {
    for honoured in [0, 1] {
        let mut requests = 0;
        let server = Server::start(move |request| {
            requests += 1;
            Reply::file(&pattern(MIB), 4000 * GIB, request.range().filter(|_| requests <= honoured))
        });
        let (mut opened, mut read) = (remote(&server).open().unwrap(), vec![0; MIB as usize]);
        opened.reader.read_exact(&mut read).unwrap();
        assert!(read == pattern(MIB));
        assert_eq!((opened.length, server.requests().len()), (4000 * GIB, honoured + 1));
    }
}

#[test]
fn a_file_of_any_length_ends_where_it_should() {
    for length in [0, 1, 32 * KIB, 32 * KIB + 1] {
        let server = Server::start(move |request| Reply::file(&pattern(length), length, request.range()));
        let mut read = Vec::new();
        remote(&server).open().unwrap().reader.read_to_end(&mut read).unwrap();
        assert!(read == pattern(length), "{length}");
    }
}

#[test]
fn a_wrong_range_is_refused() {
    for (range, cause) in [
        ("bytes 0-3/*", "the server does not give the file's size"),
        ("bytes 0-3/18446744073709551615", "the server gives an impossible size"),
        ("bytes 4-7/100", "the server sent the wrong range"),
        ("bytes 0-3/100", "the server sent the wrong range"),
        ("bytes 0-99/100", "the server broke off"),
    ] {
        let server = Server::start(move |_| Reply::new(206, "GGUF").header("Content-Range", range));
        assert_eq!(remote(&server).read_text(KIB).unwrap_err().root_cause().to_string(), cause);
    }
}

#[test]
fn all_requests_share_one_deadline() {
    let server = Server::start(|_| Reply::stall());
    let source = Hub::new(&Env::default(), Duration::from_millis(200)).url(&format!("{}/a", server.url())).unwrap();
    for name in ["a", "b"] {
        assert_eq!(source.sibling(name).exists().unwrap_err().root_cause().to_string(), "not read within 0.2 s");
    }
    assert!(server.requests().iter().all(|request| request.path == "/a"));
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let storage = Server::start(|request| Reply::file(b"", MIB, request.range()));
    let signed = format!("{}/blob?signature=1", storage.url());
    let hub = Server::start(move |request| Reply::redirect(if request.path == "/moved" { &signed } else { "/moved" }));
    let sandbox = Sandbox::new();
    sandbox.write(".cache/huggingface/token", "hf_stored\r\n");
    let client = Hub::new(&env(&sandbox, &hub), TIMEOUT);
    client.repo("org/model", None).unwrap().file("config.json").unwrap().read_text(MIB).unwrap();
    client.url(&format!("{}/blob", storage.url())).unwrap().open().unwrap();

    let tokens = |server: &Server| -> Vec<String> {
        server.requests().iter().map(|request| request.header("Authorization").unwrap_or("none").into()).collect()
    };
    assert_eq!(tokens(&hub), ["Bearer hf_stored"; 6]);
    assert_eq!(tokens(&storage), ["none"; 4]);
}

#[test]
fn a_cached_quant_needs_no_network_but_the_default_one_is_the_hubs_choice() {
    let server = Server::start(|_| listing(&["m-Q4_K_M.gguf", "Q8/m-Q8_0.gguf", "mmproj-F16.gguf"]));
    let sandbox = Sandbox::new();
    cache(&sandbox, ".cache/huggingface/hub", "main", &["Q8/m-Q8_0.gguf", "mmproj-F16.gguf"]);
    let mut hub = Hub::new(&env(&sandbox, &server), TIMEOUT);

    let named = hub.gguf("org/model:q8_0", None, CacheLayout::Snapshots).unwrap();
    assert_eq!(named.model.read_text(KIB).unwrap(), "Q8/m-Q8_0.gguf");
    assert_eq!(named.projector.unwrap().read_text(KIB).unwrap(), "mmproj-F16.gguf");
    assert!(server.requests().is_empty());

    let default = |hub: &Hub| hub.gguf("org/model", None, CacheLayout::Snapshots).unwrap().model.file_name();
    assert_eq!(default(&hub), "m-Q4_K_M.gguf");
    hub.offline = true;
    assert_eq!(default(&hub), "m-Q8_0.gguf");
}

#[test]
fn the_flat_cache_is_read_through_its_manifests() {
    let (sandbox, server) = (Sandbox::new(), Server::start(|_| Reply::new(404, "")));
    let manifest = json!({"ggufFile": {"rfilename": "Q8/m.gguf"}, "mmprojFile": {"rfilename": "mmproj.gguf"}});
    let folder = if cfg!(target_os = "macos") { "Library/Caches/llama.cpp" } else { ".cache/llama.cpp" };
    sandbox.write(format!("{folder}/manifest=org=model=latest.json"), manifest.to_string());
    let model = sandbox.write(format!("{folder}/org_model_Q8_m.gguf"), "");
    let hub = Hub::new(&env(&sandbox, &server), TIMEOUT);

    let files = hub.gguf("org/model", None, CacheLayout::Flat).unwrap();
    assert_eq!(files.model.path(), Some(&*model));
    assert_eq!(files.projector.unwrap().to_string(), format!("{}/org/model/resolve/main/mmproj.gguf", server.url()));
    assert_eq!(hub.gguf("org/model", Some("Q8/m.gguf"), CacheLayout::Flat).unwrap().model.path(), Some(&*model));
    assert!(server.requests().is_empty());
}

#[test]
fn a_checkpoint_may_lie_in_two_caches_and_on_the_hub() {
    let (sandbox, server) = (Sandbox::new(), Server::start(|_| Reply::ok("remote")));
    cache(&sandbox, ".cache/huggingface/hub", "refs/pr/1", &["config.json"]);
    cache(&sandbox, "weights", "refs/pr/1", &["1.safetensors"]);
    let hub = Hub::new(&env(&sandbox, &server), TIMEOUT);
    let repo = hub.repo("org/model", Some("refs/pr/1")).unwrap().also_in(sandbox.path("weights"));

    assert_eq!(repo.files().unwrap(), ["1.safetensors", "config.json"]);
    let sibling = |name| repo.file("config.json").unwrap().sibling(name).read_text(KIB).unwrap();
    assert_eq!(["1.safetensors", "2 é.safetensors"].map(sibling), ["1.safetensors", "remote"]);
    assert_eq!(server.wait_for(1)[0].path, "/org/model/resolve/refs%2Fpr%2F1/2%20%C3%A9.safetensors");
    assert!(hub.repo("org/model", Some(COMMIT)).unwrap().file("config.json").unwrap().path().is_some());
    for id in ["", "../model", "org/..", "a/b/c", "org/mo del"] {
        assert!(hub.repo(id, None).is_err(), "{id}");
    }
}

#[test]
fn a_listing_is_followed_to_its_last_page() {
    let server = Server::start(|request| match request.path.as_str() {
        "/page2" => listing(&["b"]),
        _ => listing(&["a"]).header("Link", r#"</page2>; rel="next""#),
    });
    let repo = Hub::new(&env(&Sandbox::new(), &server), TIMEOUT).repo("org/model", None).unwrap();
    assert_eq!(repo.files().unwrap(), ["a", "b"]);
}

#[test]
fn each_range_is_asked_of_the_original_url() {
    let server = Server::start(|request| {
        let signed = format!("/blob?for={}", request.header("Range").unwrap());
        match request.path.as_str() {
            "/m.gguf" => Reply::redirect(&signed),
            path if path == signed => Reply::file(&pattern(MIB), MIB, request.range()),
            _ => Reply::new(403, ""),
        }
    });
    let mut read = Vec::new();
    remote(&server).open().unwrap().reader.read_to_end(&mut read).unwrap();
    assert!(read == pattern(MIB));
}

#[test]
fn a_file_that_is_opened_again_is_fetched_only_beyond_what_was_read() {
    let server = Server::start(|request| Reply::file(&pattern(MIB), MIB, request.range()));
    let source = remote(&server);
    for (length, requests) in [(1000, 1), (500, 1), (100_000, 2), (100_000, 2)] {
        let mut read = vec![0; length];
        source.open().unwrap().reader.read_exact(&mut read).unwrap();
        assert!(read == pattern(length as u64));
        assert_eq!(server.requests().len(), requests);
    }
}

#[test]
fn a_launch_that_waits_asks_the_hub_once() {
    let (header, size) = (Gguf::llama_8b().header(), Gguf::llama_8b().size());
    let is_down = Arc::new(AtomicBool::new(false));
    let fails = is_down.clone();
    let server = Server::start(move |request| match request.range() {
        _ if fails.load(Ordering::SeqCst) => Reply::new(503, ""),
        None => listing(&["m-Q4_K_M.gguf"]),
        range => Reply::file(&header, size, range),
    });
    let (mut sandbox, tool) = llama_on("3090", "");
    sandbox.unset("HF_HUB_OFFLINE").set("HF_ENDPOINT", server.url());
    sandbox.hold(1, 0, 18_000);
    let mut waiting = Running::start(&sandbox, "vramguard --wait 600 llama-server -hf org/model -c 32768 -ngl 99");
    waiting.wait_for_line(" to come free; ");
    let asked = server.requests().len();
    is_down.store(true, Ordering::SeqCst);
    sandbox.release();
    assert!(waiting.wait().success());
    assert_eq!((tool.runs().len(), server.requests().len()), (1, asked));
}

#[test]
fn an_older_build_runs_a_repository_with_a_preset_as_typed() {
    let (mut sandbox, _server) = with_hub(|_| listing(&["m-Q4_K_M.gguf", "preset.ini"]));
    let tool = FakeTool::install(&mut sandbox, "llama-server");
    assert_snapshot!(sandbox.run("llama-server -hf org/model").stderr, @"vramguard: running llama-server as typed, unchecked: org/model has a preset.ini, which chooses the model");
    assert_eq!(tool.runs(), ["-hf org/model"]);
}
