//! Releases the memory that a process needed only at startup, or for a burst of work.

/// Gives the heap's unused pages back to the kernel.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes an integer, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}

#[cfg(test)]
mod tests {
    fn resident_kib(kind: &str) -> u64 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with(kind)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// As when the daemon has listed a long queue, and one new job's record outlives the list.
    #[test]
    fn freed_heap_is_given_back() {
        let mut values = Vec::from_iter((0..65_536).map(|_| vec![1u8; 1024]));
        values.drain(..65_535);
        let before = resident_kib("RssAnon:");
        super::trim_heap();
        let after = resident_kib("RssAnon:");
        assert!(after + 32 * 1024 < before, "{before}, {after}");
        assert_eq!(values.len(), 1);
    }
}
