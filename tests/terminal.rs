//! A real pseudo-terminal, with a command on it.

use std::{
    fs::File,
    io::{Read, Write},
    process::{Child, Command},
    sync::{Arc, Mutex},
};

use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize},
};

use crate::site::*;

pub(crate) struct Terminal {
    keys: File,
    screen: Arc<Mutex<Vec<u8>>>,
    child: Child,
}

impl Terminal {
    pub(crate) fn new(command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keys = File::from(openpt(flags).unwrap());
        unlockpt(&keys).unwrap();
        tcsetwinsize(&keys, Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
        let side = || ioctl_tiocgptpeer(&keys, flags).unwrap();
        let child = through(&words("setsid --ctty"), command)
            .stdin(side())
            .stdout(side())
            .stderr(side())
            .spawn()
            .unwrap();
        let (screen, mut from) = (Arc::<Mutex<Vec<u8>>>::default(), keys.try_clone().unwrap());
        let shared = screen.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4_096];
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                shared.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self { keys, screen, child }
    }

    pub(crate) fn is_raw(&self) -> bool {
        !tcgetattr(&self.keys).unwrap().local_modes.contains(LocalModes::ICANON)
    }

    pub(crate) fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    pub(crate) fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.keys, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    #[track_caller]
    pub(crate) fn shows(&self, words: &str) {
        until(|| text(&self.screen.lock().unwrap()).contains(words));
    }

    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        until(|| self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }

    /// What a shell with a terminal must do, here or in a container. It leaves with status 7.
    pub(crate) fn try_out_shell(&mut self) {
        until(|| self.is_raw());
        self.press(
            "until [ \"$(stty size)\" = '30 100' ]; do sleep 0.02; done; echo sized$((1+1))\r",
        );
        self.shows("sized2");
        self.resize(44, 132);
        self.press(
            "until [ \"$(stty size)\" = '44 132' ]; do sleep 0.02; done; echo resized$((1+1))\r",
        );
        self.shows("resized2");
        self.press("sh -c 'echo asleep$((1+1)); exec sleep 1000'\r");
        self.shows("asleep2");
        self.press("\x03");
        self.shows("^C");
        self.press("echo status$?; exit 7\r");
        self.shows("status130");
        assert_eq!((self.exit_code(), self.is_raw()), (Some(7), false));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the terminal\n{:.2000}", text(&self.screen.lock().unwrap()));
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
