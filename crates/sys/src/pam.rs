//! A PAM transaction without a conversation. libpam is loaded at run time, since few sites need it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;

use libloading::Library;

const RHOST: c_int = 4;
const RUSER: c_int = 8;
const ESTABLISH_CREDENTIALS: c_int = 0x2;
const DELETE_CREDENTIALS: c_int = 0x4;
const CONVERSATION_ERROR: c_int = 19;
/// For `pam_end`: the modules free their memory, and leave the session's files.
const DATA_SILENT: c_int = 0x4000_0000;

type Handle = *mut c_void;

#[repr(C)]
struct Conversation {
    converse: extern "C" fn(c_int, *const c_void, *mut c_void, *mut c_void) -> c_int,
    data: usize,
}

extern "C" fn refuse(_: c_int, _: *const c_void, _: *mut c_void, _: *mut c_void) -> c_int {
    CONVERSATION_ERROR
}

static CONVERSATION: Conversation = Conversation { converse: refuse, data: 0 };

/// Modules may change the calling process in any way, so use it in one that then exits.
pub struct Pam {
    library: Library,
    handle: Handle,
}

impl Pam {
    pub fn start(service: &CStr, user: &CStr, host: &CStr) -> io::Result<Self> {
        type Start = unsafe extern "C" fn(
            *const c_char,
            *const c_char,
            *const Conversation,
            *mut Handle,
        ) -> c_int;
        type SetItem = unsafe extern "C" fn(Handle, c_int, *const c_char) -> c_int;
        // SAFETY: libpam's initialisers have no preconditions.
        let library = unsafe { Library::new("libpam.so.0") }.map_err(io::Error::other)?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: `Start` is the function's signature. The strings are copied, and the conversation is static.
        let code = unsafe {
            let start = library.get::<Start>(b"pam_start").map_err(io::Error::other)?;
            start(service.as_ptr(), user.as_ptr(), &CONVERSATION, &raw mut handle)
        };
        if code != 0 {
            return Err(io::Error::other(format!("pam_start fails with code {code}")));
        }
        let pam = Self { library, handle };
        for (item, value) in [(RUSER, user), (RHOST, host)] {
            // SAFETY: `SetItem` is its signature for items that are strings, which it copies. The handle is live.
            pam.check("pam_set_item", unsafe {
                let set = pam.library.get::<SetItem>(b"pam_set_item").map_err(io::Error::other)?;
                set(handle, item, value.as_ptr())
            })?;
        }
        Ok(pam)
    }

    /// Opens a session that another process may close. As under slurmd, the `account` stack is not run.
    pub fn open_session(self) -> io::Result<()> {
        self.call("pam_setcred", ESTABLISH_CREDENTIALS)?;
        self.call("pam_open_session", 0)?;
        self.call("pam_end", DATA_SILENT)
    }

    pub fn close_session(self) -> io::Result<()> {
        let closed = self.call("pam_close_session", 0);
        closed.and(self.call("pam_setcred", DELETE_CREDENTIALS)).and(self.call("pam_end", 0))
    }

    fn call(&self, name: &str, flags: c_int) -> io::Result<()> {
        type Call = unsafe extern "C" fn(Handle, c_int) -> c_int;
        // SAFETY: each function that our callers name has this signature. The handle is live, since `pam_end` is
        // the last call of methods that consume `self`.
        self.check(name, unsafe {
            self.library.get::<Call>(name.as_bytes()).map_err(io::Error::other)?(self.handle, flags)
        })
    }

    fn check(&self, name: &str, code: c_int) -> io::Result<()> {
        type Describe = unsafe extern "C" fn(Handle, c_int) -> *const c_char;
        if code == 0 {
            return Ok(());
        }
        // SAFETY: `Describe` is its signature. It ignores the handle, and returns a static string for every code.
        let text = unsafe {
            let describe =
                self.library.get::<Describe>(b"pam_strerror").map_err(io::Error::other)?;
            CStr::from_ptr(describe(std::ptr::null_mut(), code))
        };
        Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            format!("{name}: {}", text.to_string_lossy()),
        ))
    }
}
