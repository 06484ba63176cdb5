//! Launches that run in the background or at a terminal, and what they leave behind.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname, unlockpt};
use nix::sys::signal::{self, SigHandler, Signal, kill, killpg};
use nix::unistd::Pid;
use vramguard::internals::Process;

use super::fake_tool::{FakeTool, wait_until};
use super::gguf::Gguf;
use super::server::{Reply, Server};
use super::{Run, Sandbox};

/// A fake llama-server with these steps on a simulated card, and the 8B model as `m.gguf`.
pub fn llama_on(card: &str, steps: &str) -> (Sandbox, FakeTool) {
    let mut sandbox = Sandbox::with_cards(&[card]);
    let tool = FakeTool::install(&mut sandbox, "llama-server");
    tool.steps(steps);
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    // With no port, a launch that overlaps does not ask the usual one whether this server is ready.
    sandbox.set("VRAMGUARD_RAM", "64G").set("LLAMA_ARG_HOST", "server.sock");
    (sandbox, tool)
}

/// A loopback port that only a fake tool's `serve` can listen on.
pub struct Port {
    pub number: u16,
    _held: TcpListener,
}

impl Port {
    pub fn reserve() -> Self {
        let loopback = libc::in_addr { s_addr: u32::from_ne_bytes([127, 0, 0, 1]) };
        // SAFETY: all zeroes are a valid address, each pointer comes with its size, and the new socket is ours alone.
        // The standard library cannot bind without listening.
        let held = unsafe {
            let address =
                libc::sockaddr_in { sin_family: libc::AF_INET as _, sin_addr: loopback, ..std::mem::zeroed() };
            let socket = libc::socket(libc::AF_INET, libc::SOCK_STREAM, 0);
            libc::fcntl(socket, libc::F_SETFD, libc::FD_CLOEXEC);
            assert_eq!(libc::bind(socket, (&raw const address).cast(), size_of_val(&address) as _), 0);
            libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_REUSEPORT, (&1 as *const i32).cast(), 4);
            TcpListener::from_raw_fd(socket)
        };
        Self { number: held.local_addr().unwrap().port(), _held: held }
    }
}

/// A fake Ollama, whose address is a server of the test's own.
pub fn add_ollama(sandbox: &mut Sandbox) -> Server {
    let server = Server::start(|_| Reply::new(404, ""));
    FakeTool::install(sandbox.set("OLLAMA_HOST", server.url()), "ollama");
    server
}

/// A command line, split as a shell would, that ignores no signal however the tests were started.
pub fn command(sandbox: &Sandbox, line: &str) -> Command {
    let binary = |word: String| if word == "vramguard" { env!("CARGO_BIN_EXE_vramguard").into() } else { word };
    let words: Vec<String> = shlex::split(line).unwrap().into_iter().map(binary).collect();
    let mut command = sandbox.command(&words[0]);
    command.args(&words[1..]);
    before_exec(&mut command, || Signal::iterator().for_each(|signal| dispose(signal, SigHandler::SigDfl)));
    command
}

/// `prepare` may only make system calls.
pub fn before_exec(command: &mut Command, prepare: impl Fn() + Send + Sync + 'static) {
    // SAFETY: as above.
    unsafe {
        command.pre_exec(move || {
            prepare();
            Ok(())
        })
    };
}

pub fn dispose(signal: Signal, disposition: SigHandler) {
    // SAFETY: the tests only ignore signals or reset them.
    let _ = unsafe { signal::signal(signal, disposition) };
}

/// The leader of a process group, which does not outlive the test.
pub struct Running {
    pub child: Child,
    log: PathBuf,
}

impl Running {
    pub fn start(sandbox: &Sandbox, line: &str) -> Self {
        Self::logged(sandbox, &mut command(sandbox, line))
    }

    pub fn logged(sandbox: &Sandbox, command: &mut Command) -> Self {
        let (file, log) = tempfile::NamedTempFile::new_in(sandbox.path("")).unwrap().keep().unwrap();
        Self { child: command.process_group(0).stderr(file).spawn().unwrap(), log }
    }

    pub fn piped(command: &mut Command) -> Self {
        Self { child: command.process_group(0).stderr(Stdio::piped()).spawn().unwrap(), log: "/dev/null".into() }
    }

