//! A file may come with a stranger's pull request.

use super::{outline, project, report, service};
use crate::support::server::{Reply, Server};

#[test]
fn nothing_is_run_and_nothing_of_the_checker_reaches_a_container() {
    let mut sandbox = project();
    let trap = format!("touch {}", sandbox.path("ran").display());
    let program = sandbox.script("bin/llama-server", &trap);
    sandbox.set("LLAMA_ARG_CTX_SIZE", "512").set("CUDA_VISIBLE_DEVICES", "");
    sandbox.write(".config/llama.cpp/config.ini", "ctx-size = 1024\n");
    let script = format!("sh -c '{trap}; {} -m /models/8b.gguf --alias `{trap}`'", program.display());
    service(&sandbox, &format!("entrypoint: {script}"));
    sandbox.write("a.service", format!("[Service]\nExecStart={}\n", script.replace("/models/", "models/")));
    let found = outline(&sandbox, "--gpu h100 --measure always --file one.yaml a.service");
    assert_eq!(found, ["one.yaml:one:2 fits 131072 on 1", "a.service:2 fits 131072 on 1"]);
    assert!(!sandbox.path("ran").exists());

    service(&sandbox, &format!("command: -m {}", sandbox.path("models/8b.gguf").display()));
    assert_eq!(report(&sandbox, "--gpu h100 --file one.yaml")["verdict"], "unknown");
}

#[test]
fn only_the_checkers_hub_is_asked_and_only_with_the_checkers_token() {
    let mut sandbox = project();
    let [hub, other] = [(); 2].map(|()| Server::start(|_| Reply::new(404, "")));
    sandbox.unset("HF_HUB_OFFLINE").set("HF_ENDPOINT", hub.url()).set("HF_TOKEN", "ours").set("PLAIN", "value");
    let url = other.url();
    for lines in [
        format!(
            "command: -hf org/model-${{HF_TOKEN}} -hft theirs\nenvironment: [HF_ENDPOINT={url}, MODEL_ENDPOINT={url}]"
        ),
        format!("command: -mu {url}/${{PLAIN}}.gguf"),
        format!("entrypoint: koboldcpp --config {url}/a.kcpps"),
        format!("entrypoint: ollama run model\nenvironment: [OLLAMA_HOST={url}]"),
        format!("command: -hf org/model -hft theirs\nenvironment: [HF_TOKEN=theirs, HF_ENDPOINT={url}]"),
    ] {
        service(&sandbox, &lines);
        let run = sandbox.run("check --gpu l4 --file one.yaml");
        assert!(run.status == Some(4) && !run.stdout.contains("ours"), "{run}");
    }
    assert!(other.requests().is_empty() && !hub.requests().is_empty());
    assert!(hub.requests().iter().all(|request| request.header("authorization") == Some("Bearer ours")));
}

#[test]
fn secrets_stay_hidden() {
    let mut sandbox = project();
    sandbox.set("GITHUB_ACTIONS", "true").set("SERVER_PASSWORD", "hunter2").write(".env", "API_KEY=hunter2");
    service(&sandbox, "command: -m /models/8b.gguf --api-key hunter2 --alias $SERVER_PASSWORD -c $API_KEY");
    for format in ["text", "json"] {
        let run = sandbox.run(&format!("check --gpu l4 --verbose --format {format} --file one.yaml story.kcpps"));
        assert!(run.stdout.contains("***") && !run.to_string().contains("hunter2"), "{run}");
    }
}

#[test]
fn a_damaged_or_swollen_file_gets_its_cause() {
    let sandbox = project();
    let doubling = |line: fn(usize) -> String| (1..30).map(line).collect::<String>();
    let aliases = doubling(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let macros = doubling(|n| format!("  m{n}: ${{m{0}}}${{m{0}}}\n", n - 1));
    let long = "x".repeat(1 << 16);
    let services: String = (0..1001).map(|n| format!("  s{n}: {{}}\n")).collect();
    for (text, cause) in [
        ("services:\n  a: b\n c: d\n".into(), "f.yaml:3 unknown not valid YAML"),
        (String::new(), "f.yaml:1 unknown it has no launch"),
        ("\0".into(), "not a text file"),
        (" ".repeat(5 << 20), "larger than the limit of 4 MiB"),
        (format!("a0: &a0 {long}\n{aliases}"), "its values expand past the limit of 128 MiB"),
        (format!("macros:\n  m0: {long}\n{macros}models:\n  a:\n    cmd: ${{m29}}"), "variables expand past the limit"),
        ("macros: { m: '${m}' }\nmodels: { a: { cmd: '${m}' } }".into(), "macros are nested deeper than the limit"),
        ("models: { a: { cmd: x } }\nmatrix: { sets: { s: +s & a } }".into(), "sets expand past their limit"),
        (format!("services:\n{services}"), "more than the limit of 1000 launches"),
        (format!("[Service]\nExecStart={}x", "env ".repeat(20)), "more than the limit of 16 wrappers"),
    ] {
        sandbox.write("f.yaml", text);
        let found = outline(&sandbox, "--gpu l4 --file f.yaml").remove(0);
        assert!(found.contains(cause), "{found}");
    }
}
