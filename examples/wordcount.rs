//! Counts words by map and reduce: `heddle run --master -- wordcount FILE`.
//!
//! One program plays all three parts. Each map counts one piece of the file, which every node must be
//! able to read, and each reduce adds up the words that hash to it. Counts pass through the master
//! over TCP. It keeps them in memory, so a master that is restarted begins again.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    net::{Shutdown, TcpListener, TcpStream},
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use heddle_client::master::{Master, Need, Task};

type Counts = BTreeMap<Vec<u8>, u64>;

#[derive(Parser)]
struct Options {
    file: PathBuf,
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u64).range(1..))]
    maps: u64,
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..))]
    reduces: u64,
    /// Make each task this many milliseconds longer, to watch it
    #[arg(long, default_value_t = 0)]
    pause: u64,
    /// Be this task. Maps come first.
    #[arg(long, hide = true)]
    task: Option<u64>,
}

fn is_space(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == 0x0b
}

/// Counts the words that begin in one piece of the file.
fn map(options: &Options, piece: u64) -> Result<Counts> {
    let mut file = File::open(&options.file)?;
    let length = file.metadata()?.len().div_ceil(options.maps);
    let (start, end) = (piece * length, (piece + 1) * length);
    // The byte before tells whether the piece begins inside a word.
    let from = file.seek(SeekFrom::Start(start.saturating_sub(1)))?;
    let (mut counts, mut word, mut began) = (Counts::new(), Vec::new(), from);
    for (position, byte) in (from..).zip(BufReader::new(file).bytes().chain([Ok(b' ')])) {
        let byte = byte?;
        if !is_space(byte) {
            word.push(byte);
            continue;
        }
        let word = std::mem::take(&mut word);
        if !word.is_empty() && (start..end).contains(&began) {
            *counts.entry(word).or_default() += 1;
        }
        began = position + 1;
        if began >= end {
            break;
        }
    }
    Ok(counts)
}

/// Adds up lines of a word, a tab and a count.
fn add_up(lines: impl BufRead) -> Result<Counts> {
    let mut counts = Counts::new();
    for line in lines.split(b'\n') {
        let line = line?;
        let tab = line.iter().position(|byte| *byte == b'\t').context("a line has no tab")?;
        *counts.entry(line[..tab].into()).or_default() +=
            str::from_utf8(&line[tab + 1..])?.parse::<u64>()?;
    }
    Ok(counts)
}

fn write_lines<'a>(
    to: impl Write,
    counts: impl IntoIterator<Item = (&'a Vec<u8>, &'a u64)>,
) -> io::Result<()> {
    let mut to = io::BufWriter::new(to);
    for (word, count) in counts {
        to.write_all(word)?;
        writeln!(to, "\t{count}")?;
    }
    to.flush()
}

/// One exchange with the master: a heading, a body, and an answer that ends with a full stop.
fn call(verb: &str, task: u64, body: &Counts) -> Result<Counts> {
    let mut stream = TcpStream::connect(std::env::var("WORDCOUNT_MASTER")?)?;
    writeln!(stream, "{} {verb} {task}", std::env::var("WORDCOUNT_SECRET")?)?;
    write_lines(&stream, body)?;
    stream.write_all(b".")?;
    stream.shutdown(Shutdown::Write)?;
    read_whole(stream)
}

fn read_whole(mut from: impl Read) -> Result<Counts> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes)?;
    ensure!(
        bytes.pop() == Some(b'.') && bytes.last().is_none_or(|last| *last == b'\n'),
        "it was cut off"
    );
    add_up(&bytes[..])
}

fn work(options: &Options, task: u64) -> Result<()> {
    std::thread::sleep(Duration::from_millis(options.pause));
    if task == 0 && std::env::var("HEDDLE_TRY")? == "0" {
        eprintln!("the first map fails once on purpose, to show a retry");
        std::process::exit(1);
    }
    let counts =
        if task < options.maps { map(options, task)? } else { call("get", task, &Counts::new())? };
    call("put", task, &counts).map(drop)
}

