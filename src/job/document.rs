//! Reading JSON and TOML as people save them, with errors that name the field and the mend.

use std::fmt;

use serde::de::DeserializeOwned;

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

/// Decodes UTF-8 or UTF-16, drops a byte order mark, and makes every line end in LF.
pub fn decode(bytes: &[u8]) -> Result<String, DocumentError> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units)
            .map_err(|_| DocumentError::new(None, "it is broken UTF-16; save it as UTF-8", None))
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
            let line = line_at(bytes, error.valid_up_to());
            DocumentError::new(None, "it is not UTF-8; save it as UTF-8", Some(line))
        })?,
    };
    let text = text.trim_start_matches('\u{feff}');
    // Where lines end in LF, a lone CR is content.
    Ok(if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") })
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, DocumentError> {
    let describe = |path, error: &serde_json::Error| {
        let message = error.to_string();
        let message = message.rsplit_once(" at line ").map_or(&*message, |(start, _)| start);
        let prefix = if error.is_data() { "" } else { "this is not valid JSON: " };
        DocumentError::new(path, &format!("{prefix}{message}"), Some(error.line()))
    };
    // serde would also fill a struct from an array, by position.
    if !text.trim_start().starts_with('{') {
        return Err(DocumentError::new(None, "expected a JSON object, starting with {", None));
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
        // Pasted text often has these, and they look like spaces.
        let culprit = culprit.replace('\u{a0}', "<no-break space>");
        let message = format!("`{}` is not valid TOML: {}", culprit.trim(), error.message());
        DocumentError::new(None, &message, line(&error))
    })?;
    serde_path_to_error::deserialize(input).map_err(|failure| {
        DocumentError::new(Some(failure.path()), failure.inner().message(), line(failure.inner()))
    })
}

/// Tells the two apart by content, since a spec may come from a pipe.
pub fn from_json_or_toml<T: DeserializeOwned>(text: &str) -> Result<T, DocumentError> {
    if text.trim_start().starts_with('{') { from_json(text) } else { from_toml(text) }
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
    use crate::job::Spec;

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
