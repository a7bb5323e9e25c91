//! System calls that `nix` lacks, behind safe functions. All `unsafe` is here, or in `nvml::raw` of the `gpu` crate.
#![allow(unsafe_code)]

mod affinity;
mod block;
mod bpf;
mod channel;
mod cuda;
mod descriptors;
mod dnotify;
mod dns;
mod fork;
mod ipc;
mod keyring;
mod loopback;
mod memory;
mod pam;
mod pmix;
mod process;
mod quota;
mod signal_scope;
mod signals;
mod spank;
mod terminal;

pub use affinity::{affinity, set_affinity, set_memory_policy};
pub use block::{abandon_ext4, attach_loop_device};
pub use bpf::{Instruction, attach_device_program, count_device_programs, load_device_program};
pub use channel::Channel;
pub use cuda::{Cuda, CudaError, DeviceMemory};
pub use descriptors::{
    Inherited, memory_file, receive_byte_with_descriptors, receive_with_descriptors,
    send_bytes_with_descriptors, send_with_descriptors, wait_for,
};
pub use dnotify::signal_next_change;
pub use dns::search_srv;
pub use fork::{Forked, fork_into, set_own_variables, spawn_role};
pub use ipc::{make_shared_memory, remove_shared_memory};
pub use keyring::{join_new_session_keyring, link_user_keyring};
pub use loopback::is_own_connection;
pub use memory::trim_heap;
pub use pam::Pam;
pub use pmix::{Pmix, PmixReply, PmixValue, Upcall};
pub use process::{
    Exit, PidFd, Reaped, deny_root_its_capabilities, ended_child, reap, share_memory,
};
pub use quota::Project;
pub use signal_scope::SignalScope;
pub use signals::{
    ignore_signal, is_ignored, reset_signal, reset_signals, signal_child, stop_after_exec,
};
pub use spank::{SpankError, SpankHost, SpankItem, SpankLibrary, SpankOption};
pub use terminal::{copy_window_size, set_window_size, take_controlling_terminal};

/// Turns a C return value into a result.
fn check<T: PartialOrd + Default>(result: T) -> std::io::Result<T> {
    if result < T::default() { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}