/// Each task's result. One that runs twice puts the same again.
struct Results {
    secret: String,
    maps: u64,
    reduces: u64,
    by_task: Mutex<HashMap<u64, Counts>>,
}

impl Results {
    fn serve(&self, stream: TcpStream) -> Result<()> {
        let (mut from, mut heading) = (BufReader::new(&stream), String::new());
        from.by_ref().take(100).read_line(&mut heading)?;
        let [secret, verb, task] = Vec::from_iter(heading.split_whitespace())[..] else {
            bail!("no heading")
        };
        ensure!(secret == self.secret, "a stranger called");
        let (task, body) = (task.parse::<u64>()?, read_whole(from)?);
        let (mut by_task, mut answer) =
            (self.by_task.lock().unwrap_or_else(PoisonError::into_inner), Vec::new());
        if verb == "put" {
            by_task.insert(task, body);
        } else {
            let is_its = |(word, _): &(&Vec<u8>, &u64)| {
                let mut hasher = DefaultHasher::new();
                word.hash(&mut hasher);
                self.maps + hasher.finish() % self.reduces == task
            };
            write_lines(
                &mut answer,
                (0..self.maps).filter_map(|map| by_task.get(&map)).flatten().filter(is_its),
            )?;
        }
        drop(by_task);
        answer.push(b'.');
        Ok((&stream).write_all(&answer)?)
    }
}

async fn lead(Options { file, maps, reduces, .. }: Options) -> Result<()> {
    let listener = TcpListener::bind("[::]:0").or_else(|_| TcpListener::bind("0.0.0.0:0"))?;
    let mut master = Master::register(&format!(":{}", listener.local_addr()?.port()), "").await?;
    if let Err(cause) = File::open(&file) {
        return Ok(master.finish(Err(format!("cannot read {}: {cause}", file.display()))).await?);
    }
    let secret = format!("{:032x}", rand::random::<u128>());
    let results = Arc::new(Results { secret, maps, reduces, by_task: Mutex::default() });
    let served = results.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let results = served.clone();
            // The task fails too, and is run again.
            std::thread::spawn(move || results.serve(stream).is_ok());
        }
    });

    let (address, nodes) =
        (master.registration().address.clone(), master.registration().nodes.clone());
    for phase in [0..maps, maps..maps + reduces] {
        for task in phase {
            // A distributed file system would say where each piece is. Here they are dealt out in turn.
            let holder = nodes.iter().cycle().nth(task as usize).filter(|_| task < maps);
            master.submit(Task {
                argv: std::env::args_os()
                    .chain([OsString::from(format!("--task={task}"))])
                    .collect(),
                env: vec![
                    ("WORDCOUNT_MASTER".into(), address.clone()),
                    ("WORDCOUNT_SECRET".into(), results.secret.clone()),
                ],
                need: Need {
                    places: Vec::from_iter(holder.map(|node| node.name.clone())),
                    ..Need::default()
                },
                retries: 3,
                ..Task::default()
            })?;
        }
        while let Some(ended) = master.next().await? {
            if !ended.has_succeeded() {
                let said = String::from_utf8_lossy(&ended.completion.last_output);
                return Ok(master
                    .finish(Err(format!("a task {}: {}", ended.completion.reason, said.trim())))
                    .await?);
            }
            let done = results.by_task.lock().map_or(0, |by_task| by_task.len());
            master.set_progress(done as f32 / (maps + reduces) as f32);
        }
    }
    let by_task =
        std::mem::take(&mut *results.by_task.lock().unwrap_or_else(PoisonError::into_inner));
    let all: Counts = by_task
        .into_iter()
        .filter(|(task, _)| *task >= maps)
        .flat_map(|(_, counts)| counts)
        .collect();
    write_lines(io::stdout().lock(), &all)?;
    Ok(master.finish(Ok(())).await?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    match options.task {
        Some(task) => work(&options, task),
        None => lead(options).await,
    }
}
