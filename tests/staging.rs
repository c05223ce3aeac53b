//! Files that travel with a job.

use std::{fs, os::unix::fs::MetadataExt};

use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::site::*;

#[test]
fn staged_files_reach_a_joined_node_once_as_they_were_at_submission() {
    let mut site = Site::empty();
    site.start_listening("host", site.command("host"));
    let mut data = vec![0_u8; 2_500_000];
    StdRng::seed_from_u64(1).fill(&mut data[..]);
    fs::create_dir(site.path("gone")).unwrap();
    site.write("gone/a b.bin", &data);
    site.write("gone/empty", "");
    site.write("expected", &data);
    let script = format!(
        "cmp 'a b.bin' {} && test ! -s nothing && stat -c %i ../cache/* | xargs",
        site.path("expected").display()
    );
    let mut submit =
        site.command("submit --tasks 6 --file 'a b.bin' --file empty=nothing -- sh -c");
    submit.arg(script).current_dir(site.path("gone"));
    let id = ok(submit);
    fs::remove_dir_all(site.path("gone")).unwrap();
    site.kill("host");
    site.start_listening("host", site.command("host"));
    let join = format!("agent --name far --cpus 3 --allow-root --join {}", site.token(""));
    site.start("far", site.on("far", &join));
    site.ok(&format!("wait {id}"));
    let inodes = Vec::from_iter(site.ok(&format!("logs {id}")).lines().map(str::to_owned));
    assert!(inodes.len() == 6 && inodes.iter().all(|inode| *inode == inodes[0]), "{inodes:?}");
    until(|| site.path("far/agents/far/files").read_dir().unwrap().count() == 1);
}

#[test]
fn a_task_can_spoil_no_other_tasks_copy_and_what_it_writes_is_left() {
    let site = Site::new("", 1);
    site.write("data", "one\n");
    let folder = site.run(
        "--file data",
        "cp -p data kept; chmod u+w data; echo two >> data; echo result > made; pwd",
    );
    assert_eq!(site.run("--file data", "cat ../cache/*"), "one\n");
    assert_eq!(site.read(&format!("{}/kept", folder.trim())), "one\n");
    assert_eq!(site.run("--file data", "stat -c %h data"), "1\n");
    assert_eq!(site.run("--file data --cwd .", "cat $HEDDLE_FILES/data; test -d home"), "one\n");
    assert_eq!(site.read(&format!("{}/made", folder.trim())), "result\n");
    assert_eq!(fs::metadata(folder.trim()).unwrap().mode() & 0o077, 0);
}

#[test]
fn a_file_that_cannot_be_staged_is_refused_with_the_cause() {
    let mut site = Site::new("", 1);
    site.write("data", "x");
    fs::File::create(site.path("huge")).unwrap().set_len(257 << 20).unwrap();
    site.fails("run --file missing -- true", "cannot stage missing: No such file");
    site.fails("run --file home -- true", "not a plain file");
    site.fails("run --file huge -- true", "limit of 256 MiB");
    site.fails("run --file data --file ./data -- true", "two staged files are named");
    site.fails("run --file data=../up -- true", "cannot name a staged file");
    site.fails("run --file data -- ./tool", "will not be there");
    assert_eq!(site.json("jobs --all").as_array().unwrap().len(), 0);

    if std::env::var_os("HEDDLE_TEST_POSTGRES").is_none() {
        site.kill("host");
        let store = rusqlite::Connection::open(site.path("home/heddle.db")).unwrap();
        store.execute("UPDATE file_parts SET data = x'79'", []).unwrap();
        drop(store);
        site.start_host();
        site.fails("run --file data -- cat data", "does not match its hash");
    }
}
