//! Releases the memory that a process needed only at startup, or for a burst of work.

use std::io;

use procfs::process::{MMPermissions, MMapPath, Process};

use super::check;

/// Frees the heap's unused pages, and unmaps the executable's unmodified pages. Those stay in the page cache,
/// and are faulted back in when next used.
pub fn shed_memory() -> io::Result<()> {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes an integer, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
    let maps = Process::myself().and_then(|own| own.maps()).map_err(io::Error::other)?;
    let here = (shed_memory as fn() -> io::Result<()>) as usize as u64;
    let program = maps.iter().find(|map| (map.address.0..map.address.1).contains(&here));
    let Some(path @ MMapPath::Path(_)) = program.map(|map| &map.pathname) else { return Ok(()) };
    // Keep the read-only mapping after the code (RELRO), since the dynamic loader has written to it.
    let is_pristine = |map: &&procfs::process::MemoryMap| {
        map.pathname == *path
            && !map.perms.contains(MMPermissions::WRITE)
            && (map.offset == 0 || map.perms.contains(MMPermissions::EXECUTE))
    };
    for (start, end) in maps.iter().filter(is_pristine).map(|map| map.address) {
        let length = usize::try_from(end - start).map_err(io::Error::other)?;
        // SAFETY: nothing has written to these pages, so the file gives the same bytes again.
        check(unsafe { libc::madvise(start as *mut libc::c_void, length, libc::MADV_DONTNEED) })?;
    }
    Ok(())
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
    fn freed_heap_and_idle_code_are_given_back() {
        let mut values = Vec::from_iter((0..65_536).map(|_| vec![1u8; 1024]));
        values.drain(..65_535);
        let both = || ["RssAnon:", "RssFile:"].map(resident_kib);
        let before = both();
        super::shed_memory().unwrap();
        let after = both();
        assert!(after[0] + 32 * 1024 < before[0] && after[1] < before[1], "{before:?}, {after:?}");
        assert_eq!(values.len(), 1);
    }
}
