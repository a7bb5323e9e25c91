//! Commands and replies of `nvidia-cuda-mps-control`, in its protocol 2.
//!
//! It exits 0 whether or not a command succeeded, and often prints nothing either way. So each setting is
//! read back.

use std::path::{Path, PathBuf};

use nix::unistd::Pid;

use jobfence_types::Bytes;

/// The MPS daemon looks for the server on its `PATH`, and Debian installs the server under `sbin`.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub const PIPE_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
pub const LIMIT_VARIABLE: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
pub const THREADS_VARIABLE: &str = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";

pub(super) fn find(program: &Path) -> Option<PathBuf> {
    let own = std::env::var_os("PATH").unwrap_or_default();
    // Joining an absolute `program` gives that path itself.
    let places = std::env::split_paths(&own).chain(std::env::split_paths(USUAL_PATH));
    places.map(|place| place.join(program)).find(|path| path.is_absolute() && path.is_file())
}

/// The `PATH` for the MPS daemon.
pub fn search_path(control: &Path) -> String {
    let beside = control.parent().unwrap_or(control).display();
    format!("{beside}:{beside}/../sbin:{USUAL_PATH}")
}

#[derive(Clone, Copy)]
pub struct Settings {
    /// The GPU memory limit of each process.
    pub limit: Bytes,
    pub thread_percent: u32,
}

impl Settings {
    /// Leaves a margin, so that MPS refuses an allocation before the watchdog kills: NVML may count more than MPS.
    /// Allocators such as PyTorch's grow until they are refused, and then free their cache.
    pub fn for_share(memory: Bytes, thread_percent: u32) -> Self {
        let margin = Bytes::mib(64).0.min(memory.0 / 8);
        Self { limit: Bytes::mib((memory.0 - margin) >> 20), thread_percent }
    }

    /// Always ordinal 0 and whole MiB: a UUID is silently dropped, and `1.5G` is taken for 1 MiB.
    pub fn commands(self) -> String {
        format!(
            "set_default_device_pinned_mem_limit 0 {}M\nget_default_device_pinned_mem_limit 0\n\
             set_default_active_thread_percentage {}\nget_default_active_thread_percentage\n",
            self.limit.0 >> 20,
            self.thread_percent
        )
    }

    /// Whether the replies to `commands` show both settings. The limit comes back rounded down.
    pub fn are_confirmed_by(self, replies: &str) -> bool {
        let words: Vec<&str> = replies.split_ascii_whitespace().collect();
        let [limit, .., percent] = words[..] else { return false };
        let shown =
            [(20, 'M'), (30, 'G')].map(|(shift, unit)| format!("{}{unit}", self.limit.0 >> shift));
        shown.iter().any(|shown| shown == limit && !shown.starts_with('0'))
            && percent.parse() == Ok(f64::from(self.thread_percent))
    }

    /// Variables from which programs learn their share. Unsetting them does not remove the limits.
    pub fn variables(self) -> [(&'static str, String); 2] {
        [
            (LIMIT_VARIABLE, format!("0={}M", self.limit.0 >> 20)),
            (THREADS_VARIABLE, self.thread_percent.to_string()),
        ]
    }
}

/// Parses a list of server or client pids. Any other line is an error message.
pub fn pids(replies: &str) -> Vec<Pid> {
    let numbers = replies.lines().filter_map(|line| line.trim().parse().ok());
    numbers.filter(|number| *number > 0).map(Pid::from_raw).collect()
}

/// Parses the reply to `get_server_status`. Older MPS daemons lack that command, and count as serving.
pub fn is_serving(reply: &str) -> bool {
    reply.trim() == "ACTIVE" || reply.starts_with("Unknown command")
}

/// Whether the daemon has refused a setting as another user's.
pub fn is_denial(replies: &str) -> bool {
    replies.lines().any(|line| line.starts_with("Insufficient privileges for UID"))
}

/// The last message about a failed server in the MPS daemon's log.
pub fn server_failure(log: &str) -> Option<&str> {
    let mut messages = log.lines().rev().filter_map(|line| Some(line.split_once("] ")?.1.trim()));
    messages.find(|message| {
        message.starts_with("Failed to start server")
            || message.split_once(" exited with status ").is_some_and(|(_, status)| status != "0")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_right_values_confirm_the_settings() {
        let confirms = |mib, replies| {
            Settings { limit: Bytes::mib(mib), thread_percent: 25 }.are_confirmed_by(replies)
        };
        assert!(
            confirms(1536, "1G\n25.0\n25.0\n")
                && confirms(1536, "1536M\n25.0\n")
                && confirms(512, "512M\n25.0\n25.0\n")
        );
        for replies in
            ["", "25.0\n25.0\n", "1M\n25.0\n25.0\n", "2G\n25.0\n25.0\n", "1G\n100.0\n100.0\n"]
        {
            assert!(!confirms(1536, replies), "{replies:?}");
        }
        assert!(!confirms(512, "0G\n25.0\n25.0\n"));
    }

    #[test]
    fn a_complaint_is_no_pid() {
        assert_eq!(pids("Server 123 not found\n"), []);
        assert_eq!(pids("0\n-1\n"), []);
        assert_eq!(pids("7\n8\n"), [7, 8].map(Pid::from_raw));
    }
}
