//! User-controlled text: strings that need not be UTF-8, and escaping them for display.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::openapi::schema::{ArrayBuilder, ObjectBuilder, OneOfBuilder, Type};
use utoipa::openapi::{RefOr, Schema};

/// An argument, path or variable. Unix allows any bytes in these and JSON does not, so what is
/// not UTF-8 travels as an array of bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OsText(pub OsString);

impl OsText {
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub fn as_path(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl<T: AsRef<OsStr>> From<T> for OsText {
    fn from(text: T) -> Self {
        Self(text.as_ref().to_owned())
    }
}

impl fmt::Display for OsText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&printable(&self.0.to_string_lossy()))
    }
}

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self.0.to_str() {
            Some(text) => output.serialize_str(text),
            None => output.collect_seq(self.as_bytes()),
        }
    }
}

impl<'de> Deserialize<'de> for OsText {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct StringOrBytes;

        impl<'de> Visitor<'de> for StringOrBytes {
            type Value = OsText;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string in quotes")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<OsText, E> {
                Ok(text.into())
            }
            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<OsText, A::Error> {
                let bytes = Vec::deserialize(de::value::SeqAccessDeserializer::new(items))?;
                Ok(OsText(OsString::from_vec(bytes)))
            }
        }

        input.deserialize_any(StringOrBytes)
    }
}

impl utoipa::PartialSchema for OsText {
    fn schema() -> RefOr<Schema> {
        let byte =
            ObjectBuilder::new().schema_type(Type::Integer).minimum(Some(1)).maximum(Some(255));
        OneOfBuilder::new()
            .description(Some("A string, or an array of bytes where it is not UTF-8."))
            .item(ObjectBuilder::new().schema_type(Type::String))
            .item(ArrayBuilder::new().items(byte))
            .into()
    }
}

impl utoipa::ToSchema for OsText {}

/// Escapes whatever could start a line, drive a terminal or reorder the text around it.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_not_utf8_survive_json() {
        let latin1 = OsText(OsString::from_vec(b"caf\xe9".to_vec()));
        let json = serde_json::to_string(&latin1).unwrap();
        assert_eq!(json, "[99,97,102,233]");
        assert_eq!(serde_json::from_str::<OsText>(&json).unwrap(), latin1);
    }

    #[test]
    fn escapes_controls_and_keeps_accents() {
        assert_eq!(printable("é\n\x1b[2J"), "é\\n\\u{1b}[2J");
    }
}
