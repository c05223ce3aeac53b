//! WASI 0.2, for the runtimes of languages that import it: the scheduler's clock, seeded randomness
//! and the log. There are no files, variables or sockets, and nothing ever waits.
//!
//! `wasmtime-wasi` would bring all of those, each to be shut off again, and can block the caller.

use rand::{Rng, RngExt};
use wasmtime::{
    Engine, Result, StoreContextMut, bail,
    component::{
        ComponentType, Linker, LinkerInstance, Lower, Resource, ResourceType, Val, WasmList,
        types::{ComponentInstance, ComponentItem, Type},
    },
    ensure,
};

use crate::guest::Guest;

const MOST_HANDLES: u32 = 10_000;
/// For one call. It bounds the work that the host does between two looks at the clock.
const MOST_BYTES: u64 = 1 << 20;

/// Every resource is one of these, since none has any state.
struct Handle;

type Store<'a> = StoreContextMut<'a, Guest>;
type Own = Resource<Handle>;
type Stream<T> = (Result<T, StreamError>,);

#[derive(ComponentType, Lower)]
#[component(variant)]
enum StreamError {
    #[component(name = "last-operation-failed")]
    #[expect(dead_code, reason = "the type must match WASI's")]
    Failed(Own),
    #[component(name = "closed")]
    Closed,
}

#[derive(ComponentType, Lower)]
#[component(record)]
struct Datetime {
    seconds: u64,
    nanoseconds: u32,
}

fn datetime(millis: u64) -> Result<(Datetime,)> {
    Ok((Datetime { seconds: millis / 1_000, nanoseconds: (millis % 1_000) as u32 * 1_000_000 },))
}

fn handle(mut store: Store<'_>) -> Result<(Own,)> {
    store.data_mut().handles += 1;
    ensure!(
        store.data().handles <= MOST_HANDLES,
        "it holds more than {MOST_HANDLES} WASI resources"
    );
    Ok((Resource::new_own(0),))
}

fn write(mut store: Store<'_>, (_, bytes): (Own, WasmList<u8>)) -> Result<Stream<()>> {
    let bytes = bytes.as_le_slice(&store);
    let (bytes, guest) = (bytes[..bytes.len().min(MOST_BYTES as usize)].to_vec(), store.data_mut());
    guest.output.write(guest.now, &bytes);
    Ok((Ok(()),))
}

fn random_bytes(mut store: Store<'_>, (count,): (u64,)) -> Result<(Vec<u8>,)> {
    ensure!(count <= MOST_BYTES, "it asked for {count} random bytes at once");
    let mut bytes = vec![0; count as usize];
    store.data_mut().random.fill_bytes(&mut bytes);
    Ok((bytes,))
}

/// Answers that there is none, or no access. A function with no such answer is a fault to call.
fn deny(linker: &mut LinkerInstance<'_, Guest>, interface: &str, name: &str) -> Result<()> {
    let (title, has_none) = (
        format!("wasi:{interface} {name}"),
        interface.starts_with("cli/") || interface.starts_with("filesystem/"),
    );
    let is_exit = interface == "cli/exit";
    linker.func_new(name, move |_, function, _, results| {
        let is_denial = |error: Option<Type>| matches!(error, Some(Type::Enum(codes)) if codes.names().any(|code| code == "access-denied"));
        results.fill(match function.results().next() {
            Some(Type::List(_)) if has_none => Val::List(Vec::new()),
            Some(Type::Option(_)) if has_none => Val::Option(None),
            Some(Type::Result(result)) if is_denial(result.err()) => Val::Result(Err(Some(Val::Enum("access-denied".into()).into()))),
            _ if is_exit => bail!("it exited"),
            _ => bail!("it called {title}, and a policy has no files or network"),
        });
        Ok(())
    })
}

