//! Real containers under Podman, and a mock engine for what needs GPUs.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    os::unix::net::UnixListener,
    path::PathBuf,
    process::Command,
    sync::mpsc,
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{site::*, terminal::Terminal};

const IMAGE: &str = "--image localhost/busybox";
/// Shell that waits for [`Site::release`], and not for ever.
const WAIT: &str = "for n in $(seq 3000); do [ -e open ] && break; sleep 0.02; done";

/// Only a manifest needs its type, and the other answers do not mind it.
const MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";

/// A Podman of its own with one image, a host, and an agent `a` that uses it.
struct Dock {
    site: Site,
    /// Podman needs short paths.
    folder: tempfile::TempDir,
    registry: String,
}

impl Dock {
    fn new() -> Option<Self> {
        let has = |program| Command::new(program).arg("--help").output().is_ok();
        let is_installed = ["podman", "runc", "busybox", "catatonit"].into_iter().all(has);
        if lacks("root, podman, runc, catatonit and busybox-static", is_root() && is_installed) {
            return None;
        }
        let mut dock = Self {
            site: Site::host("grace = '1s'"),
            folder: tempfile::tempdir().unwrap(),
            registry: String::new(),
        };
        let folder = dock.folder.path().display().to_string();
        let settings = format!(
            "[containers]\ndefault_ulimits = ['nofile=1024:1024', 'nproc=4096:4096']\n\
             [engine]\nruntime = 'runc'\ncgroup_manager = 'cgroupfs'\nevents_logger = 'none'\nlock_type = 'file'\ntmp_dir = '{folder}/tmp'\n"
        );
        fs::write(format!("{folder}/containers.conf"), settings).unwrap();
        let registry = TcpListener::bind("127.0.0.1:0").unwrap();
        dock.registry = registry.local_addr().unwrap().to_string();
        let trust = format!("[[registry]]\nlocation = '{}'\ninsecure = true", dock.registry);
        fs::write(format!("{folder}/registries.conf"), trust).unwrap();
        serve_images(registry, dock.folder.path().join("images"));
        let image = "mkdir -p tree/bin && cp $(command -v busybox) tree/bin && chroot tree /bin/busybox --install -s /bin && tar -C tree -cf tree.tar .";
        assert!(
            Command::new("sh").args(["-c", image]).current_dir(&folder).status().unwrap().success()
        );
        dock.podman_ok(&format!("import -c CMD=/bin/false {folder}/tree.tar localhost/busybox"));
        dock.start_engine();
        dock.start_agent();
        Some(dock)
    }

    fn start_engine(&mut self) {
        let socket = self.folder.path().join("sock");
        let _ = fs::remove_file(&socket);
        self.site.start(
            "podman",
            self.podman(&format!("system service --time 0 unix://{}", socket.display())),
        );
        until(|| socket.exists());
    }

    fn start_agent(&mut self) {
        self.site.start_agent(
            "a",
            &format!("--cpus 2 --gpus 1 --engine {}/sock", self.folder.path().display()),
        );
    }

    fn podman(&self, line: &str) -> Command {
        let (folder, mut podman) = (self.folder.path(), Command::new("podman"));
        podman
            .env("CONTAINERS_CONF", folder.join("containers.conf"))
            .env("CONTAINERS_REGISTRIES_CONF", folder.join("registries.conf"));
        podman.arg("--root").arg(folder.join("root")).arg("--runroot").arg(folder.join("run"));
        podman.current_dir(folder).arg("--storage-driver=vfs").args(line.split(' '));
        podman
    }

    fn podman_ok(&self, line: &str) -> String {
        let output = self.podman(line).output().unwrap();
        assert!(output.status.success(), "{line}: {}", text(&output.stderr));
        text(&output.stdout)
    }

    fn assert_none_is_left(&self) {
        assert_eq!(self.podman_ok("ps --all --quiet"), "");
    }
}

impl Drop for Dock {
    fn drop(&mut self) {
        let _ = self.podman("rm --all --force --time 0").output();
    }
}

