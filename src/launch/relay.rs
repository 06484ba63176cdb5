//! Passes the tool's stderr on, and looks out for phrases in it. A stalled reader never holds up a signal.

use std::fs::File;
use std::io::{self, IsTerminal, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};

use crate::{os, terminal};

const CHUNK: usize = 16 * 1024;
/// The most that a pipe can hold (`/proc/sys/fs/pipe-max-size`). Any more after the tool's end is another program's.
const LARGEST_PIPE: usize = 1 << 20;
/// A phrase older than this at the tool's end is not what it died of.
const RECENT: Duration = Duration::from_secs(30);
/// What the ggml engines print when they get past a failed allocation.
const RECOVERED: &str = "retrying without pipeline parallelism";

pub struct Relay {
    /// Weak, because the tool must see the channel close when the reader does.
    source: Weak<File>,
    last_seen: Arc<Mutex<Option<Instant>>>,
    /// Closing it tells the copying thread that the tool has ended.
    running: Option<PipeWriter>,
    /// Brings the source back if another program still has it open.
    done: mpsc::Receiver<Option<File>>,
}

/// The two ends of the tool's new stderr: ours, and the tool's. It is a terminal if the real one is.
pub fn channel() -> io::Result<(OwnedFd, OwnedFd)> {
    if !io::stderr().is_terminal() {
        return io::pipe().map(|(reader, writer)| (reader.into(), writer.into()));
    }
    let pty = nix::pty::openpty(None, None)?;
    // The real terminal processes the output.
    let mut modes = tcgetattr(&pty.slave)?;
    modes.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&pty.slave, SetArg::TCSANOW, &modes)?;
    for end in [&pty.master, &pty.slave] {
        fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    copy_size(&pty.master);
    Ok((pty.master, pty.slave))
}

impl Relay {
    pub fn start(source: OwnedFd, phrases: Vec<String>) -> io::Result<Self> {
        let (source, last_seen, (ended, running)) = (Arc::new(File::from(source)), Arc::default(), io::pipe()?);
        let (weak, mut scanner) =
            (Arc::downgrade(&source), PhraseScanner { phrases, window: Vec::new(), last_seen: Arc::clone(&last_seen) });
        let done =
            in_background(move || copy(&source, &ended, &mut scanner).then(|| source.try_clone().ok()).flatten());
        Ok(Self { source: weak, last_seen, running: Some(running), done })
    }

    pub fn resize(&self) {
        self.source.upgrade().inspect(copy_size);
    }

    /// For after the tool's end. Returns whether all that it wrote has been passed on.
    pub fn drain(&mut self, timeout: Duration) -> bool {
        self.running = None;
        match self.done.recv_timeout(timeout) {
            Err(RecvTimeoutError::Timeout) => return false,
            // A program that the tool opened for the user would die of SIGPIPE at its next message.
            Ok(Some(source)) => _ = Command::new("cat").stdin(source).stdout(io::stderr()).spawn(),
            _ => {}
        }
        true
    }

    /// Whether one of the phrases was among the tool's last words.
    pub fn said_phrase_before(&self, end: Instant) -> bool {
        self.last_seen.lock().is_ok_and(|when| when.is_some_and(|when| end.saturating_duration_since(when) < RECENT))
    }
}

/// `terminal::say` for a process that must not wait for a stalled reader.
pub fn say(text: String) {
    let _ = in_background(|| terminal::say(text)).recv_timeout(Duration::from_millis(250));
}

/// On a thread that takes no signals.
fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> mpsc::Receiver<T> {
    let (result, done) = mpsc::channel();
    let _ = os::with_signals_blocked(|| std::thread::Builder::new().spawn(move || result.send(work())));
    done
}

