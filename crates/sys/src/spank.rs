//! Loads a SPANK plugin, calls it, and passes its calls from `spank_exports.c` to a `SpankHost`.
//!
//! A plugin is the site's own code, and is trusted to keep to the interface. What it is given is never freed, since
//! it may keep any pointer.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::ptr::{NonNull, null_mut};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use jobfence_types::{OsText, Plugin};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpankError {
    Failed = 3000,
    BadArgument,
    NoTask,
    VariableExists,
    NoVariable,
    NoSpace,
    NotRemote,
    NoSuchId,
    NotStarted,
    NotAvailable,
}

/// A value of `spank_get_item`, as the C type that the item has.
#[derive(Debug, PartialEq)]
pub enum SpankItem {
    U16(u16),
    U32(u32),
    I32(i32),
    U64(u64),
    Text(String),
    Words(Vec<OsText>),
    Groups(Vec<u32>),
}

pub trait SpankHost: Sync {
    fn context(&self) -> i32;
    /// `key` is the id that a conversion starts from.
    fn item(&self, item: i32, key: u32) -> Result<SpankItem, SpankError>;
    fn variable(&self, name: &str) -> Result<OsText, SpankError>;
    fn set_variable(
        &self,
        name: &str,
        value: Option<OsText>,
        overwrites: bool,
    ) -> Result<(), SpankError>;
    fn register_option(&self, option: SpankOption) -> Result<(), SpankError>;
    /// The argument of an option that the user gave.
    fn find_option(&self, name: &str) -> Result<Option<OsText>, SpankError>;
    fn prepend(&self, words: Vec<OsText>) -> Result<(), SpankError>;
}

type OptionCallback = unsafe extern "C" fn(c_int, *const c_char, c_int) -> c_int;

#[repr(C)]
struct RawOption {
    name: *const c_char,
    argument_name: *const c_char,
    usage: *const c_char,
    has_argument: c_int,
    value: c_int,
    callback: Option<OptionCallback>,
}

#[derive(Clone)]
pub struct SpankOption {
    pub name: String,
    value: c_int,
    callback: Option<OptionCallback>,
}

impl SpankOption {
    /// `None` for the entry that ends a table.
    ///
    /// # Safety
    /// `raw` must point to an option of a loaded plugin.
    unsafe fn read(raw: *const RawOption) -> Option<Self> {
        // SAFETY: the caller vouches for the struct, whose name is a string or null.
        unsafe {
            let RawOption { name, value, callback, .. } = *raw;
            Some(Self { name: text(name)?.0.to_string_lossy().into_owned(), value, callback })
        }
    }

    /// Tells the plugin that the user gave the option, and returns the plugin's code.
    pub fn call(&self, argument: Option<&OsText>) -> i32 {
        let argument = argument.map_or(null_mut(), |text| leak(text.as_bytes()));
        // SAFETY: the plugin is never unloaded, and the argument is a string or null.
        self.callback.map_or(0, |callback| unsafe { callback(self.value, argument, 1) })
    }
}

/// A plugin may change its process in any way, so load it only in one that exits afterwards.
pub struct SpankLibrary {
    library: &'static Library,
    arguments: (c_int, *mut *mut c_char),
    pub name: String,
    /// The year, month and patch number of the Slurm that it was built for.
    pub release: [u8; 3],
}