#[test]
fn a_container_has_the_folder_its_mounts_and_only_its_own_variables_and_no_privilege() {
    let Some(mut dock) = Dock::new() else { return };
    dock.site.start_agent("plain", "--cpus 1");
    let (site, data) = (&dock.site, tempfile::tempdir().unwrap());
    fs::write(data.path().join("input"), "data").unwrap();
    let script = "echo $HEDDLE_NODE $OWN [$HEDDLE_HOME] $NVIDIA_VISIBLE_DEVICES $(id -u) $(cat /data/input) > said
        touch /data/new || df -m /dev/shm | awk 'NR == 2 { print $2 }'
        grep -E 'CapEff|NoNewPrivs' /proc/self/status | cut -f2; printf '\\377\\0'; exit 7";
    let flags =
        format!("{IMAGE} --memory 300M --env OWN=mine --mount {}:/data:ro", data.path().display());
    let output =
        site.output(&format!("run {flags} -- sh -c {}", shlex::try_quote(script).unwrap()));
    assert!(text(&output.stderr).contains("Read-only file system"), "{}", text(&output.stderr));
    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(7), &b"300\n0000000000000000\n1\n\xff\0"[..])
    );
    assert_eq!(site.read("said"), "a mine [] void 0 data\n");
    assert_eq!(site.ok(&format!("run {IMAGE} -- echo")), "\n");
    site.fails(&format!("run {IMAGE} --mount /missing -- true"), "cannot mount /missing");
    site.fails(&format!("run {IMAGE} --cwd / -- true"), "mounted at /");
    site.fails("run --image 'a b' -- true", "not an image's name");
    site.fails("run --mount /tmp -- true", "needs --image");
    dock.assert_none_is_left();
}

#[test]
fn another_users_container_runs_as_them_and_mounts_only_what_they_can_open() {
    let Some(mut dock) = Dock::new() else { return };
    dock.site.open_to_all();
    dock.site.run(
        "",
        "umask 022; mkdir -p locked/inner shown; chmod 700 locked; ln -s locked/inner link",
    );
    let by_nobody = |flags: &str, script: &str| {
        let run = dock.site.command(&format!("run {IMAGE} {flags} -- sh -c '{script}'"));
        through(&words("setpriv --reuid nobody --regid 65534 --clear-groups"), run)
    };
    let script = "id -u; touch mine; echo 1 > $HEDDLE_PROGRESS; ls -d /shown";
    assert_eq!(ok(by_nobody("--mount shown:/shown", script)), "65534\n/shown\n");
    assert_eq!(
        std::os::unix::fs::MetadataExt::uid(&dock.site.path("mine").metadata().unwrap()),
        65_534
    );
    fails(by_nobody("--mount link", "true"), "Permission denied");
    // The engine must not make a mount point, as root, where the user could not.
    fails(by_nobody("--mount shown:/shown --mount mine:/shown/new", "true"), "ead-only");
    assert!(!dock.site.path("shown/new").exists());
    let folder = dock.site.path("").file_name().unwrap().to_string_lossy().into_owned();
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&folder));
    dock.assert_none_is_left();
}

#[test]
fn a_container_is_limited_measured_and_stopped_as_a_process_is() {
    let Some(dock) = Dock::new() else { return };
    let site = &dock.site;
    site.fails(
        &format!(
            "run {IMAGE} --memory 40M -- sh -c '{}'",
            "dd if=/dev/zero of=/dev/null bs=100M count=1"
        ),
        "killed for memory",
    );
    let survivor = site.submit(
        &format!("{IMAGE} --memory 40M"),
        &format!("dd if=/dev/zero of=/dev/null bs=100M count=1; {WAIT}"),
    );
    assert!(site.ended(survivor)["reason"].as_str().unwrap().contains("killed for memory"));
    for (trap, expected) in [("echo bye; exit 5", 5), ("", 137)] {
        let id =
            site.submit(IMAGE, &format!("trap '{trap}' TERM; echo 0.5 > $HEDDLE_PROGRESS; {WAIT}"));
        until(|| site.show(id)["attempts"][0]["progress"] == 0.5);
        site.ok(&format!("cancel {id}"));
        let attempt = site.ended(id);
        assert_eq!(
            (&attempt["state"], &attempt["exit_code"]),
            (&json!("cancelled"), &json!(expected))
        );
        assert!(attempt["cpu_ms"].is_u64() && attempt["peak_memory_mib"].is_u64(), "{attempt}");
        assert_eq!(site.ok(&format!("logs {id}")).contains("bye"), expected == 5);
    }
    dock.assert_none_is_left();
}

