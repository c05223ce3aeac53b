//! A throwaway cluster, driven as a user would drive it.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::postgres::Postgres;

const PATIENCE: Duration = Duration::from_secs(60);

/// Shell that waits until the test calls [`Site::release`], or has ended.
pub(crate) const GATE: &str = "while [ ! -e open ] && [ -d home ]; do sleep 0.02; done";

#[track_caller]
pub(crate) fn until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "the condition never held");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Returns whether the test cannot run here, and then says so. In CI it fails instead.
pub(crate) fn lacks(what: &str, is_there: bool) -> bool {
    if !is_there {
        assert!(std::env::var_os("HEDDLE_SKIP_NO_TESTS").is_none(), "this test needs {what}");
        // The test harness would swallow `eprintln`.
        let test = std::thread::current();
        let _ = writeln!(io::stderr(), "SKIPPED {}: it needs {what}", test.name().unwrap());
    }
    !is_there
}

pub(crate) fn is_root() -> bool {
    rustix::process::getuid().is_root()
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub(crate) fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[track_caller]
pub(crate) fn ok(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{:?}: {}", command.get_args(), text(&output.stderr));
    text(&output.stdout)
}

#[track_caller]
pub(crate) fn fails(mut command: Command, cause: &str) {
    let output = command.output().unwrap();
    let message = text(&output.stderr);
    assert!(
        !output.status.success() && message.contains(cause),
        "{:?}: {message}",
        command.get_args()
    );
}

/// The command, run by a program that ends by executing its last arguments.
pub(crate) fn through(wrapper: &[String], command: Command) -> Command {
    let Some((program, args)) = wrapper.split_first() else { return command };
    let mut outer = Command::new(program);
    outer.args(args).arg(command.get_program()).args(command.get_args()).stdin(Stdio::null());
    for (key, value) in command.get_envs() {
        match value {
            Some(value) => outer.env(key, value),
            None => outer.env_remove(key),
        };
    }
    outer.current_dir(command.get_current_dir().unwrap_or(Path::new("/")));
    outer
}

pub(crate) fn words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap()
}

pub(crate) struct Site {
    folder: tempfile::TempDir,
    daemons: BTreeMap<String, Child>,
    program: PathBuf,
    /// With HEDDLE_TEST_POSTGRES set, hosts keep their state here.
    database: Option<Postgres>,
}

impl Site {
    pub(crate) fn empty() -> Self {
        // Longer than a socket's address, which must not matter.
        let folder = tempfile::Builder::new().prefix(&"heddle-test-".repeat(10)).tempdir().unwrap();
        fs::create_dir(folder.path().join("home")).unwrap();
        Self {
            folder,
            daemons: BTreeMap::new(),
            program: env!("CARGO_BIN_EXE_heddle").into(),
            database: None,
        }
    }

    /// A host, and no agent.
    pub(crate) fn host(config: &str) -> Self {
        let mut site = Self::empty();
        site.database =
            std::env::var_os("HEDDLE_TEST_POSTGRES").and_then(|_| Postgres::new(&[], ""));
        site.write("home/config.toml", config);
        site.start_host();
        site
    }

    /// A host, and one agent named `a`.
    pub(crate) fn new(config: &str, cpus: u32) -> Self {
        let mut site = Self::host(config);
        site.start_agent("a", &format!("--cpus {cpus}"));
        site
    }

    /// Lets other users work in the folder, and run the program.
    pub(crate) fn open_to_all(&mut self) {
        fs::set_permissions(self.folder.path(), PermissionsExt::from_mode(0o1777)).unwrap();
        let copy = self.path("heddle");
        if fs::hard_link(&self.program, &copy).is_err() {
            // Another thread's child could inherit a file that this process has open for writing.
            assert!(Command::new("cp").arg(&self.program).arg(&copy).status().unwrap().success());
        }
        self.program = copy;
    }

    /// Starts a host that listens on loopback, and gives its address.
    pub(crate) fn start_listening(&mut self, name: &str, mut command: Command) -> String {
        let before = self.read(&format!("{name}.log")).len();
        command.args(["--listen", "127.0.0.1:0"]);
        self.start(name, command);
        let address = || {
            Some(
                self.read(&format!("{name}.log"))[before..]
                    .split_once(", and at ")?
                    .1
                    .split_once('\n')?
                    .0
                    .to_owned(),
            )
        };
        until(|| address().is_some());
        address().unwrap()
    }

    /// As on another machine, whose `HEDDLE_HOME` is the folder of this name.
    pub(crate) fn on(&self, machine: &str, line: &str) -> Command {
        let mut command = self.command(line);
        command.env("HEDDLE_HOME", self.path(machine));
        command
    }

    /// The dashboard's address, with its last slash.
    pub(crate) fn web(&self) -> String {
        self.ok("web").split('#').next().unwrap().into()
    }

    /// The status and the body of a request to the dashboard's port.
    pub(crate) fn curl(&self, flags: &str, path: &str) -> (u16, String) {
        let mut curl = Command::new("curl");
        curl.args(["-s", "--noproxy", "*", "-w", "%{http_code}"])
            .args(words(flags))
            .arg(self.web() + path);
        let mut body = text(&curl.current_dir(self.path("")).output().unwrap().stdout);
        let status = body.split_off(body.len() - 3);
        (status.parse().unwrap(), body)
    }

