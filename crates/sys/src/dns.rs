//! DNS queries through the C library, which obeys `resolv.conf` and its search list.

use std::ffi::{CStr, c_char, c_int};
use std::io;

unsafe extern "C" {
    fn res_search(
        name: *const c_char,
        class: c_int,
        kind: c_int,
        answer: *mut u8,
        room: c_int,
    ) -> c_int;
}

/// The DNS message that answers a query for SRV records. Blocks for as long as the resolver does.
pub fn search_srv(name: &CStr) -> io::Result<Vec<u8>> {
    const INTERNET: c_int = 1;
    const SRV: c_int = 33;
    let mut answer = vec![0; u16::MAX.into()];
    // SAFETY: `name` is a C string, and the call writes at most the given size, which is that of `answer`.
    let length =
        unsafe { res_search(name.as_ptr(), INTERNET, SRV, answer.as_mut_ptr(), u16::MAX.into()) };
    // The resolver does not set errno.
    answer.truncate(
        usize::try_from(length).map_err(|_| io::Error::other("the resolver found none"))?,
    );
    Ok(answer)
}