fn keeper_of(site: &Site) -> u32 {
    let tag = format!("HEDDLE_TASK_TAG={}", site.path("home").display());
    let pids = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let mut keepers = pids.filter(|pid: &u32| {
        fs::read(format!("/proc/{pid}/environ")).is_ok_and(|e| e.starts_with(tag.as_bytes()))
    });
    keepers.next().unwrap()
}

#[test]
fn a_container_outlives_its_agent_but_not_its_keeper_or_supervisor() {
    let Some(mut dock) = Dock::new() else { return };
    let begin = |site: &Site| {
        let id = site.submit(IMAGE, &format!("touch $HEDDLE_JOB_ID; {WAIT}; echo done"));
        until(|| site.path(id.to_string()).exists());
        id
    };
    for is_supervisor in [false, true] {
        let (id, keeper) = (begin(&dock.site), keeper_of(&dock.site));
        let stat = fs::read_to_string(format!("/proc/{keeper}/stat")).unwrap();
        signal(
            if is_supervisor { stat.split(' ').nth(3).unwrap().parse().unwrap() } else { keeper },
            Signal::KILL,
        );
        assert_eq!(dock.site.ended(id)["state"], "lost");
        dock.assert_none_is_left();
    }
    let id = begin(&dock.site);
    dock.site.kill("a");
    dock.site.release();
    dock.start_agent();
    assert_eq!(dock.site.ended(id)["state"], "succeeded");
    assert_eq!(dock.site.ok(&format!("logs {id}")), "done\n");
}

#[test]
fn an_engine_that_dies_gets_no_work_and_its_containers_keep_their_room_until_it_is_back() {
    let Some(mut dock) = Dock::new() else { return };
    let id = dock.site.submit(IMAGE, &format!("echo early; touch begun; {WAIT}"));
    until(|| dock.site.path("begun").exists());
    dock.site.kill("podman");
    let next = dock.site.submit(&format!("{IMAGE} --retries 1"), "true");
    dock.site.ok(&format!("cancel {id}"));
    until(|| dock.site.node()["labels"] == json!({}));
    assert_eq!(
        (&dock.site.show(id)["state"], &dock.site.show(next)["state"]),
        (&json!("running"), &json!("pending"))
    );
    dock.start_engine();
    assert_eq!(dock.site.ended(id)["state"], "cancelled");
    dock.site.fails(&format!("logs {id}"), "engine was away");
    dock.site.ok(&format!("wait {next}"));
    dock.assert_none_is_left();
}

/// Answers one HTTP request, given its first line and its body.
fn answer(stream: impl Read + Write, reply: impl FnOnce(&str, &[u8]) -> (u16, Vec<u8>)) {
    let mut reader = BufReader::new(stream);
    // Podman tries TLS first.
    if !reader.fill_buf().is_ok_and(|start| start.first().is_some_and(u8::is_ascii_uppercase)) {
        return;
    }
    let head: Vec<_> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).unwrap();
    let (status, body) = reply(&head[0], &body);
    let head = format!(
        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-type: {MANIFEST}\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    let _ = reader.get_mut().write_all(&[head.as_bytes(), &body].concat());
}

/// A registry with one image, `far`, which `podman push` has written to the folder.
fn serve_images(socket: TcpListener, folder: PathBuf) {
    let reply = move |request: &str, _: &[u8]| {
        let file = match request.split([' ', ':']).collect::<Vec<_>>()[..] {
            [_, "/v2/", _] => return (200, Vec::new()),
            [_, "/v2/far/manifests/latest", _] => "manifest.json",
            [_, "/v2/far/blobs/sha256", digest, _] => digest,
            _ => return (404, Vec::new()),
        };
        (200, fs::read(folder.join(file)).unwrap())
    };
    std::thread::spawn(move || {
        socket.incoming().for_each(|stream| answer(stream.unwrap(), &reply))
    });
}

#[test]
fn a_missing_image_is_pulled() {
    let Some(dock) = Dock::new() else { return };
    dock.podman_ok(&format!(
        "push --format=v2s2 localhost/busybox dir:{}/images",
        dock.folder.path().display()
    ));
    dock.podman_ok("rmi --all");
    assert_eq!(dock.site.run(&format!("--image {}/far", dock.registry), "echo pulled"), "pulled\n");
    dock.site
        .fails(&format!("run --image {}/typo:1 -- true", dock.registry), "cannot get the image");
}