fn define(linker: &mut LinkerInstance<'_, Guest>, interface: &str, name: &str) -> Result<()> {
    let method = name.strip_prefix("[method]").unwrap_or(name);
    match (interface, method) {
        ("cli/stdin" | "cli/stdout" | "cli/stderr" | "sockets/instance-network", _) => {
            linker.func_wrap(name, |store, ()| handle(store))
        }
        ("io/streams", "input-stream.read" | "input-stream.blocking-read") => linker
            .func_wrap(name, |_, _: (Own, u64)| {
                Ok::<Stream<Vec<u8>>, _>((Err(StreamError::Closed),))
            }),
        ("io/streams", "output-stream.check-write") => {
            linker.func_wrap(name, |_, _: (Own,)| Ok::<Stream<u64>, _>((Ok(MOST_BYTES),)))
        }
        ("io/streams", "output-stream.write" | "output-stream.blocking-write-and-flush") => {
            linker.func_wrap(name, write)
        }
        ("io/streams", "output-stream.flush" | "output-stream.blocking-flush") => {
            linker.func_wrap(name, |_, _: (Own,)| Ok::<Stream<()>, _>((Ok(()),)))
        }
        ("io/streams", "input-stream.subscribe" | "output-stream.subscribe") => {
            linker.func_wrap(name, |store, _: (Own,)| handle(store))
        }
        ("io/poll", "pollable.ready") => linker.func_wrap(name, |_, _: (Own,)| Ok((true,))),
        ("io/poll", "pollable.block") => linker.func_wrap(name, |_, _: (Own,)| Ok(())),
        ("io/poll", "poll") => linker
            .func_wrap(name, |_, (all,): (Vec<Own>,)| Ok((Vec::from_iter(0..all.len() as u32),))),
        ("clocks/monotonic-clock", "now") => linker.func_wrap(name, |store: Store<'_>, ()| {
            Ok((store.data().now.saturating_mul(1_000_000),))
        }),
        ("clocks/monotonic-clock", "resolution") => {
            linker.func_wrap(name, |_, ()| Ok((1_000_000_u64,)))
        }
        ("clocks/monotonic-clock", "subscribe-duration" | "subscribe-instant") => {
            linker.func_wrap(name, |store, _: (u64,)| handle(store))
        }
        ("clocks/wall-clock", "now") => {
            linker.func_wrap(name, |store: Store<'_>, ()| datetime(store.data().now))
        }
        ("clocks/wall-clock", "resolution") => linker.func_wrap(name, |_, ()| datetime(1)),
        (_, "get-random-bytes" | "get-insecure-random-bytes") => {
            linker.func_wrap(name, random_bytes)
        }
        (_, "get-random-u64" | "get-insecure-random-u64") => linker
            .func_wrap(name, |mut store: Store<'_>, ()| Ok((store.data_mut().random.next_u64(),))),
        (_, "insecure-seed") => linker.func_wrap(name, |mut store: Store<'_>, ()| {
            Ok((store.data_mut().random.random::<(u64, u64)>(),))
        }),
        _ => deny(linker, interface, name),
    }
}

/// The name of the interface within WASI, if `import` is one of version 0.2.
pub(crate) fn interface(import: &str) -> Option<&str> {
    let (name, version) = import.strip_prefix("wasi:")?.split_once('@')?;
    version.starts_with("0.2.").then_some(name)
}

/// Defines all that a component wants of one interface.
pub(crate) fn link(
    linker: &mut Linker<Guest>,
    engine: &Engine,
    import: &str,
    wanted: &ComponentInstance,
) -> Result<()> {
    let (mut linker, interface) = (linker.instance(import)?, interface(import).unwrap_or_default());
    for (name, item) in wanted.exports(engine) {
        match item.ty {
            ComponentItem::ComponentFunc(_) => define(&mut linker, interface, name)?,
            ComponentItem::Resource(_) => {
                linker.resource(name, ResourceType::host::<Handle>(), |mut store, _| {
                    store.data_mut().handles = store.data().handles.saturating_sub(1);
                    Ok(())
                })?
            }
            _ => {}
        }
    }
    Ok(())
}