impl SpankLibrary {
    /// All of a process's plugins have the first `host` that is given.
    pub fn load(plugin: &Plugin, host: &'static dyn SpankHost) -> io::Result<Self> {
        HOST.get_or_init(|| {
            // SAFETY: the table is static, and has the layout of `struct host`.
            unsafe { jobfence_spank_serve(&FUNCTIONS) };
            host
        });
        super::fork::fork_through_libc();
        // SAFETY: its initialisers are the site's code. With RTLD_NOW, a function that we lack is an error here.
        let opened = unsafe { Library::open(Some(&plugin.path), RTLD_NOW | RTLD_LOCAL) };
        let library = &*Box::leak(Box::new(opened.map_err(io::Error::other)?));
        let find = |name: &str| {
            address_of(library, name).ok_or_else(|| io::Error::other(format!("it has no {name}")))
        };
        // SAFETY: in every plugin of Slurm's, the first two are strings and the third is an unsigned int.
        let (kind, name, version) = unsafe {
            (
                CStr::from_ptr(find("plugin_type")?.cast()),
                CStr::from_ptr(find("plugin_name")?.cast()),
                *find("plugin_version")?.cast::<c_uint>(),
            )
        };
        if kind != c"spank" {
            return Err(io::Error::other(format!("its type is {kind:?}")));
        }
        let [_, release @ ..] = version.to_be_bytes();
        let arguments = leak_all(plugin.arguments.iter().map(String::as_bytes));
        Ok(Self { library, arguments, name: name.to_string_lossy().into_owned(), release })
    }

    pub fn has(&self, symbol: &str) -> bool {
        address_of(self.library, symbol).is_some()
    }

    /// Calls one of the `slurm_spank_` functions, and returns its code. That is 0 if the plugin has no such function.
    pub fn call(&self, symbol: &str) -> i32 {
        type Callback = unsafe extern "C" fn(*mut c_void, c_int, *mut *mut c_char) -> c_int;
        // The state is the host's, so the handle only has to be other than null.
        let (handle, (count, words)) = (NonNull::dangling().as_ptr(), self.arguments);
        // SAFETY: each such function has this signature, and the arguments are never freed.
        unsafe {
            self.library
                .get::<Callback>(symbol.as_bytes())
                .map_or(0, |call| call(handle, count, words))
        }
    }

    /// Those of its table `spank_options`.
    pub fn options(&self) -> Vec<SpankOption> {
        let Some(table) = address_of(self.library, "spank_options") else { return Vec::new() };
        // SAFETY: the table ends with an entry that has no name, and none is read after that.
        (0..)
            .map_while(|index| unsafe { SpankOption::read(table.cast::<RawOption>().add(index)) })
            .collect()
    }
}

fn address_of(library: &Library, symbol: &str) -> Option<*const c_void> {
    // SAFETY: only the address is taken.
    unsafe { library.get::<*const c_void>(symbol.as_bytes()) }.ok().map(|found| *found)
}

/// Cuts the text at any NUL.
fn leak(bytes: &[u8]) -> *mut c_char {
    let start = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
    CString::new(start).unwrap_or_default().into_raw()
}

/// A count, and an array that ends in null.
fn leak_all<'a>(words: impl Iterator<Item = &'a [u8]>) -> (c_int, *mut *mut c_char) {
    let all = Vec::from_iter(words.map(leak).chain([null_mut()]));
    (length(all.len() - 1), all.leak().as_mut_ptr())
}

fn length(count: usize) -> c_int {
    count.try_into().unwrap_or(c_int::MAX)
}

/// # Safety
/// `raw` must be a string or null.
unsafe fn text(raw: *const c_char) -> Option<OsText> {
    // SAFETY: the caller vouches for it.
    (!raw.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(raw) }.to_bytes()).into())
}

/// `struct host` of `spank_exports.c`, which rejects the null pointers that these do not expect.
#[repr(C)]
struct Functions(
    extern "C" fn() -> c_int,
    unsafe extern "C" fn(c_int, c_uint, *mut c_void, *mut c_int) -> c_int,
    unsafe extern "C" fn(*const c_char, *mut c_char, c_int) -> c_int,
    unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> c_int,
    unsafe extern "C" fn(*const RawOption) -> c_int,
    unsafe extern "C" fn(*const RawOption, *mut *mut c_char) -> c_int,
    unsafe extern "C" fn(c_int, *const *const c_char) -> c_int,
);

static FUNCTIONS: Functions =
    Functions(context, item, get_variable, set_variable, register_option, find_option, prepend);
static HOST: OnceLock<&'static dyn SpankHost> = OnceLock::new();

