//! A scriptable HTTP server on the loopback interface, which records what it is asked.

use std::io::{self, Read};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

/// Long, since it only runs out when a test fails.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With the query.
    pub path: String,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(field, _)| field.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The first and last byte asked for.
    pub fn range(&self) -> Option<(u64, u64)> {
        let (first, last) = self.header("Range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some((first.parse().ok()?, last.parse().ok()?))
    }
}

pub struct Reply {
    /// `None` never answers.
    status: Option<u16>,
    headers: Vec<(String, String)>,
    body: Box<dyn Read + Send>,
    length: u64,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self {
            status: Some(status),
            headers: Vec::new(),
            length: body.len() as u64,
            body: Box::new(io::Cursor::new(body)),
        }
    }

    pub fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self::new(200, body)
    }

    pub fn redirect(location: &str) -> Self {
        Self::new(302, "").header("Location", location)
    }

    /// Keeps the connection open and says nothing.
    pub fn stall() -> Self {
        Self { status: None, ..Self::ok("") }
    }

    /// A file of `length` bytes, `start` and then zeros: the part that `range` asks for, or else all of it.
    pub fn file(start: &[u8], length: u64, range: Option<(u64, u64)>) -> Self {
        let (first, end) = range.map_or((0, length), |(first, last)| (first, length.min(last + 1)));
        if range.is_some() && first >= length {
            return Self::new(416, "").header("Content-Range", &format!("bytes */{length}"));
        }
        let known = io::Cursor::new(start.get(first as usize..).unwrap_or_default().to_vec());
        let body = Box::new(known.chain(io::repeat(0)).take(end - first));
        let reply = Self { body, length: end - first, ..Self::new(if range.is_some() { 206 } else { 200 }, "") };
        match range {
            Some(_) => reply.header("Content-Range", &format!("bytes {first}-{}/{length}", end - 1)),
            None => reply,
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }
}

pub struct Server {
    listener: Arc<tiny_http::Server>,
    log: Arc<(Mutex<Vec<Request>>, Condvar)>,
}

impl Server {
    /// Answers each request in turn, until it is dropped.
    pub fn start(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let server = Self { listener: Arc::new(tiny_http::Server::http("127.0.0.1:0").unwrap()), log: Arc::default() };
        let (listener, log) = (server.listener.clone(), server.log.clone());
        thread::spawn(move || {
            let mut stalled = Vec::new();
            for mut incoming in listener.incoming_requests() {
                let request = record(&mut incoming);
                let reply = answer(&request);
                log.0.lock().unwrap().push(request);
                log.1.notify_all();
                match reply.status {
                    // On a thread, since the client may stop reading a long body.
                    Some(status) => drop(thread::spawn(move || respond(incoming, status, reply))),
                    None => stalled.push(incoming),
                }
            }
        });
        server
    }

    pub fn port(&self) -> u16 {
        self.listener.server_addr().to_ip().unwrap().port()
    }

    /// `http://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port())
    }

    pub fn requests(&self) -> Vec<Request> {
        self.log.0.lock().unwrap().clone()
    }

    /// All requests, once there are at least `count`.
    pub fn wait_for(&self, count: usize) -> Vec<Request> {
        let (log, arrived) = &*self.log;
        let (requests, _) = arrived.wait_timeout_while(log.lock().unwrap(), TIMEOUT, |log| log.len() < count).unwrap();
        assert!(requests.len() >= count, "expected {count} requests, got {requests:#?}");
        requests.clone()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.listener.unblock();
    }
}

fn record(incoming: &mut tiny_http::Request) -> Request {
    let mut body = String::new();
    let _ = incoming.as_reader().read_to_string(&mut body);
    let headers = incoming.headers().iter().map(|header| (header.field.to_string(), header.value.to_string()));
    Request { method: incoming.method().to_string(), path: incoming.url().into(), headers: headers.collect(), body }
}

fn respond(incoming: tiny_http::Request, status: u16, reply: Reply) {
    let header = |(name, value): (String, String)| tiny_http::Header::from_bytes(name, value).unwrap();
    let headers = reply.headers.into_iter().map(header).collect();
    let response = tiny_http::Response::new(status.into(), headers, reply.body, Some(reply.length as usize), None);
    let _ = incoming.respond(response.with_chunked_threshold(usize::MAX));
}
