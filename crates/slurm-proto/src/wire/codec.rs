//! Encodes and decodes the protocol's primitive types. Memory is allocated for items received, never for a count.

use std::fmt;

use super::version::Version;

#[derive(Debug, PartialEq)]
pub struct Malformed {
    /// The innermost field that failed to decode, or empty.
    pub field: &'static str,
    pub problem: &'static str,
}

impl Malformed {
    pub(super) fn new(problem: &'static str) -> Self {
        Self { field: "", problem }
    }

    pub(super) fn at(self, field: &'static str) -> Self {
        Self { field: if self.field.is_empty() { field } else { self.field }, ..self }
    }
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let at = if self.field.is_empty() { "" } else { ", at " };
        write!(f, "the message {}{at}{}", self.problem, self.field)
    }
}

impl std::error::Error for Malformed {}

pub(super) type Result<T> = std::result::Result<T, Malformed>;

/// More than the number of nodes in any cluster, or of arguments in any command.
const MAX_ITEMS: usize = 1 << 18;

pub trait Wire: Sized {
    fn put(&self, out: &mut Writer);
    fn pull(input: &mut Reader) -> Result<Self>;
}

/// The rest of a message. A layout that differs between versions looks at `version`.
pub struct Reader<'a> {
    pub version: Version,
    pub credentials: CredType,
    pub rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(version: Version, rest: &'a [u8]) -> Self {
        Self { version, credentials: CredType::Munge, rest }
    }

    /// Decodes a value that takes up all the rest.
    pub fn finish<T: Wire>(mut self) -> Result<T> {
        let value = T::pull(&mut self)?;
        if self.rest.is_empty() { Ok(value) } else { Err(Malformed::new("has bytes left over")) }
    }
}

/// The site's `CredType`, which decides a job credential's layout. Nothing in a message names it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CredType {
    #[default]
    Munge,
    Slurm,
}

pub struct Writer {
    pub version: Version,
    pub bytes: Vec<u8>,
}

impl Writer {
    pub fn new(version: Version) -> Self {
        Self { version, bytes: Vec::new() }
    }
}

pub fn encode(version: Version, value: &impl Wire) -> Vec<u8> {
    let mut out = Writer::new(version);
    value.put(&mut out);
    out.bytes
}

pub fn decode<T: Wire>(version: Version, bytes: &[u8]) -> Result<T> {
    Reader::new(version, bytes).finish()
}

/// Declares structs whose fields are encoded in order. `[count]` marks a field whose length an earlier field gives.
/// `where V43..` marks one that only those versions have; in the others it has its default value.
macro_rules! record {
    ($($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $type:ty $([$count:expr])? $(where $versions:expr)?),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $name { $($(#[$note])* pub $field: $type),* }

        impl Wire for $name {
            fn put(&self, out: &mut $crate::wire::Writer) {
                $(if true $(&& $versions.contains(&out.version))? {
                    self.$field.put(out);
                })*
            }

            fn pull(input: &mut $crate::wire::Reader) -> Result<Self, Malformed> {
                $(let $field = if true $(&& $versions.contains(&input.version))? {
                    <$type>::pull(input $(, $count)?)
                        .map_err(|error| error.at(concat!(stringify!($name), ".", stringify!($field))))?
                } else {
                    Default::default()
                };)*
                Ok(Self { $($field),* })
            }
        }
    )*};
}
pub(super) use record;

pub(super) fn bytes<'a>(input: &mut Reader<'a>, length: usize) -> Result<&'a [u8]> {
    input.rest.split_off(..length).ok_or(Malformed::new("is cut short"))
}

pub(super) fn put_count(count: usize, out: &mut Writer) {
    u32::try_from(count).unwrap_or(u32::MAX).put(out);
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Writer) {
                out.bytes.extend(self.to_be_bytes());
            }

            fn pull(input: &mut Reader) -> Result<Self> {
                let (first, rest) = input.rest.split_first_chunk().ok_or(Malformed::new("is cut short"))?;
                input.rest = rest;
                Ok(Self::from_be_bytes(*first))
            }
        }
    )*};
}
integers!(u8, u16, u32, u64, i64);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Blob(pub Vec<u8>);

impl Wire for Blob {
    fn put(&self, out: &mut Writer) {
        put_count(self.0.len(), out);
        out.bytes.extend(&self.0);
    }

    fn pull(input: &mut Reader) -> Result<Self> {
        let length = u32::pull(input)?;
        Ok(Self(bytes(input, length as usize)?.to_vec()))
    }
}

/// A NUL-terminated C string, or a null string. It need not be UTF-8.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Text(Blob);

impl Text {
    /// The bytes before the NUL. Empty for a null string.
    pub fn bytes(&self) -> &[u8] {
        self.0.0.split(|byte| *byte == 0).next().unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes().is_empty()
    }

    pub fn lossy(&self) -> String {
        String::from_utf8_lossy(self.bytes()).into_owned()
    }
}

impl<T: AsRef<[u8]>> From<T> for Text {
    fn from(text: T) -> Self {
        Self(Blob([text.as_ref(), &[0]].concat()))
    }
}

impl Wire for Text {
    fn put(&self, out: &mut Writer) {
        self.0.put(out);
    }

    fn pull(input: &mut Reader) -> Result<Self> {
        let blob = Blob::pull(input)?;
        match blob.0.last() {
            None | Some(0) => Ok(Self(blob)),
            Some(_) => Err(Malformed::new("has a string without an end")),
        }
    }
}

/// The remaining bytes of a message, unparsed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rest(pub Vec<u8>);

impl Wire for Rest {
    fn put(&self, out: &mut Writer) {
        out.bytes.extend(&self.0);
    }