    pub fn pid(&self) -> i32 {
        self.child.id().cast_signed()
    }

    pub fn signal(&self, signal: Signal) {
        send(self.pid(), signal);
    }

    pub fn signal_group(&self, signal: Signal) {
        killpg(Pid::from_raw(self.pid()), signal).unwrap();
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_line(&self, text: &str) {
        wait_until(text, || self.stderr().contains(text));
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the end of the launch", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    #[track_caller]
    pub fn finish(&mut self, sandbox: &Sandbox) -> Run {
        let status = self.wait();
        sandbox.finish(std::process::Output { status, stdout: Vec::new(), stderr: self.stderr().into() })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = killpg(Pid::from_raw(self.pid()), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

pub fn send(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

pub fn parent(pid: i32) -> i32 {
    Process::find(pid.cast_unsigned()).unwrap().parent.cast_signed()
}

pub fn is_gone(pid: i32) -> bool {
    Process::find(pid.cast_unsigned()).is_none_or(|process| process.ended)
}

pub fn children(pid: i32) -> Vec<i32> {
    all_pids().filter(|&other| status(other, "PPid") == pid.to_string()).collect()
}

/// The live processes that were started in this sandbox, however they have detached themselves.
pub fn survivors(sandbox: &Sandbox) -> Vec<i32> {
    let folder = sandbox.path("").canonicalize().unwrap();
    all_pids().filter(|pid| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd == folder)).collect()
}

fn all_pids() -> impl Iterator<Item = i32> {
    fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// A field of `/proc/PID/status`; empty once the process is gone.
pub fn status(pid: i32, field: &str) -> String {
    let text = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap_or_default().trim().to_owned()
}

pub fn is_suspended(pid: i32) -> bool {
    status(pid, "State").starts_with('T')
}

/// The start of a command line that runs the rest in namespaces of its own. Many containers forbid that,
/// and there the test is skipped, unless `CI` is set.
pub fn unshare(options: &str) -> Option<String> {
    let line = format!("unshare --user --map-root-user {options}");
    let allowed = command(&Sandbox::new(), &format!("{line} true")).output().is_ok_and(|ran| ran.status.success());
    if !allowed {
        assert!(std::env::var_os("CI").is_none(), "CI must run every test, but `{line}` is not allowed here");
        let _ = writeln!(std::io::stderr(), "skipped, as `{line}` is not allowed here");
    }
    allowed.then_some(line)
}

/// Our side of a pty. Dropping it hangs up.
pub struct Terminal {
    master: PtyMaster,
    unread: String,
}

impl Terminal {
    /// Runs `command` as the controlling process of a new terminal, 100 columns wide.
    pub fn start(mut command: Command) -> (Self, Running) {
        // `ptsname` has one buffer for all threads.
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        fcntl(&master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        // SAFETY: the lock keeps other callers out.
        let name = TURN.lock().map(|_turn| unsafe { ptsname(&master) }).unwrap().unwrap();
        let open = || {
            nix::fcntl::open(&*name, OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC, nix::sys::stat::Mode::empty())
        };
        let stream = || File::from(open().unwrap());
        command.stdin(stream()).stdout(stream()).stderr(stream());
        before_exec(&mut command, || {
            let _ = nix::unistd::setsid();
            // SAFETY: this request takes no pointer.
            unsafe { libc::ioctl(0, libc::TIOCSCTTY as _, 0) };
        });
        let terminal = Self { master, unread: String::new() };
        terminal.resize(100);
        (terminal, Running { child: command.spawn().unwrap(), log: "/dev/null".into() })
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, columns: u16) {
        let size = libc::winsize { ws_row: 24, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the request takes a pointer to a `winsize`.
        assert_eq!(unsafe { libc::ioctl(self.master.as_raw_fd(), libc::TIOCSWINSZ, &size) }, 0);
    }

    /// Waits for `text`, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        wait_until(&format!("{text:?} on the terminal"), || {
            let mut bytes = Vec::new();
            let _ = self.master.read_to_end(&mut bytes);
            self.unread += &String::from_utf8_lossy(&bytes);
            self.unread.contains(text)
        });
        let (before, after) = self.unread.split_once(text).map(|(a, b)| (a.to_owned(), b.to_owned())).unwrap();
        self.unread = after;
        before
    }
}