unsafe extern "C" {
    fn jobfence_spank_serve(functions: &'static Functions);
}

fn answer(work: impl FnOnce(&dyn SpankHost) -> Result<(), SpankError>) -> c_int {
    let done = HOST.get().map_or(Err(SpankError::Failed), |host| work(*host));
    done.map_or_else(|error| error as c_int, |()| 0)
}

extern "C" fn context() -> c_int {
    HOST.get().map_or(0, |host| host.context())
}

unsafe extern "C" fn item(
    item: c_int,
    key: c_uint,
    value: *mut c_void,
    count: *mut c_int,
) -> c_int {
    answer(|host| {
        let found = host.item(item, key)?;
        // SAFETY: the plugin passes a pointer to the item's type, which is the one that the host gives.
        unsafe {
            match found {
                SpankItem::U16(number) => *value.cast() = number,
                SpankItem::U32(number) => *value.cast() = number,
                SpankItem::I32(number) => *value.cast() = number,
                SpankItem::U64(number) => *value.cast() = number,
                SpankItem::Text(text) => *value.cast() = leak(text.as_bytes()),
                SpankItem::Words(words) => {
                    let (length, array) = leak_all(words.iter().map(OsText::as_bytes));
                    *value.cast() = array;
                    count.as_mut().into_iter().for_each(|count| *count = length);
                }
                SpankItem::Groups(groups) => {
                    count.as_mut().into_iter().for_each(|count| *count = length(groups.len()));
                    *value.cast() = groups.leak().as_mut_ptr();
                }
            }
        }
        Ok(())
    })
}

unsafe extern "C" fn get_variable(name: *const c_char, buffer: *mut c_char, size: c_int) -> c_int {
    answer(|host| {
        // SAFETY: the plugin passes a string.
        let value = host.variable(&unsafe { CStr::from_ptr(name) }.to_string_lossy())?;
        let room = (size.unsigned_abs() as usize).checked_sub(1).ok_or(SpankError::NoSpace)?;
        let copied = value.as_bytes().len().min(room);
        // SAFETY: the buffer has `size` bytes, and `copied` is less than that.
        unsafe {
            buffer.copy_from_nonoverlapping(value.as_bytes().as_ptr().cast(), copied);
            *buffer.add(copied) = 0;
        }
        if copied == value.as_bytes().len() { Ok(()) } else { Err(SpankError::NoSpace) }
    })
}

unsafe extern "C" fn set_variable(
    name: *const c_char,
    value: *const c_char,
    overwrites: c_int,
) -> c_int {
    // SAFETY: the plugin passes a string, and the value is another or null.
    let (name, value) = unsafe { (CStr::from_ptr(name).to_string_lossy(), text(value)) };
    answer(|host| host.set_variable(&name, value, overwrites != 0))
}

unsafe extern "C" fn register_option(raw: *const RawOption) -> c_int {
    // SAFETY: the plugin passes an option.
    let option = unsafe { SpankOption::read(raw) };
    answer(|host| host.register_option(option.ok_or(SpankError::BadArgument)?))
}

unsafe extern "C" fn find_option(raw: *const RawOption, argument: *mut *mut c_char) -> c_int {
    // SAFETY: the plugin passes an option, and a place for its argument or null.
    let (option, has_argument, place) =
        unsafe { (SpankOption::read(raw), (*raw).has_argument != 0, argument.as_mut()) };
    answer(|host| {
        let found = host.find_option(&option.ok_or(SpankError::BadArgument)?.name)?;
        if has_argument {
            *place.ok_or(SpankError::BadArgument)? =
                found.map_or(null_mut(), |it| leak(it.as_bytes()));
        }
        Ok(())
    })
}

unsafe extern "C" fn prepend(count: c_int, words: *const *const c_char) -> c_int {
    // SAFETY: the plugin passes `count` strings, or fewer and then null.
    let words =
        (0..count.unsigned_abs() as usize).map_while(|index| unsafe { text(*words.add(index)) });
    answer(|host| host.prepend(words.collect()))
}
