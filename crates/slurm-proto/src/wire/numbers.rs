//! The protocol's constants: message types, return codes and flags.

pub const NONE: u32 = 0xffff_fffe;
pub const NONE_16: u16 = 0xfffe;

/// A launch's kind of MPI, if it has one.
pub mod mpi {
    pub const NONE: [u32; 2] = [101, super::NONE];
    pub const PMI2: u32 = 102;
    /// One for each major version of libpmix.
    pub const PMIX: std::ops::RangeInclusive<u32> = 104..=108;
}

pub mod broadcast {
    pub const REPLACES: u16 = 0x1;
    pub const LAST_BLOCK: u16 = 0x2;
    pub const LIBRARY: u16 = 0x4;
    pub const LIBRARIES_FOLLOW: u16 = 0x8;
    /// The kinds of compression.
    pub const PLAIN: u16 = 0;
    pub const LZ4: u16 = 2;
}

/// Which of a job's nodes forward X11.
pub mod x11 {
    pub const ALL: u16 = 0x1;
    pub const BATCH: u16 = 0x2;
    pub const FIRST: u16 = 0x4;
    pub const LAST: u16 = 0x8;
}

/// Message types.
pub mod kind {
    pub const REGISTER: u16 = 1001;
    pub const REGISTRATION: u16 = 1002;
    pub const RECONFIGURE: u16 = 1003;
    pub const RECONFIGURE_WITH_FILES: u16 = 1004;
    pub const SHUTDOWN: u16 = 1005;
    pub const PING: u16 = 1008;
    pub const HEALTH_CHECK: u16 = 1011;
    pub const REBOOT: u16 = 1015;
    pub const PONG: u16 = 1016;
    pub const ENERGY: u16 = 1017;
    pub const ENERGY_REPLY: u16 = 1018;
    pub const STEP_ENERGY: u16 = 1019;
    pub const STEP_ENERGY_REPLY: u16 = 1020;
    pub const REGISTERED: u16 = 1024;
    pub const HEALTH_CHECK_WITH_STATE: u16 = 1029;
    pub const SETTINGS: u16 = 2001;
    pub const SETTINGS_REPLY: u16 = 2002;
    pub const NODE_STATE: u16 = 2008;
    pub const JOB_OF_PID: u16 = 2013;
    pub const JOB_OF_PID_REPLY: u16 = 2014;
    pub const CONFIG: u16 = 2015;
    pub const CONFIG_REPLY: u16 = 2016;
    pub const NODE_QUERY: u16 = 2040;
    pub const NODE_UPDATE: u16 = 3002;
    pub const POWER_ACTION: u16 = 3010;
    pub const ADDRESSES: u16 = 3016;
    pub const ADDRESSES_REPLY: u16 = 3017;
    pub const BATCH_LAUNCH: u16 = 4005;
    pub const NOTIFY: u16 = 4022;
    pub const CANCEL_STEP: u16 = 5005;
    pub const STEP_COMPLETE: u16 = 5016;
    pub const JOB_COMPLETE: u16 = 5017;
    pub const BATCH_COMPLETE: u16 = 5018;
    pub const STATISTICS: u16 = 5019;
    pub const STATISTICS_REPLY: u16 = 5020;
    pub const REQUEUE: u16 = 5023;
    pub const DAEMON_STATUS: u16 = 5024;
    pub const DAEMON_STATUS_REPLY: u16 = 5025;
    pub const PIDS: u16 = 5027;
    pub const PIDS_REPLY: u16 = 5028;
    pub const FOR_STEP: u16 = 5029;
    pub const SUSPEND: u16 = 5031;
    pub const CANCEL: u16 = 5032;
    pub const STEP_LAUNCH: u16 = 6001;
    pub const LAUNCHED: u16 = 6002;
    pub const TASKS_EXITED: u16 = 6003;
    pub const SIGNAL: u16 = 6004;
    pub const MEMORY_USE: u16 = 6005;
    pub const KILL_STEP: u16 = 6006;
    pub const ATTACH: u16 = 6007;
    pub const ATTACHED: u16 = 6008;
    pub const TIME_LIMIT: u16 = 6009;
    pub const MEMORY_CHANGE: u16 = 6010;
    pub const TERMINATE: u16 = 6011;
    pub const EPILOG_COMPLETE: u16 = 6012;
    pub const ABORT: u16 = 6013;
    pub const FILE_BLOCK: u16 = 6014;
    pub const MEMORY_CHANGED: u16 = 6015;
    pub const PREEMPT: u16 = 6016;
    pub const PROLOG_LAUNCH: u16 = 6017;
    pub const PROLOG_COMPLETE: u16 = 6018;
    pub const MEMORY_USE_REPLY: u16 = 6020;
    pub const X11_TUNNEL: u16 = 7010;
    pub const CODE: u16 = 8001;
    pub const LAUNCH_ANSWER: u16 = 8002;
    pub const UNREACHABLE: u16 = 9001;
}