/// Serves just enough to be asked to make a container, and forgets its GPUs. Gives each such request.
fn mock_engine(
    socket: UnixListener,
    name: &'static str,
    version: &'static str,
) -> mpsc::Receiver<Value> {
    let (sender, requests) = mpsc::channel();
    let reply = move |request: &str, body: &[u8]| {
        let (status, reply) = match () {
            () if request.contains("/version") => (
                200,
                json!({ "ApiVersion": "1.41", "Components": [{ "Name": name, "Version": version }] }),
            ),
            () if request.contains("/containers/create") => {
                sender.send(serde_json::from_slice(body).unwrap()).unwrap();
                (201, json!({ "Id": "x", "Warnings": [] }))
            }
            () if request.contains("/attach") => {
                (500, json!({ "message": "the mock goes no further" }))
            }
            () => (200, json!({})),
        };
        (status, reply.to_string().into())
    };
    std::thread::spawn(move || {
        socket.incoming().for_each(|stream| answer(stream.unwrap(), &reply))
    });
    requests
}

#[test]
fn gpus_are_asked_for_in_each_engines_way_and_never_dropped_in_silence() {
    let cases = [
        (
            "Engine",
            "28.2.2",
            "dropped the request",
            Some(json!({ "Driver": "nvidia", "DeviceIDs": ["GPU-x"], "Capabilities": [["gpu"]] })),
        ),
        ("Podman Engine", "5.3.2", "would ignore the request", None),
        (
            "Podman Engine",
            "5.10.0-dev",
            "goes no further",
            Some(json!({ "Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=GPU-x"] })),
        ),
    ];
    for (name, version, cause, expected) in cases {
        let (mut site, folder) = (Site::host(""), tempfile::tempdir().unwrap());
        let socket = folder.path().join("sock");
        let requests = mock_engine(UnixListener::bind(&socket).unwrap(), name, version);
        site.start_agent("a", &format!("--device gpu=GPU-x --engine {}", socket.display()));
        site.fails("run --image cuda --gpus 1 -- true", cause);
        assert_eq!(
            requests.try_recv().ok().map(|body| body["HostConfig"]["DeviceRequests"][0].clone()),
            expected
        );
        assert_eq!(site.node()["free"]["gpu_millis"], 1_000);
    }
}

#[test]
fn staged_files_are_in_a_container_wherever_it_runs() {
    let Some(dock) = Dock::new() else { return };
    dock.site.write("data", "staged");
    assert_eq!(dock.site.run(&format!("{IMAGE} --file data"), "cat data; ls"), "stageddata\n");
    assert_eq!(
        dock.site.run(&format!("{IMAGE} --file data=x --cwd ."), "cat $HEDDLE_FILES/x"),
        "staged"
    );
}

#[test]
fn a_container_has_input_a_terminal_visitors_and_its_warning() {
    let Some(dock) = Dock::new() else { return };
    let site = &dock.site;
    let piped = through(
        &words(r#"sh -c 'echo given | "$@"' sh"#),
        site.command(&format!("run {IMAGE} -- cat")),
    );
    assert_eq!(ok(piped), "given\n");
    Terminal::new(site.command(&format!("run {IMAGE} --pty -- sh"))).try_out_shell();

    let id = site.ok(&format!(
        "submit {IMAGE} --env OWN=mine -- sh -c 'touch /dev/shm/inside began; {WAIT}'"
    ));
    until(|| site.path("began").exists());
    assert_eq!(site.ok(&format!("exec {id} -- sh -c 'echo $OWN $(ls /dev/shm)'")), "mine inside\n");
    Terminal::new(site.command(&format!("exec {id} --pty -- sh"))).try_out_shell();
    site.ok(&format!("cancel {id}"));

    let script = format!("trap \"echo warned; exit\" USR1; {WAIT}");
    assert_eq!(
        site.ok(&format!("run {IMAGE} --time-limit 1m --signal USR1@55s -- sh -c '{script}'")),
        "warned\n"
    );
    until(|| dock.podman_ok("ps --all --quiet").is_empty());
}
