//! A PostgreSQL server of a test's own.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::site::*;

pub(crate) struct Postgres {
    folder: tempfile::TempDir,
    programs: PathBuf,
    wrapper: Vec<String>,
    port: String,
    server: Option<Child>,
}

impl Postgres {
    /// It runs through `wrapper`, and listens on no port unless `settings` says so.
    pub(crate) fn new(wrapper: &[String], settings: &str) -> Option<Self> {
        let debian = fs::read_dir("/usr/lib/postgresql")
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path().join("bin"));
        let path = std::env::var_os("PATH").unwrap();
        let programs = debian
            .chain(std::env::split_paths(&path))
            .find(|folder| folder.join("initdb").exists());
        if lacks("PostgreSQL's server", programs.is_some()) {
            return None;
        }
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o777)).unwrap();
        // It refuses to run as root.
        let unprivileged =
            if is_root() { "setpriv --reuid nobody --regid 65534 --clear-groups" } else { "" };
        let mut new = Self {
            folder,
            programs: programs?,
            wrapper: [wrapper, &words(unprivileged)].concat(),
            port: settings
                .lines()
                .find_map(|line| line.strip_prefix("port = "))
                .unwrap_or("5432")
                .into(),
            server: None,
        };
        ok(new.command("initdb --no-sync -A trust -U heddle -E UTF8 --locale C data"));
        let all = format!(
            "listen_addresses = ''\nunix_socket_directories = '{}'\nshared_buffers = 32MB\n{settings}",
            new.folder.path().display()
        );
        fs::write(new.path("data/postgresql.conf"), all).unwrap();
        fs::write(new.path("data/pg_hba.conf"), "local all all trust\nhost all all all trust")
            .unwrap();
        new.start();
        Some(new)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn command(&self, line: &str) -> Command {
        let words = words(line);
        let mut command = Command::new(self.programs.join(&words[0]));
        command.args(&words[1..]).current_dir(self.folder.path());
        command
            .env("PGHOST", self.folder.path())
            .env("PGUSER", "heddle")
            .env("PGDATABASE", "postgres")
            .env("PGPORT", &self.port);
        through(&self.wrapper, command)
    }

    pub(crate) fn url(&self) -> String {
        format!("postgres://heddle@/postgres?host={}", self.folder.path().display())
    }

    #[track_caller]
    pub(crate) fn query(&self, sql: &str) -> String {
        ok(self.command(&format!("psql -XAtc {}", shlex::try_quote(sql).unwrap()))).trim().into()
    }

    pub(crate) fn start(&mut self) {
        until(|| {
            // It exits if what is left of its last run has yet to go.
            if self.server.as_mut().is_none_or(|server| server.try_wait().unwrap().is_some()) {
                self.server =
                    Some(self.command("postgres -D data").stderr(Stdio::null()).spawn().unwrap());
            }
            self.command("pg_isready").output().unwrap().status.success()
        });
    }

    /// Signals the server and each of its children.
    pub(crate) fn signal(&self, signal: Signal) {
        let Some(server) = self.server.as_ref().map(Child::id) else { return };
        let send = |pid: &str, signal| {
            _ = kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal)
        };
        send(&server.to_string(), Signal::STOP);
        let children = fs::read_to_string(format!("/proc/{server}/task/{server}/children"))
            .unwrap_or_default();
        children.split_whitespace().chain([&*server.to_string()]).for_each(|pid| send(pid, signal));
    }

    pub(crate) fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.server.take().into_iter().for_each(|mut server| _ = server.wait());
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Unlike KILL, this lets it free its shared memory.
        self.signal(Signal::CONT);
        if let Some(mut server) = self.server.take() {
            signal(server.id(), Signal::QUIT);
            let _ = server.wait();
        }
    }
}