/// Until the source closes, or is empty once the tool has `ended`. Returns whether it is still open.
fn copy(mut source: &File, ended: &PipeReader, scanner: &mut PhraseScanner) -> bool {
    let (mut chunk, mut since_end) = ([0; CHUNK], 0);
    loop {
        // In this order, so that the source is looked at after the end is seen.
        let mut waits = [ended.as_fd(), source.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if poll(&mut waits, PollTimeout::NONE).is_err() {
            continue;
        }
        let [has_ended, has_output] = waits.map(|wait| wait.any().unwrap_or(true));
        if !has_output || since_end > LARGEST_PIPE {
            return true;
        }
        // A pty ends with an error.
        let Ok(length @ 1..) = source.read(&mut chunk) else { return false };
        since_end += if has_ended { length } else { 0 };
        scanner.scan(&chunk[..length]);
        // A full disk or a terminal that hung up would not end the tool if it ran bare; only a closed pipe would.
        if write_to_stderr(&chunk[..length]) == Err(Errno::EPIPE) {
            return false;
        }
    }
}

/// Without the standard library's lock, and even if another program has made the stream non-blocking.
fn write_to_stderr(mut bytes: &[u8]) -> nix::Result<()> {
    let stderr = io::stderr();
    while !bytes.is_empty() {
        match nix::unistd::write(&stderr, bytes) {
            Err(Errno::EAGAIN) => _ = poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

fn copy_size(pty: &impl AsRawFd) {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: both requests take a pointer to a `winsize`, and fail harmlessly on anything but a terminal.
    unsafe {
        if libc::ioctl(libc::STDERR_FILENO, libc::TIOCGWINSZ, &mut size) == 0 {
            libc::ioctl(pty.as_raw_fd(), libc::TIOCSWINSZ, &size);
        }
    }
}

struct PhraseScanner {
    phrases: Vec<String>,
    /// The end of the last chunk, since a phrase may be split.
    window: Vec<u8>,
    last_seen: Arc<Mutex<Option<Instant>>>,
}

impl PhraseScanner {
    fn scan(&mut self, chunk: &[u8]) {
        let seen_before = String::from_utf8_lossy(&self.window).len();
        self.window.extend(chunk);
        let text = String::from_utf8_lossy(&self.window);
        let end_of = |phrase: &str| text.rfind(phrase).map(|at| at + phrase.len()).filter(|&end| end > seen_before);
        let (phrase, recovered) = (self.phrases.iter().filter_map(|phrase| end_of(phrase)).max(), end_of(RECOVERED));
        if let (Some(_), Ok(mut last_seen)) = (phrase.or(recovered), self.last_seen.lock()) {
            *last_seen = (phrase > recovered).then(Instant::now);
        }
        let longest = self.phrases.iter().map(String::len).fold(RECOVERED.len(), usize::max);
        self.window.drain(..self.window.len().saturating_sub(longest));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The same however the output is cut into chunks.
    fn finds(output: &[u8]) -> bool {
        let verdicts = [1, 2, 7, CHUNK].map(|size| {
            let phrases = vec!["out of memory".into()];
            let mut scanner = PhraseScanner { phrases, window: Vec::new(), last_seen: Arc::default() };
            output.chunks(size).for_each(|chunk| scanner.scan(chunk));
            assert!(scanner.window.len() <= RECOVERED.len());
            scanner.last_seen.lock().unwrap().is_some()
        });
        assert_eq!(verdicts, [verdicts[0]; 4]);
        verdicts[0]
    }

    #[test]
    fn a_phrase_is_found_across_chunks_and_among_binary() {
        assert!(finds(b"\xff\0\xe2\x82 CUDA error: out of memory\xc3"));
        assert!(!finds(b"out of\nmemory"));
    }

    #[test]
    fn a_phrase_counts_only_shortly_before_the_end() {
        let counts = |age| {
            let last_seen = Arc::new(Mutex::new(Instant::now().checked_sub(age)));
            Relay { source: Weak::new(), last_seen, running: None, done: in_background(|| None) }
                .said_phrase_before(Instant::now())
        };
        assert_eq!([Duration::ZERO, RECENT].map(counts), [true, false]);
    }

    #[test]
    fn a_failure_that_the_tool_got_past_does_not_count() {
        assert!(!finds(b"out of memory\nretrying without pipeline parallelism\n"));
        assert!(finds(b"out of memory\nretrying without pipeline parallelism\nout of memory\n"));
    }
}
