//! The server's side of libpmix, which is loaded at run time. Declared from `pmix_server.h` and `pmix_common.h`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::ptr::{null, null_mut};
use std::sync::{OnceLock, mpsc};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW, Symbol};

const SUCCESS: c_int = 0;
const NOT_FOUND: c_int = -46;
const NOT_SUPPORTED: c_int = -47;
/// The work is done, and no callback follows.
const DONE_AT_ONCE: c_int = -157;
const EVERY_RANK: u32 = u32::MAX - 1;

type Done = Option<unsafe extern "C" fn(c_int, *mut c_void)>;
type Release = unsafe extern "C" fn(*mut c_void);
type DataDone = unsafe extern "C" fn(c_int, *const u8, usize, *mut c_void, Release, *mut c_void);

/// `pmix_proc_t`
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_info_t`, whose value is a union of 24 bytes.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    text: *const c_char,
    number: u32,
    whole: [u64; 3],
}

pub enum PmixValue {
    Flag(bool),
    Text(String),
    Number(u32),
    Rank(u32),
}

/// What libpmix asks of us, on a thread of its own.
pub enum Upcall {
    Connected {
        rank: u32,
    },
    Finalized {
        rank: u32,
        reply: PmixReply,
    },
    /// The rank waits until it is killed.
    Abort {
        rank: u32,
        status: i32,
    },
    /// All local ones of `ranks` have entered a fence; `None` stands for every rank. The reply is all nodes' data, joined.
    Fence {
        ranks: Option<Vec<u32>>,
        data: Vec<u8>,
        reply: PmixReply,
    },
    /// The reply is the data of a rank on another node.
    Fetch {
        rank: u32,
        reply: PmixReply,
    },
}

/// Completes an upcall, with its data or else as not found.
pub type PmixReply = Box<dyn FnOnce(Option<Vec<u8>>) + Send>;

type Handler = Box<dyn Fn(Upcall) + Send + Sync>;
static HANDLER: OnceLock<Handler> = OnceLock::new();

/// It starts threads and is never shut down, so use it in a process of its own.
pub struct Pmix(&'static Library);

impl Pmix {
    pub fn load() -> io::Result<Self> {
        // SAFETY: its initialisers have no preconditions. Its own plugins need RTLD_GLOBAL.
        let opened = unsafe { Library::open(Some("libpmix.so.2"), RTLD_NOW | RTLD_GLOBAL) };
        Ok(Self(Box::leak(Box::new(opened.map_err(io::Error::other)?))))
    }

    /// Such as `OpenPMIx 5.0.7 (PMIx Standard: 4.2, …)`.
    pub fn version(&self) -> io::Result<String> {
        // SAFETY: this is its signature, and it returns a static string.
        let text = unsafe {
            CStr::from_ptr(self
                .get::<unsafe extern "C" fn() -> *const c_char>("PMIx_Get_version")?(
            ))
        };
        Ok(text.to_string_lossy().into_owned())
    }

    pub fn start(&self, settings: &[(&str, PmixValue)], handler: Handler) -> io::Result<()> {
        type Init = unsafe extern "C" fn(*const *const c_void, *const Info, usize) -> c_int;
        const JOB_CONTROL: usize = 19;
        HANDLER
            .set(handler)
            .map_err(|_| io::Error::other("the PMIx server has already started"))?;
        // `pmix_server_module_t`, with room for later releases. A null entry is answered as not supported.
        let module = Box::leak(Box::new([null::<c_void>(); 128]));
        module[..5].copy_from_slice(&[
            connected as _,
            finalized as _,
            abort as _,
            fence as _,
            fetch as _,
        ]);
        // With this entry set, libpmix itself removes the files that ranks register.
        module[JOB_CONTROL] = refuse_job_control as _;
        let settings = leak_infos(settings)?;
        // SAFETY: `Init` is its signature. Each entry has the signature of its field, and nothing is ever freed.
        self.check(unsafe {
            self.get::<Init>("PMIx_server_init")?(
                module.as_ptr(),
                settings.as_ptr(),
                settings.len(),
            )
        })
    }

    /// Registers a namespace, and its local `ranks` as clients that must claim this uid and gid.
    pub fn register(
        &self,
        namespace: &str,
        facts: &[(&str, PmixValue)],
        ranks: &[u32],
        [uid, gid]: [u32; 2],
    ) -> io::Result<()> {
        type Namespace =
            unsafe extern "C" fn(*const u8, c_int, *const Info, usize, Done, *mut c_void) -> c_int;
        type Client =
            unsafe extern "C" fn(*const Process, u32, u32, *mut c_void, Done, *mut c_void) -> c_int;
        let (facts, count) =
            (leak_infos(facts)?, c_int::try_from(ranks.len()).map_err(io::Error::other)?);
        let name = fixed::<256>(namespace)?;
        // SAFETY: these are their signatures. What they are given lives until `wait` returns, after the callback.
        unsafe {
            let (of_namespace, of_client) = (
                self.get::<Namespace>("PMIx_server_register_nspace")?,
                self.get::<Client>("PMIx_server_register_client")?,
            );
            self.wait(|done, data| {
                of_namespace(name.as_ptr(), count, facts.as_ptr(), facts.len(), done, data)
            })?;
            ranks.iter().try_for_each(|&rank| {
                let process = Process { namespace: name, rank };
                self.wait(|done, data| of_client(&process, uid, gid, null_mut(), done, data))
            })
        }
    }

    /// The `NAME=value` entries that libpmix would give a rank.
    pub fn variables(&self, namespace: &str, rank: u32) -> io::Result<Vec<String>> {
        type Setup = unsafe extern "C" fn(*const Process, *mut *const *const c_char) -> c_int;
        let (process, mut entries) = (Process { namespace: fixed(namespace)?, rank }, null());
        // SAFETY: `Setup` is its signature. On success it has made an array of strings that ends in null.
        unsafe {
            self.check(self.get::<Setup>("PMIx_server_setup_fork")?(&process, &raw mut entries))?;
            let all = (0..).map(|index| *entries.add(index)).take_while(|entry| !entry.is_null());
            Ok(all.map(|entry| CStr::from_ptr(entry).to_string_lossy().into_owned()).collect())
        }
    }

    /// Calls `reply` with a local rank's data, once the rank has committed it.
    pub fn request_data(&self, namespace: &str, rank: u32, reply: PmixReply) -> io::Result<()> {
        type Response = unsafe extern "C" fn(c_int, *const u8, usize, *mut c_void);
        type Request = unsafe extern "C" fn(*const Process, Response, *mut c_void) -> c_int;
        unsafe extern "C" fn respond(
            status: c_int,
            data: *const u8,
            length: usize,
            reply: *mut c_void,
        ) {
            // SAFETY: `reply` is the box below, and this is called once. The data lives during the call.
            unsafe {
                Box::from_raw(reply.cast::<PmixReply>())(
                    (status == SUCCESS).then(|| copy(data, length)),
                )
            }
        }
        let (process, reply) =
            (Process { namespace: fixed(namespace)?, rank }, Box::into_raw(Box::new(reply)));
        // SAFETY: `Request` is its signature, and it copies the process.
        self.check(unsafe {
            self.get::<Request>("PMIx_server_dmodex_request")?(&process, respond, reply.cast())
        })
    }

    /// # Safety
    /// `T` must be the function's signature.
    unsafe fn get<T>(&self, name: &str) -> io::Result<Symbol<T>> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.0.get(name.as_bytes()) }.map_err(io::Error::other)
    }

    /// Starts an operation, and waits for its callback.
    fn wait(&self, start: impl FnOnce(Done, *mut c_void) -> c_int) -> io::Result<()> {
        unsafe extern "C" fn done(status: c_int, sender: *mut c_void) {
            // SAFETY: `sender` is the box below, and this is called once.
            unsafe { Box::from_raw(sender.cast::<mpsc::Sender<c_int>>()) }
                .send(status)
                .unwrap_or_default();
        }
        let (sender, result) = mpsc::channel::<c_int>();
        match start(Some(done), Box::into_raw(Box::new(sender)).cast()) {
            SUCCESS => self.check(result.recv().map_err(io::Error::other)?),
            status => self.check(status),
        }
    }

    fn check(&self, status: c_int) -> io::Result<()> {
        if [SUCCESS, DONE_AT_ONCE].contains(&status) {
            return Ok(());
        }
        // SAFETY: this is its signature, and it returns a static string for every status.
        let text = unsafe {
            CStr::from_ptr(self
                .get::<unsafe extern "C" fn(c_int) -> *const c_char>("PMIx_Error_string")?(
                status
            ))
        };
        Err(io::Error::other(format!("libpmix says {}", text.to_string_lossy())))
    }
}

fn fixed<const SIZE: usize>(text: &str) -> io::Result<[u8; SIZE]> {
    let mut array = [0; SIZE];
    let place = array[..SIZE - 1]
        .get_mut(..text.len())
        .ok_or(io::Error::other("a name is too long for PMIx"))?;
    place.copy_from_slice(text.as_bytes());
    Ok(array)
}

fn leak_infos(pairs: &[(&str, PmixValue)]) -> io::Result<&'static [Info]> {
    let info = |(key, value): &(&str, PmixValue)| {
        let mut data = Data { whole: [0; 3] };
        let kind = match value {
            PmixValue::Flag(_) => 1,
            PmixValue::Text(_) => 3,
            PmixValue::Number(_) => 14,
            PmixValue::Rank(_) => 40,
        };
        match value {
            PmixValue::Flag(flag) => data.flag = *flag,
            PmixValue::Text(text) => data.text = CString::new(&**text)?.into_raw(),
            PmixValue::Number(number) | PmixValue::Rank(number) => data.number = *number,
        }
        Ok(Info { key: fixed(key)?, flags: 0, value: Value { kind, data } })
    };
    Ok(pairs.iter().map(info).collect::<io::Result<Vec<_>>>()?.leak())
}

/// # Safety
/// `data` must be null, or point to `length` bytes.
unsafe fn copy(data: *const u8, length: usize) -> Vec<u8> {
    if data.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { std::slice::from_raw_parts(data, length) }.to_vec()
}

/// libpmix's own argument for a callback, which it lets any thread make.
struct Context(*mut c_void);

// SAFETY: we only pass the pointer back.
unsafe impl Send for Context {}

fn data_reply(done: DataDone, context: *mut c_void) -> PmixReply {
    unsafe extern "C" fn release(data: *mut c_void) {
        // SAFETY: `data` is the box below, and libpmix calls this once, when it has read the bytes.
        drop(unsafe { Box::from_raw(data.cast::<Vec<u8>>()) });
    }
    let context = Context(context);
    Box::new(move |data| {
        let (context, status) = (context, if data.is_some() { SUCCESS } else { NOT_FOUND });
        let data = Box::new(data.unwrap_or_default());
        let start = if data.is_empty() { null() } else { data.as_ptr() };
        // SAFETY: the callback is made once, and the bytes live until `release`.
        unsafe { done(status, start, data.len(), context.0, release, Box::into_raw(data).cast()) }
    })
}

fn pass_on(upcall: Upcall) -> c_int {
    HANDLER.get().map_or(NOT_SUPPORTED, |handler| {
        handler(upcall);
        SUCCESS
    })
}

extern "C" fn connected(process: &Process, _: *mut c_void, _: Done, _: *mut c_void) -> c_int {
    pass_on(Upcall::Connected { rank: process.rank });
    DONE_AT_ONCE
}

extern "C" fn finalized(
    process: &Process,
    _: *mut c_void,
    done: Done,
    context: *mut c_void,
) -> c_int {
    let context = Context(context);
    let reply = Box::new(move |_| {
        let context = context;
        if let Some(done) = done {
            // SAFETY: the callback is made once, with libpmix's own argument.
            unsafe { done(SUCCESS, context.0) }
        }
    });
    pass_on(Upcall::Finalized { rank: process.rank, reply })
}

extern "C" fn abort(
    process: &Process,
    _: *mut c_void,
    status: c_int,
    _message: *const c_char,
    _: *const Process,
    _: usize,
    _: Done,
    _: *mut c_void,
) -> c_int {
    pass_on(Upcall::Abort { rank: process.rank, status })
}

unsafe extern "C" fn fence(
    processes: *const Process,
    count: usize,
    _: *const Info,
    _: usize,
    bytes: *const u8,
    length: usize,
    done: DataDone,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libpmix passes `count` processes and `length` bytes. Its header does not give us those to free.
    let (mut ranks, data) = unsafe {
        (Vec::from_iter((0..count).map(|index| (*processes.add(index)).rank)), copy(bytes, length))
    };
    ranks.sort_unstable();
    let ranks = Some(ranks).filter(|ranks| !ranks.contains(&EVERY_RANK));
    pass_on(Upcall::Fence { ranks, data, reply: data_reply(done, context) })
}

extern "C" fn fetch(
    process: &Process,
    _: *const Info,
    _: usize,
    done: DataDone,
    context: *mut c_void,
) -> c_int {
    pass_on(Upcall::Fetch { rank: process.rank, reply: data_reply(done, context) })
}

extern "C" fn refuse_job_control(
    _: *const Process,
    _: *const Process,
    _: usize,
    _: *const Info,
    _: usize,
    _: *const c_void,
    _: *mut c_void,
) -> c_int {
    NOT_SUPPORTED
}