    fn pull(input: &mut Reader) -> Result<Self> {
        Ok(Self(std::mem::take(&mut input.rest).to_vec()))
    }
}

impl Rest {
    /// The printable strings in it. For replies whose layout changes in every release, and of which little is needed.
    pub fn strings(&self) -> impl Iterator<Item = &str> {
        (0..self.0.len()).filter_map(|at| {
            let (length, after) = self.0[at..].split_first_chunk()?;
            // The length comes first, so a wrong guess mostly fails here, before any byte is looked at.
            let text = after.get(..u32::from_be_bytes(*length) as usize)?.strip_suffix(&[0])?;
            let is_text = !text.is_empty() && !text.iter().any(u8::is_ascii_control);
            is_text.then(|| str::from_utf8(text).ok())?
        })
    }
}

/// A list whose count is encoded elsewhere. A count of `NONE` means an empty list.
#[derive(Clone, Debug, PartialEq)]
pub struct Bare<T>(pub Vec<T>);

impl<T> Default for Bare<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Wire> Bare<T> {
    pub(super) fn put(&self, out: &mut Writer) {
        self.0.iter().for_each(|item| item.put(out));
    }

    pub(super) fn pull(input: &mut Reader, count: u32) -> Result<Self> {
        let count = if count == super::numbers::NONE { 0 } else { count as usize };
        if count > input.rest.len().min(MAX_ITEMS) {
            return Err(Malformed::new("counts more items than it can hold"));
        }
        (0..count).map(|_| T::pull(input)).collect::<Result<_>>().map(Self)
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Writer) {
        put_count(self.len(), out);
        self.iter().for_each(|item| item.put(out));
    }

    fn pull(input: &mut Reader) -> Result<Self> {
        match u32::pull(input)? {
            super::numbers::NONE => Err(Malformed::new("lacks an array")),
            count => Ok(Bare::pull(input, count)?.0),
        }
    }
}

/// A list with a 16-bit count.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Short<T>(pub Vec<T>);

impl<T: Wire> Wire for Short<T> {
    fn put(&self, out: &mut Writer) {
        u16::try_from(self.0.len()).unwrap_or(u16::MAX).put(out);
        self.0.iter().take(u16::MAX.into()).for_each(|item| item.put(out));
    }

    fn pull(input: &mut Reader) -> Result<Self> {
        let count = u16::pull(input)?;
        Ok(Self(Bare::pull(input, count.into())?.0))
    }
}

/// A list that may be absent, which a count of `NONE` marks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct List<T>(pub Option<Vec<T>>);

impl<T: Wire> Wire for List<T> {
    fn put(&self, out: &mut Writer) {
        match &self.0 {
            Some(items) => items.put(out),
            None => super::numbers::NONE.put(out),
        }
    }

    fn pull(input: &mut Reader) -> Result<Self> {
        match u32::pull(input)? {
            super::numbers::NONE => Ok(Self(None)),
            count => Ok(Self(Some(Bare::pull(input, count)?.0))),
        }
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Writer) {
        u8::from(self.is_some()).put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn pull(input: &mut Reader) -> Result<Self> {
        match u8::pull(input)? {
            0 => Ok(None),
            1 => T::pull(input).map(Some),
            _ => Err(Malformed::new("has a flag that is neither 0 nor 1")),
        }
    }
}

/// A bitmap, kept in its hexadecimal wire form, so that a large declared size allocates nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bitmap(Option<(u32, Text)>);

impl Bitmap {
    /// The bits that are set, in rising order.
    pub fn ones(&self) -> impl Iterator<Item = usize> {
        let digits = self
            .0
            .as_ref()
            .and_then(|(_, mask)| mask.bytes().strip_prefix(b"0x"))
            .unwrap_or_default();
        digits.iter().rev().enumerate().flat_map(|(place, digit)| {
            let value = char::from(*digit).to_digit(16).unwrap_or(0);
            (0..4).filter(move |bit| value >> bit & 1 == 1).map(move |bit| place * 4 + bit)
        })
    }
}

impl Wire for Bitmap {
    fn put(&self, out: &mut Writer) {
        self.0.as_ref().map_or(super::numbers::NONE, |(size, _)| *size).put(out);
        self.0.iter().for_each(|(_, mask)| mask.put(out));
    }

    fn pull(input: &mut Reader) -> Result<Self> {
        Ok(Self(match u32::pull(input)? {
            super::numbers::NONE => None,
            size => Some((size, Text::pull(input)?)),
        }))
    }
}

/// A value for each node, run-length encoded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Runs<T> {
    count: u32,
    pub values: Vec<T>,
    pub repeats: Vec<u32>,
}

impl<T: Copy> Runs<T> {
    pub fn of(values: Vec<T>, repeats: Vec<u32>) -> Self {
        Self { count: u32::try_from(values.len()).unwrap_or(u32::MAX), values, repeats }
    }

    pub fn each(&self) -> impl Iterator<Item = T> {
        self.values
            .iter()
            .zip(&self.repeats)
            .flat_map(|(value, repeats)| std::iter::repeat_n(*value, *repeats as usize))
    }
}

impl<T: Wire + Default> Wire for Runs<T> {
    fn put(&self, out: &mut Writer) {
        self.count.put(out);
        if self.count > 0 {
            self.values.put(out);
            self.repeats.put(out);
        }
    }

    fn pull(input: &mut Reader) -> Result<Self> {
        match u32::pull(input)? {
            0 => Ok(Self::default()),
            count => Ok(Self { count, values: Vec::pull(input)?, repeats: Vec::pull(input)? }),
        }
    }
}
