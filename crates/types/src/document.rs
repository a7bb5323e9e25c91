//! Parses JSON and TOML despite BOMs, UTF-16 and CRLF, with errors that name the field and the fix.

use std::fmt;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::printable;

#[derive(Debug, PartialEq, Eq)]
pub struct DocumentError {
    pub field: Option<String>,
    pub problem: String,
}

impl fmt::Display for DocumentError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.field {
            Some(field) => write!(f, "{field}: {}", self.problem),
            None => f.write_str(&self.problem),
        }
    }
}

impl std::error::Error for DocumentError {}

impl DocumentError {
    fn new(path: Option<&serde_path_to_error::Path>, message: &str, line: Option<usize>) -> Self {
        let clip = |text: &str, most| printable(&text.chars().take(most).collect::<String>());
        let field = path.map(ToString::to_string).filter(|path| path != "." && path != "?");
        let problem = clip(&suggest(message).unwrap_or_else(|| message.trim().to_owned()), 600);
        Self {
            field: field.map(|field| clip(&field, 100)),
            problem: match line {
                Some(line) => format!("{problem} (line {line})"),
                None => problem,
            },
        }
    }
}

/// Converts a file with a byte order mark to UTF-8. Any other file is unchanged, since a script need not be UTF-8.
pub fn transcode(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut reader =
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    let mut text = Vec::with_capacity(bytes.len());
    reader.read_to_end(&mut text).map(|_| text)
}

/// Decodes a file that must be text, and converts its line endings to LF.
pub fn decode(bytes: &[u8]) -> Result<String, DocumentError> {
    let bytes =
        transcode(bytes).map_err(|error| DocumentError::new(None, &error.to_string(), None))?;
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line = line_at(&bytes, error.valid_up_to());
        DocumentError::new(None, "it is not UTF-8; save it as UTF-8", Some(line))
    })?;
    Ok(with_lf(text))
}

pub fn with_lf(text: &str) -> String {
    // Where lines end in LF, a lone CR is content.
    if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") }
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, DocumentError> {
    let describe = |path, error: &serde_json::Error| {
        let message = error.to_string();
        let message = message.rsplit_once(" at line ").map_or(&*message, |(start, _)| start);
        if error.is_data() {
            return DocumentError::new(path, message, Some(error.line()));
        }
        let message = format!("this is not valid JSON: {message} at column {}", error.column());
        DocumentError::new(path, &message, Some(error.line()))
    };
    // serde would also fill a struct from an array, by position.
    if !text.trim_start().starts_with('{') {
        let line = line_at(text.as_bytes(), text.len() - text.trim_start().len());
        let mut error =
            DocumentError::new(None, "expected a JSON object, starting with {", Some(line));
        if let Err(syntax) = serde_json::from_str::<IgnoredAny>(text) {
            error.problem += &format!("; {}", describe(None, &syntax));
        }
        return Err(error);
    }
    let mut input = serde_json::Deserializer::from_str(text);
    let failure = match serde_path_to_error::deserialize(&mut input) {
        Ok(value) => return input.end().map(|()| value).map_err(|error| describe(None, &error)),
        Err(failure) => failure,
    };
    Err(describe(Some(failure.path()), failure.inner()))
}

pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, DocumentError> {
    let line =
        |error: &toml::de::Error| error.span().map(|span| line_at(text.as_bytes(), span.start));
    let input = toml::Deserializer::parse(text).map_err(|error| {
        let culprit = line(&error).and_then(|line| text.lines().nth(line - 1)).unwrap_or_default();
        // Pasted text often has no-break spaces, which look like ordinary ones.
        let culprit = culprit.replace('\u{a0}', "<no-break space>");
        let message = format!("`{}` is not valid TOML: {}", culprit.trim(), error.message());
        DocumentError::new(None, &message, line(&error))
    })?;
    serde_path_to_error::deserialize(input).map_err(|failure| {
        DocumentError::new(Some(failure.path()), failure.inner().message(), line(failure.inner()))
    })
}

/// Detects the format from the content, since a spec may come from a pipe.
pub fn from_json_or_toml<T: DeserializeOwned>(text: &str) -> Result<T, DocumentError> {
    let has_json_keys = text.contains("\":") && !text.lines().any(looks_like_toml);
    from_either(text, has_json_keys)
}

/// Like `from_json_or_toml`, but a malformed file named `*.json` gets the JSON parser's error.
pub fn from_file<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T, DocumentError> {
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        from_either(text, true)
    } else {
        from_json_or_toml(text)
    }
}

