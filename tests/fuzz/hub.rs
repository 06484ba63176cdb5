//! A hub on the loopback interface that gives the input's answers, one for each request.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::Duration;

use vramguard::internals::{CacheLayout, Env, Hub, read_gguf};

/// The last one is given first.
static ANSWERS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

static ENDPOINT: LazyLock<String> = LazyLock::new(|| {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            // A request ends with an empty line.
            BufReader::new(&connection).lines().map_while(Result::ok).find(String::is_empty);
            let answer = ANSWERS.lock().unwrap().pop().unwrap_or_default();
            let _ = connection.write_all(&answer);
        }
    });
    endpoint
});

/// Lists a repository, picks its model and projector, and reads their headers twice, the second time from memory.
pub fn ask<'a>(answers: impl Iterator<Item = &'a [u8]>) {
    let mut answers: Vec<_> = answers.map(without_hosts).collect();
    answers.reverse();
    *ANSWERS.lock().unwrap() = answers;
    let env: Env = [("HF_ENDPOINT", ENDPOINT.as_str())].into_iter().collect();
    let hub = Hub::new(&env, Duration::from_secs(5));
    for _ in 0..2 {
        let Ok(files) = hub.gguf("org/model", None, CacheLayout::Snapshots) else { return };
        for file in [files.model].into_iter().chain(files.projector) {
            let _ = read_gguf(&file, &[]);
        }
    }
}

/// Only `//` brings a host into a link, so without it every redirect and every next page leads back here.
fn without_hosts(answer: &[u8]) -> Vec<u8> {
    let mut answer = answer.to_vec();
    answer.dedup_by(|one, other| (*one, *other) == (b'/', b'/'));
    answer
}
