//! Landlock's signal scope: processes inside one can signal and trace only each other.
//!
//! A process joins a scope only by being forked from a thread inside it, and no thread can leave.
//! The supervisor must stay outside, for its hooks and adopted logins. So one spare thread enters
//! the scope, and makes every fork for the job while the main thread waits.
//!
//! That thread comes from `clone`, not from glibc. A child of `clone3` would otherwise inherit
//! glibc's record of a thread that it does not have, and signal it in `setuid`.

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicPtr, Ordering};

use super::check;
use super::fork::SPARE_THREADS;

// From `linux/landlock.h`.
const CREATE_RULESET_VERSION: u32 = 1;
const SCOPE_SIGNAL: u64 = 1 << 1;
/// The Landlock ABI version of Linux 6.12.
const FIRST_ABI_WITH_SCOPES: i64 = 6;

/// The scope thread's stack size. A forked child keeps running on this stack, including in NSS modules.
const STACK_BYTES: usize = 2 << 20;
/// A whole number of pages on every architecture.
const GUARD_BYTES: usize = 64 << 10;

/// `struct landlock_ruleset_attr`.
#[repr(C)]
struct RulesetAttr {
    handled_access_fs: u64,
    handled_access_net: u64,
    scoped: u64,
}

type Call<'a> = &'a mut dyn FnMut();

struct Handoff {
    /// Points to a `Call` while the main thread waits for `done`.
    call: AtomicPtr<c_void>,
    wanted: OwnedFd,
    done: OwnedFd,
}

/// A handle to a signal scope, whose thread runs until the process exits.
#[derive(Clone, Copy)]
pub struct SignalScope(&'static Handoff);

impl SignalScope {
    /// Why this kernel has no such scope.
    pub fn unsupported_reason() -> Option<&'static str> {
        let no_rules = std::ptr::null::<RulesetAttr>();
        // SAFETY: with this flag the call reads no memory.
        let abi = unsafe {
            libc::syscall(libc::SYS_landlock_create_ruleset, no_rules, 0, CREATE_RULESET_VERSION)
        };
        match abi {
            FIRST_ABI_WITH_SCOPES.. => None,
            0.. => Some("this kernel's Landlock has no signal scope, which came in Linux 6.12"),
            _ => Some("Landlock is missing from this kernel, turned off, or blocked by seccomp"),
        }
    }

    /// Needs CAP_SYS_ADMIN, since `no_new_privs` would break set-uid programs. The caller must have
    /// no other thread and start none, and must have blocked all signals.
    pub fn new() -> io::Result<Self> {
        super::fork::ensure_one_thread()?;
        let (wanted, done) = (event_descriptor()?, event_descriptor()?);
        let handoff = &*Box::leak(Box::new(Handoff { call: AtomicPtr::default(), wanted, done }));
        let flags = libc::CLONE_VM
            | libc::CLONE_FS
            | libc::CLONE_FILES
            | libc::CLONE_SIGHAND
            | libc::CLONE_THREAD
            | libc::CLONE_SYSVSEM;
        let argument = std::ptr::from_ref(handoff).cast_mut().cast();
        // SAFETY: the stack and the argument are never freed. The thread shares our thread-local
        // storage, which is sound because `serve` touches it only while we wait in `run`.
        check(unsafe { libc::clone(serve, new_stack()?, flags, argument) })?;
        SPARE_THREADS.fetch_add(1, Ordering::Relaxed);
        let scope = Self(handoff);
        scope.run(restrict_this_thread).map(|()| scope)
    }

    /// Runs `work` inside the scope. What it forks stays inside, and is this process's child.
    pub fn run<T>(self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let (mut work, mut result) = (Some(work), None);
        let mut once = || result = work.take().map(|work| work());
        let mut call: Call = &mut once;
        self.0.call.store((&raw mut call).cast(), Ordering::Release);
        post(&self.0.wanted);
        while !self.0.call.load(Ordering::Acquire).is_null() {
            await_post(&self.0.done);
        }
        result.unwrap_or_else(|| Err(io::Error::other("the signal scope's thread did nothing")))
    }
}

extern "C" fn serve(handoff: *mut c_void) -> libc::c_int {
    // SAFETY: `new` passes a leaked `Handoff`.
    let handoff = unsafe { &*handoff.cast::<Handoff>() };
    loop {
        await_post(&handoff.wanted);
        // SAFETY: `run` keeps the `Call` alive, and runs nothing else, until the pointer is null.
        if let Some(call) = unsafe { handoff.call.load(Ordering::Acquire).cast::<Call>().as_mut() }
        {
            call();
            handoff.call.store(std::ptr::null_mut(), Ordering::Release);
            post(&handoff.done);
        }
    }
}

/// This and `await_post` run concurrently with a thread that shares `errno`, so must not set it. They cannot
/// fail: the descriptor is an eventfd of our own, and no signal is handled.
fn post(event: &OwnedFd) {
    let one = 1u64;
    // SAFETY: the call reads the eight bytes of `one`.
    unsafe { libc::syscall(libc::SYS_write, event.as_raw_fd(), &raw const one, 8) };
}

fn await_post(event: &OwnedFd) {
    let mut count = 0u64;
    // SAFETY: the call writes the eight bytes of `count`.
    unsafe { libc::syscall(libc::SYS_read, event.as_raw_fd(), &raw mut count, 8) };
}

fn event_descriptor() -> io::Result<OwnedFd> {
    // SAFETY: the call takes integers only.
    let fd = check(unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) })?;
    // SAFETY: the kernel has just made this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Maps a stack with a guard area, and returns its top address.
fn new_stack() -> io::Result<*mut c_void> {
    let (access, kind) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK,
    );
    // SAFETY: the kernel chooses the address, so no mapping is replaced.
    let base = unsafe { libc::mmap(std::ptr::null_mut(), STACK_BYTES, access, kind, -1, 0) };
    if base == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the range is the lowest part of the mapping above, which nothing uses yet.
    check(unsafe { libc::mprotect(base, GUARD_BYTES, libc::PROT_NONE) })?;
    Ok(base.wrapping_byte_add(STACK_BYTES))
}

fn restrict_this_thread() -> io::Result<()> {
    let rules = RulesetAttr { handled_access_fs: 0, handled_access_net: 0, scoped: SCOPE_SIGNAL };
    let size = size_of::<RulesetAttr>();
    // SAFETY: `rules` is live, and has the size that is given.
    let fd = check(unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, &raw const rules, size, 0)
    })?;
    // SAFETY: the kernel has just made this descriptor.
    let ruleset = unsafe { OwnedFd::from_raw_fd(RawFd::try_from(fd).map_err(io::Error::other)?) };
    // SAFETY: the call takes integers only.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
        .map(drop)
}
