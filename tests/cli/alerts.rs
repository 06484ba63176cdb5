//! Alerts, against loopback servers that answer as the services do.

use std::fs;
use std::time::{Duration, Instant};

use insta::assert_snapshot;
use serde_json::json;

use crate::machine::{add_process, quirky};
use crate::support::Sandbox;
use crate::support::server::{Reply, Server};
use crate::watch::{Running, SERVER, configure, server};

const HIGH: &str = "RTX 4060 is 94% full, with 532 MiB free; chrome (pid 60) holds 7.2 GiB";
const PUSHOVER_OK: &str = r#"{"status":1,"request":"647d2300"}"#;
const TELEGRAM_OK: &str = r#"{"ok":true,"result":{"message_id":1}}"#;

fn full_card() -> Sandbox {
    let mut sandbox = quirky(&["4060"], "");
    add_process(&sandbox, 60, 1, "chrome");
    sandbox.hold(60, 0, 7400);
    sandbox
}

/// Gives the replies in turn, and the last from then on.
fn service(replies: &'static [(u16, &str)]) -> Server {
    let mut replies = replies.iter().chain(std::iter::repeat(replies.last().unwrap()));
    Server::start(move |_| replies.next().map(|&(status, body)| Reply::new(status, body)).unwrap())
}

fn pushover(server: &Server) -> String {
    format!("[watch.pushover]\ntoken = 'appSECRET'\nuser = 'userSECRET'\napi = '{}'\n", server.url())
}

fn telegram(server: &Server) -> String {
    format!("[watch.telegram]\ntoken = '12:botSECRET'\nchat-id = 42\napi = '{}'\n", server.url())
}

fn webhook(server: &Server) -> String {
    format!("[watch.webhook]\nurl = '{}/hookSECRET'\n", server.url())
}

#[test]
fn pushover_gets_an_emergency_and_a_calm_recovery() {
    let (mut sandbox, api) = (full_card(), service(&[(200, PUSHOVER_OK)]));
    configure(&sandbox, &format!("{}priority = 2\ndevice = 'phone'", pushover(&api)));
    let _watch = Running::start(&sandbox, "watch");
    api.wait_for(1);
    sandbox.release();
    let requests = api.wait_for(2);
    assert_eq!((requests[0].method.as_str(), requests[0].path.as_str()), ("POST", "/1/messages.json"));
    let fields = ["token", "user", "device", "message", "priority", "retry", "expire"];
    let sent = |index: usize| json!(fields.map(|field| requests[index].json()[field].clone()));
    assert_eq!(sent(0), json!(["appSECRET", "userSECRET", "phone", HIGH, 2, 60, 3600]));
    let recovered = "RTX 4060 is back to 3% full, with 7.7 GiB free";
    assert_eq!(sent(1), json!(["appSECRET", "userSECRET", "phone", recovered, 0, null, null]));
}

#[test]
fn pushover_is_tried_again_no_sooner_than_it_allows() {
    let (sandbox, api) = (full_card(), service(&[(503, "<html>"), (200, PUSHOVER_OK)]));
    configure(&sandbox, &pushover(&api));
    let start = Instant::now();
    let _watch = Running::start(&sandbox, "watch");
    let requests = api.wait_for(2);
    assert!(start.elapsed() >= Duration::from_secs(5));
    assert_eq!(requests[0].body, requests[1].body);
}

