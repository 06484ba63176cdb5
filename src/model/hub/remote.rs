//! A file behind a URL, read in ranges.

use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use ureq::http::StatusCode;
use ureq::http::header::CONTENT_RANGE;

use super::client::{Answer, Client, origin};
use super::fetched::Start;
use crate::model::source::Opened;
use crate::secrets;
use crate::size::{KIB, LARGEST, MIB};

/// The size of each request; the last repeats. Two cover a safetensors header, and four a GGUF's vocabulary.
const RANGES: [u64; 4] = [32 * KIB, 128 * KIB, 2 * MIB, 8 * MIB];
/// A body up to this size is read to its end, which frees the connection for the next file.
const DRAINED: u64 = 128 * KIB;
/// The most that is read to learn the length of a file whose server does not state it.
const UNSTATED_LIMIT: u64 = 32 * MIB;

/// What is escaped in one segment of a URL's path.
pub const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

#[derive(Clone)]
pub struct Remote {
    client: Arc<Client>,
    url: String,
}

impl Remote {
    /// A URL as the user typed it, perhaps with spaces and accents.
    pub(super) fn parse(client: Arc<Client>, url: &str) -> Result<Self> {
        const UNTYPABLE: &AsciiSet = &CONTROLS.add(b' ');
        let url = utf8_percent_encode(url.split('#').next().unwrap_or_default(), UNTYPABLE).to_string();
        ensure!(origin(&url).is_some(), "{}: not an http or https URL", secrets::url(&url));
        Ok(Self { client, url })
    }

    pub(super) fn under(client: Arc<Client>, folder: &str, name: &str) -> Self {
        Self { client, url: format!("{folder}/{}", utf8_percent_encode(name, PATH)) }
    }

    /// The folder, the file's name, and the query with its `?`.
    fn parts(&self) -> (&str, &str, &str) {
        let (address, query) = self.url.split_at(self.url.find('?').unwrap_or(self.url.len()));
        let (folder, name) = address.rsplit_once('/').unwrap_or_default();
        (folder, name, query)
    }

    pub fn file_name(&self) -> String {
        percent_decode_str(self.parts().1).decode_utf8_lossy().into_owned()
    }

    pub fn sibling(&self, name: &str) -> Self {
        let (folder, _, query) = self.parts();
        let mut sibling = Self::under(self.client.clone(), folder, name);
        sibling.url += query;
        sibling
    }

    /// Offline, a file that is not cached is as good as absent: the tool cannot have it either.
    pub fn exists(&self) -> Result<bool> {
        if self.client.offline {
            return Ok(false);
        }
        self.client.fetched.existence.get_or_fetch(&self.url, || {
            let answer = self.client.get(&self.url, Some(&(0..1)))?;
            match answer.response.status() {
                StatusCode::NOT_FOUND => Ok(false),
                StatusCode::RANGE_NOT_SATISFIABLE => Ok(true),
                _ => self.client.accept(answer).map(|_| true),
            }
        })
    }

    /// The network is asked only for what lies beyond the part that was read before.
    pub fn open(&self) -> Result<Opened> {
        let known = self.client.fetched.starts.lock().get(&self.url).cloned();
        let is_new = known.is_none();
        let Start { bytes, length } = known.unwrap_or_default();
        let (end, body) = (bytes.len() as u64, Box::new(io::Cursor::new(bytes)));
        let mut reader =
            Ranges { remote: self.clone(), body, position: 0, end, length, requests: usize::from(!is_new) };
        if is_new {
            reader.fetch()?;
            let start = Start { bytes: Vec::new(), length: reader.length };
            self.client.fetched.starts.lock().insert(self.url.clone(), start);
        }
        Ok(Opened { length: reader.length, reader: Box::new(reader) })
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        secrets::url(&self.url).fmt(f)
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Remote({self})")
    }
}

struct Ranges {
    remote: Remote,
    /// The file from `position` to `end`.
    body: Box<dyn Read>,
    position: u64,
    end: u64,
    length: u64,
    requests: usize,
}

impl Ranges {
    fn fetch(&mut self) -> Result<()> {
        let client = self.remote.client.clone();
        let size = RANGES[self.requests.min(RANGES.len() - 1)];
        // The hub signs a redirect for one range only, so each request starts again from the original URL.
        let answer = client.get(&self.remote.url, Some(&(self.position..self.position + size)))?;
        self.requests += 1;
        // Only an empty file has no first byte.
        if self.position == 0 && answer.response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(());
        }
        let answer = client.accept(answer)?;
        let extent = extent(&answer)?;
        self.body = Box::new(answer.response.into_body().into_reader());
        let (first, end, length) = match extent {
            Some(extent) => extent,
            None => self.buffer(UNSTATED_LIMIT).map(|length| (0, length, length))?,
        };
        ensure!(extent.is_some() || length < UNSTATED_LIMIT, "the server does not give the file's size");
        ensure!(length <= LARGEST && end <= length, "the server gives an impossible size");
        ensure!(first <= self.position && (self.position < end || length == 0), "the server sent the wrong range");
        ensure!(self.requests == 1 || length == self.length, "the file changed while it was read");
        if end - first <= DRAINED {
            self.buffer(DRAINED + 1)?;
        }
        io::copy(&mut self.body.by_ref().take(self.position - first), &mut io::sink())
            .map_err(|e| client.explain(e))?;
        (self.end, self.length) = (end, length);
        Ok(())
    }

    /// Moves the body into memory, up to `limit`, and returns its length.
    fn buffer(&mut self, limit: u64) -> Result<u64> {
        let mut bytes = Vec::new();
        self.body.by_ref().take(limit).read_to_end(&mut bytes).map_err(|error| self.remote.client.explain(error))?;
        let length = bytes.len() as u64;
        self.body = Box::new(io::Cursor::new(bytes));
        Ok(length)
    }

    fn next(&mut self, buffer: &mut [u8]) -> Result<usize> {
        if self.position == self.length || buffer.is_empty() {
            return Ok(0);
        }
        if self.position == self.end {
            self.fetch()?;
        }
        let mut rest = self.body.by_ref().take(self.end - self.position);
        let count = rest.read(buffer).map_err(|error| self.remote.client.explain(error))?;
        ensure!(count > 0, "the server broke off");
        let mut starts = self.remote.client.fetched.starts.lock();
        let known = starts.get_mut(&self.remote.url).map(|start| &mut start.bytes);
        if let Some(bytes) = known.filter(|bytes| bytes.len() as u64 == self.position) {
            bytes.extend(&buffer[..count]);
        }
        self.position += count as u64;
        Ok(count)
    }
}

impl Read for Ranges {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Never `UnexpectedEof`, which a parser would take for a damaged file.
        self.next(buffer).map_err(|error| io::Error::other(format!("{error:#}")))
    }
}

/// Where the body starts and ends in the file, and the file's length. A server may ignore the range and send it all.
fn extent(answer: &Answer) -> Result<Option<(u64, u64, u64)>> {
    if answer.response.status() != StatusCode::PARTIAL_CONTENT {
        return Ok(answer.response.body().content_length().map(|length| (0, length, length)));
    }
    answer.header(CONTENT_RANGE).and_then(content_range).context("the server does not give the file's size").map(Some)
}

fn content_range(header: &str) -> Option<(u64, u64, u64)> {
    let (range, length) = header.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?, last.parse::<u64>().ok()?.checked_add(1)?, length.parse().ok()?))
}
