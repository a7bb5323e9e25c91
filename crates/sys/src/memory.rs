//! Gives the node back the memory that a process needed only for a burst of work.

/// Frees the heap's unused pages. By itself glibc frees only those at the heap's end.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes an integer, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}

#[cfg(test)]
mod tests {
    fn resident_kib() -> u64 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// As when the daemon has listed a long queue, and one new job's record outlives the list.
    #[test]
    fn a_burst_of_small_values_is_given_back() {
        let mut values = Vec::from_iter((0..65_536).map(|_| vec![1u8; 1024]));
        values.drain(..65_535);
        let before = resident_kib();
        super::trim_heap();
        assert!(resident_kib() + 32 * 1024 < before, "{before} KiB, then {}", resident_kib());
        assert_eq!(values.len(), 1);
    }
}