#[test]
fn after_a_refusal_pushover_is_left_alone() {
    for replies in [&[(400, r#"{"status":0,"errors":["application token is invalid"]}"#)], &[(429, r#"{"status":0}"#)]]
    {
        let (mut sandbox, api) = (full_card(), service(replies));
        configure(&sandbox, &pushover(&api));
        let watch = Running::start(&sandbox, "watch");
        watch.wait_for("did not reach Pushover: it answered 4");
        sandbox.release();
        watch.wait_for("kept from Pushover");
        assert_eq!(api.requests().len(), 1);
    }
}

#[test]
fn telegram_is_waited_for_and_followed_to_a_supergroup() {
    let api = service(&[
        (429, r#"{"ok":false,"error_code":429,"description":"Too Many Requests","parameters":{"retry_after":2}}"#),
        (400, r#"{"ok":false,"error_code":400,"description":"Bad Request","parameters":{"migrate_to_chat_id":-1009}}"#),
        (200, TELEGRAM_OK),
    ]);
    let sandbox = full_card();
    configure(&sandbox, &telegram(&api));
    let start = Instant::now();
    let _watch = Running::start(&sandbox, "watch");
    let requests = api.wait_for(3);
    assert!(start.elapsed() >= Duration::from_secs(2 + 3));
    assert_eq!(requests[0].path, "/bot12:botSECRET/sendMessage");
    assert_eq!(requests.iter().map(|sent| sent.json()["chat_id"].clone()).collect::<Vec<_>>(), ["42", "42", "-1009"]);
    assert!(requests[2].json()["text"].as_str().unwrap().ends_with(HIGH));
}

#[test]
fn a_webhook_gets_its_secrets_from_a_variable_and_a_file() {
    let mut busy = true;
    let hook = Server::start(move |_| match std::mem::take(&mut busy) {
        true => Reply::new(429, "").header("Retry-After", "0"),
        false => Reply::new(204, ""),
    });
    let mut sandbox = full_card();
    sandbox.set("HOOK", hook.url()).write(".config/vramguard/clé", "\u{feff}Bearer SECRET\r\n");
    configure(&sandbox, "[watch.webhook]\nurl = { env = 'HOOK' }\nauthorization = { file = 'clé' }");
    let _watch = Running::start(&sandbox, "watch");
    let sent = &hook.wait_for(2)[1];
    assert_eq!(sent.header("Authorization"), Some("Bearer SECRET"));
    assert_eq!(json!(["schema", "event", "message"].map(|field| sent.json()[field].clone())), json!([1, "high", HIGH]));
}

#[test]
fn no_failure_shows_a_token_and_no_redirect_is_followed() {
    let elsewhere = service(&[(200, "")]);
    let target = elsewhere.url();
    let moved = Server::start(move |_| Reply::redirect(&target));
    let pushover_api = service(&[(400, r#"{"status":0,"errors":["appSECRET is invalid\u001b[2J"]}"#)]);
    let telegram_api = service(&[(404, r#"{"ok":false,"error_code":404,"description":"no /bot12%3AbotSECRET"}"#)]);
    let sandbox = Sandbox::new();
    let channels = [pushover(&pushover_api), telegram(&telegram_api), webhook(&moved)].concat();
    configure(&sandbox, &format!("command = 'exit 3 # SECRET'\n{channels}"));
    assert_snapshot!(sandbox.run("watch --test-alerts"), @r"
    exit 1
    --- stderr
    vramguard: the test did not reach Pushover: it answered 400 (*** is invalid\u{1b}[2J)
    vramguard: the test did not reach Telegram: it answered 404 (no /bot12%3A***)
    vramguard: the test did not reach the webhook: it answered 302
    vramguard: the test did not reach the command: it ended with exit status: 3
    ");
    assert!(elsewhere.requests().is_empty());

    let unset = pushover(&elsewhere).replace("'appSECRET'", "{ env = 'SECRET' }");
    configure(&sandbox, &format!("command = ['true']\n{unset}[watch.webhook]\nurl = 'a SECRET'"));
    assert_snapshot!(sandbox.run("watch --test-alerts"), @"
    exit 1
    --- stderr
    vramguard: the test did not reach Pushover: the variable for `token` is not set
    vramguard: the test did not reach the webhook: its URL or token is malformed
    vramguard: the test reached the command
    ");
}

#[test]
fn a_command_gets_a_process_name_as_text() {
    let sandbox = full_card();
    add_process(&sandbox, 60, 1, "$(>ran)'\"");
    configure(&sandbox, r#"command = 'echo "$ALERT_EVENT: $ALERT_MESSAGE" | tee got'"#);
    let watch = Running::start(&sandbox, "watch");
    crate::support::fake_tool::wait_until("the command", || {
        fs::read(sandbox.path("got")).is_ok_and(|got| !got.is_empty())
    });
    assert_eq!(
        fs::read_to_string(sandbox.path("got")).unwrap(),
        format!("high: {}\n", HIGH.replace("chrome", "$(>ran)'\""))
    );
    assert!(!sandbox.path("ran").exists(), "{}", watch.said());
}

#[test]
fn a_servers_death_is_told_before_the_guard_leaves() {
    let (mut sandbox, hook) = (quirky(&["3090"], ""), service(&[(200, "")]));
    server(&mut sandbox).steps("exit 9");
    configure(&sandbox, &webhook(&hook));
    assert_eq!(sandbox.run(SERVER).status, Some(9));
    let sent = hook.wait_for(1)[0].json();
    assert_snapshot!(format!("{} {}", sent["event"], sent["message"]), @r#""died" "llama-server exited with status 9""#);
}

#[test]
fn a_stalled_service_holds_up_neither_another_nor_a_signal() {
    let (stalled, hook) = (Server::start(|_| Reply::stall()), service(&[(200, "")]));
    let mut sandbox = quirky(&["3090"], "");
    let tool = server(&mut sandbox);
    tool.steps("catch; ready; signals 1; exit 0");
    configure(&sandbox, &[pushover(&stalled), webhook(&hook)].concat());
    let guard = Running::start(&sandbox, SERVER);
    tool.wait_for("ready", 1);
    sandbox.hold(60, 0, 23000);
    stalled.wait_for(1);
    hook.wait_for(1);
    assert!(guard.stop().success());
    // A stop that was asked for is no death, and the stalled alert was not waited for until its retry.
    assert_eq!((hook.requests().len(), stalled.requests().len()), (1, 1));
}