    pub(crate) fn token(&self, flags: &str) -> String {
        self.ok(&format!("token create {flags}")).trim().into()
    }

    pub(crate) fn bearing(&self, token: &str, line: &str) -> Command {
        let mut command = self.on("nowhere", line);
        command.env("HEDDLE_TOKEN", token);
        command
    }

    /// Waits for a daemon to give up, and checks why it did.
    #[track_caller]
    pub(crate) fn exits(&mut self, name: &str, cause: &str) {
        until(|| self.daemons.get_mut(name).unwrap().try_wait().unwrap().is_some());
        let (status, log) =
            (self.daemons.remove(name).unwrap().wait().unwrap(), self.read(&format!("{name}.log")));
        assert!(!status.success() && log.contains(cause), "{log}");
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub(crate) fn release(&self) {
        self.write("open", "");
    }

    /// Waits for a task to write a process id to the file.
    pub(crate) fn pid_in(&self, name: &str) -> u32 {
        until(|| self.read(name).ends_with('\n'));
        self.read(name).trim().parse().unwrap()
    }

    /// `line` is split as a shell would split it.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.envs(self.database.iter().map(|database| ("HEDDLE_STORE", database.url())));
        command
            .args(shlex::split(line).unwrap())
            .current_dir(self.folder.path())
            .stdin(Stdio::null());
        command
            .env("HEDDLE_HOME", self.path("home"))
            .env_remove("HEDDLE_HOST")
            .env_remove("HEDDLE_TOKEN");
        command.env("XDG_CACHE_HOME", concat!(env!("CARGO_TARGET_TMPDIR"), "/cache"));
        // The machine's own GPUs and container engine are left alone.
        command.env("CUDA_VISIBLE_DEVICES", "").env("DOCKER_HOST", "none");
        command
    }

    pub(crate) fn spawn(&self, line: &str) -> Child {
        self.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub(crate) fn output(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    pub(crate) fn ok(&self, line: &str) -> String {
        ok(self.command(line))
    }

    #[track_caller]
    pub(crate) fn fails(&self, line: &str, cause: &str) {
        fails(self.command(line), cause)
    }

    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    pub(crate) fn submit(&self, flags: &str, script: &str) -> u64 {
        let script = shlex::try_quote(script).unwrap();
        self.ok(&format!("submit {flags} -- sh -c {script}")).trim().parse().unwrap()
    }

    pub(crate) fn show(&self, id: u64) -> Value {
        self.json(&format!("show {id}"))
    }

    #[track_caller]
    pub(crate) fn until_state(&self, id: u64, state: &str) {
        until(|| self.show(id)["state"] == state);
    }

    pub(crate) fn start(&mut self, name: &str, mut command: Command) {
        let log =
            fs::File::options().create(true).append(true).open(self.path(format!("{name}.log")));
        self.daemons.insert(name.into(), command.stderr(log.unwrap()).spawn().unwrap());
    }

    pub(crate) fn start_host(&mut self) {
        self.start("host", self.command("host"));
        until(|| self.output("nodes").status.success());
    }

    pub(crate) fn start_agent(&mut self, name: &str, flags: &str) {
        self.start(name, self.command(&format!("agent --name {name} {flags}")));
        self.until_node(name, "ready");
    }

    /// The first by name.
    pub(crate) fn node(&self) -> Value {
        self.json("nodes")[0].clone()
    }

    /// The standard output of a script that must succeed.
    #[track_caller]
    pub(crate) fn run(&self, flags: &str, script: &str) -> String {
        self.ok(&format!("run {flags} -- sh -c {}", shlex::try_quote(script).unwrap()))
    }

    /// Waits for the job's first attempt to end, and gives it.
    pub(crate) fn ended(&self, id: u64) -> Value {
        until(|| !self.show(id)["ended"].is_null());
        self.show(id)["attempts"][0].clone()
    }

    #[track_caller]
    pub(crate) fn until_node(&self, name: &str, state: &str) {
        let matches = |node: &Value| node["name"] == name && node["state"] == state;
        until(|| self.json("nodes").as_array().unwrap().iter().any(matches));
    }

    pub(crate) fn pid(&self, name: &str) -> u32 {
        self.daemons[name].id()
    }

    /// With SIGKILL.
    pub(crate) fn kill(&mut self, name: &str) {
        let mut child = self.daemons.remove(name).unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
    }

    /// Checks that the file has each of the lines exactly once, and no others.
    #[track_caller]
    pub(crate) fn assert_marks(
        &self,
        name: &str,
        expected: impl IntoIterator<Item = impl ToString>,
    ) {
        let mut expected: Vec<_> = expected.into_iter().map(|mark| mark.to_string()).collect();
        let mut marks: Vec<_> = self.read(name).lines().map(str::to_owned).collect();
        expected.sort();
        marks.sort();
        assert!(
            marks == expected,
            "{} marks, where {} distinct ones were due",
            marks.len(),
            expected.len()
        );
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        for name in Vec::from_iter(self.daemons.keys().cloned()) {
            self.kill(&name);
            if std::thread::panicking() {
                let log = self.read(&format!("{name}.log"));
                let lines = Vec::from_iter(log.lines());
                eprintln!("--- {name}\n{}", lines[lines.len().saturating_sub(20)..].join("\n"));
            }
        }
    }
}