/// Return codes. The small ones are errno values.
pub mod code {
    pub const OK: u32 = 0;
    pub const TRY_AGAIN: u32 = 11;
    pub const NO_MEMORY: u32 = 12;
    pub const MALFORMED: u32 = 22;
    pub const CANNOT_CONNECT: u32 = 1001;
    pub const BAD_VERSION: u32 = 1005;
    pub const BAD_TOKEN: u32 = 1007;
    pub const BUSY: u32 = 1804;
    pub const NOT_PERMITTED: u32 = 2010;
    pub const UNKNOWN_JOB: u32 = 2017;
    pub const STILL_STARTING: u32 = 2020;
    pub const ALREADY_DONE: u32 = 2021;
    pub const ON_STANDBY: [u32; 2] = [2027, 2131];
    pub const NOT_SUPPORTED: u32 = 2036;
    /// Requeueing is disabled, or the job is not a batch job.
    pub const NOT_REQUEUED: [u32; 2] = [2037, 2039];
    pub const NOTHING_TO_END: u32 = 4002;
    pub const BAD_CREDENTIAL: u32 = 4004;
    pub const EXPIRED: u32 = 4007;
    pub const REVOKED: u32 = 4008;
    pub const REPLAYED: u32 = 4009;
    /// As a step's status, it means NODE_FAIL.
    pub const CANNOT_EXECUTE: u32 = 4020;
    pub const NO_STDIO: u32 = 4021;
    pub const PROLOG_FAILED: u32 = 4022;
    /// Sent in place of a wait status after an OOM kill.
    pub const OUT_OF_MEMORY: u32 = 253;
}

pub mod step {
    pub const INTERACTIVE: u32 = 0xffff_fffa;
    pub const BATCH: u32 = 0xffff_fffb;
    pub const EXTERN: u32 = 0xffff_fffc;
}

pub mod launch_flag {
    pub const DEBUGGER: u32 = 0x1;
    pub const MULTI_PROG: u32 = 0x2;
    pub const TERMINAL: u32 = 0x4;
    pub const BUFFERED: u32 = 0x8;
    pub const LABELLED: u32 = 0x10;
    pub const EXTERNAL_LAUNCHER: u32 = 0x20;
    pub const NO_ALLOCATION: u32 = 0x40;
    pub const SIGNALS_ARE_SUCCESS: u32 = 0x100;
}

pub mod bind {
    pub const VERBOSE: u16 = 0x1;
    pub const THREADS: u16 = 0x2;
    pub const CORES: u16 = 0x4;
    pub const SOCKETS: u16 = 0x8;
    pub const NUMA_NODES: u16 = 0x10;
    pub const NOTHING: u16 = 0x20;
    pub const MAP: u16 = 0x80;
    pub const MASKS: u16 = 0x100;
    pub const NUMA_RANK: u16 = 0x200;
    pub const NUMA_MAP: u16 = 0x400;
    pub const NUMA_MASKS: u16 = 0x800;
    pub const ONE_THREAD_PER_CORE: u16 = 0x2000;
}

/// The flags of `--mem-bind`.
pub mod memory_bind {
    pub const VERBOSE: u16 = 0x1;
    pub const RANK: u16 = 0x4;
    pub const MAP: u16 = 0x8;
    pub const MASKS: u16 = 0x10;
    pub const LOCAL: u16 = 0x20;
    pub const SORT: u16 = 0x40;
    pub const PREFER: u16 = 0x80;
}

/// How a node came to be in the cluster, in a registration.
pub mod dynamic {
    pub const FUTURE: u8 = 1;
    pub const NORMAL: u8 = 2;
}

/// `--distribution` has a hex digit for each of nodes, sockets and cores.
pub mod distribution {
    pub const SOCKETS_SHIFT: u32 = 4;
    pub const CORES_SHIFT: u32 = 8;
    pub const CYCLIC: u32 = 1;
    pub const FULLY_CYCLIC: u32 = 3;
}

/// The value of `--profile=none`. 0 means unset.
pub const NO_PROFILE: u32 = 1;

pub mod signal {
    pub const TO_SHELL: u16 = 0x1;
    pub const TO_STEPS: u16 = 0x4;
    pub const TO_SHELLS_GROUP: u16 = 0x8;
    pub const TERM_THEN_KILL: u16 = 991;
    pub const END_OF_DEBUGGER_START: u16 = 995;
    pub const KILL_AFTER_FAILURE: u16 = 997;
    /// Pseudo-signals. Those in this range that have no name here are ignored.
    pub const NOTICES: std::ops::RangeInclusive<u16> = 992..=999;
}

/// The low byte of a job's state.
pub mod job_state {
    pub const REQUEUED: u32 = 0;
    pub const COMPLETED: u32 = 3;
    pub const FAILED: u32 = 5;
    pub const TIMEOUT: u32 = 6;
    pub const NODE_FAIL: u32 = 7;
    pub const PREEMPTED: u32 = 8;
    pub const OUT_OF_MEMORY: u32 = 11;
}

pub mod node_state {
    pub const BASE: u32 = 0xf;
    pub const DOWN: u32 = 1;
    pub const UNDRAIN: u32 = 0x40;
    pub const RESUME: u32 = 0x100;
    pub const DRAIN: u32 = 0x200;
}

pub mod gres_flag {
    pub const HAS_FILE: u32 = 0x2;
    pub const HAS_MODEL: u32 = 0x4;
    pub const COUNT_ONLY: u32 = 0x10;
    pub const SETS_CUDA_VARIABLES: u32 = 0x20;
    pub const SHARES_A_GPU: u32 = 0x200;
    pub const ONE_GPU_AT_A_TIME: u32 = 0x400;
}

/// Packets of the I/O connection.
pub mod packet {
    pub const STDIN: u16 = 0;
    pub const STDOUT: u16 = 1;
    pub const STDERR: u16 = 2;
    pub const STDIN_FOR_ALL: u16 = 3;
    pub const PROBE: u16 = 4;
    pub const MAX_LENGTH: usize = 1024;
}