fn from_either<T: DeserializeOwned>(
    text: &str,
    is_meant_as_json: bool,
) -> Result<T, DocumentError> {
    // TOML in a file with the wrong name is still TOML.
    let is_toml = || text.lines().any(looks_like_toml) && text.parse::<toml::Table>().is_ok();
    let is_json = text.trim_start().starts_with('{') || (is_meant_as_json && !is_toml());
    if is_json { from_json(text) } else { from_toml(text) }
}

/// Whether the line starts with `key =`.
fn looks_like_toml(line: &str) -> bool {
    let is_bare = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    line.split_once('=').is_some_and(|(key, _)| key.trim().chars().all(is_bare))
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

/// Turns serde's list of every known name into the one that was probably meant.
fn suggest(message: &str) -> Option<String> {
    let (kind, rest) = [("key", "unknown field `"), ("value", "unknown variant `")]
        .into_iter()
        .find_map(|(kind, prefix)| Some((kind, message.strip_prefix(prefix)?)))?;
    let (given, expected) = rest.rsplit_once("`, expected ")?;
    let given: String = given.chars().take(64).collect();
    let plain = given.trim().to_lowercase().replace('-', "_");
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let likeness = |name: &str| strsim::jaro_winkler(&plain, &name.to_lowercase());
    let best = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some(if likeness(best) > 0.8 {
        format!("unknown {kind} `{given}`; did you mean `{best}`?")
    } else {
        format!("unknown {kind} `{given}`; use one of {}", known.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Spec;

    fn read(bytes: &[u8]) -> Result<Spec, DocumentError> {
        from_json_or_toml(&decode(bytes)?)
    }

    #[test]
    fn saved_forms_read_as_the_clean_file() {
        let toml = "mem = \"64M\"\nname = \"café\"\nscript = \"\"\"#!/bin/sh\ntrue\n\"\"\"\n";
        let json =
            "{\n\"mem\": \"64mb\", \"name\": \"café\",\n\"script\": \"#!/bin/sh\\ntrue\\n\"}";
        let clean = read(toml.as_bytes()).unwrap();
        for text in [toml, json] {
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
            for bytes in [windows.as_bytes(), &utf16, text.replace('\n', "\r").as_bytes()] {
                assert_eq!(read(bytes).unwrap(), clean);
            }
        }
    }

    #[test]
    fn broken_json_gets_the_json_error_with_its_place() {
        let error =
            |name: &str, text| from_file::<Spec>(Path::new(name), text).unwrap_err().to_string();
        let cases = [
            ("// a job\n{\"mem\": 1}", "expected value at column 1 (line 1)"),
            ("\n\"mem\": 1}", "trailing characters at column 6 (line 2)"),
            ("[{\"mem\": 1}]", "expected a JSON object, starting with { (line 1)"),
            ("{\"mem\": 1,\n \"name\" \"a\"}", "expected `:` at column 9 (line 2)"),
        ];
        for (text, place) in cases {
            for name in ["job.json", "-"] {
                assert!(error(name, text).ends_with(place), "{}", error(name, text));
            }
        }
        assert!(error("job.JSON", "mem: 1").contains("not valid JSON"));
        assert!(error("job", "script = '\"a\": b'\nmem = 1M").contains("not valid TOML"));
        assert_eq!(from_file::<Spec>(Path::new("job.json"), "pids = 4").unwrap().pids, Some(4));
    }

    #[test]
    fn counts_may_be_text_or_have_a_point() {
        for text in ["pids = 4", "pids = \"4\"", "pids = 4.0", r#"{"pids": 4.0}"#] {
            assert_eq!(read(text.as_bytes()).unwrap().pids, Some(4));
        }
        assert!(read(b"pids = 4.5").unwrap_err().problem.contains("write a whole number"));
    }

    #[test]
    fn errors_name_the_field_the_value_and_the_mend() {
        let error = |text: &str| read(text.as_bytes()).unwrap_err().to_string();
        assert_eq!(
            error("\nmemory = \"1G\""),
            "memory: unknown key `memory`; did you mean `mem`? (line 2)"
        );
        assert!(error(r#"{"kill-wait": 1}"#).contains("did you mean `kill_wait`?"));
        assert!(error(r#"{"mem": "64X"}"#).starts_with("mem: \"64X\" is not a size: write a"));
        assert!(error(r#"{"mem": 1, "mem": 2}"#).contains("duplicate field `mem`"));
        assert!(error(r#"{"mem": 1} x"#).contains("not valid JSON: trailing"));
        assert!(error("mem = 64M").starts_with("`mem = 64M` is not valid TOML"));
        assert!(read(b"\nname = \"caf\xe9\"").unwrap_err().problem.ends_with("UTF-8 (line 2)"));
    }
}
