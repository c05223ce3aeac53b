//! Write a Heddle scheduling policy in Rust: implement [`Policy`] and call [`export_policy!`].
//!
//! `wit/policy.wit` documents the types and the calls in [`cluster`].

mod backlog;
mod policy;
pub mod teams;

#[doc(hidden)]
#[allow(unsafe_code, reason = "generated glue for the component ABI")]
pub mod bindings {
    wit_bindgen::generate!({
        path: "wit",
        world: "policy",
        pub_export_macro: true,
        default_bindings_module: "::heddle_policy::bindings",
        additional_derives: [PartialEq],
    });
}

pub use backlog::{Backlog, ByArrival};
#[doc(hidden)]
pub use bindings::heddle::scheduler::log::print;
pub use bindings::heddle::scheduler::{cluster, lines, types::*, units};
use heddle_share::lanes;
pub use heddle_share::{backlog::Stop, lanes::Basis};
#[doc(hidden)]
pub use policy::Exports;
pub use policy::{Policy, Settings};

/// Like `println!`, into the host's log.
#[macro_export]
macro_rules! log {
    ($($format:tt)*) => { $crate::print(&::std::format!($($format)*)) };
}

/// Makes a type that implements [`Policy`] the component's policy.
#[macro_export]
macro_rules! export_policy {
    ($policy:ty) => {
        #[allow(unsafe_code, reason = "generated glue for the component ABI")]
        const _: () = {
            type Exports = $crate::Exports<$policy>;
            $crate::bindings::export!(Exports);
        };
    };
}
