//! Normalizes a batch script, and parses the directives in its header.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, bail, ensure};

use super::getopt::{Opt, Order, ParsedArgs, parse};
use jobfence_types::document;

/// Undoes a Windows editor's BOM, UTF-16 and CRLF. Other bytes stay, since a script need not be UTF-8.
pub fn clean(bytes: Vec<u8>) -> anyhow::Result<Vec<u8>> {
    let bytes = document::transcode(&bytes)?;
    ensure!(!bytes.trim_ascii().is_empty(), "the batch script is empty");
    ensure!(
        !bytes.contains(&0),
        "it holds NUL bytes, so it is no script; for a program, use --wrap"
    );
    ensure!(
        bytes.starts_with(b"#!"),
        "this does not look like a batch script: its first line must start with #! and an interpreter, as in #!/bin/sh"
    );
    let line_end = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
    let lines =
        bytes.split(|byte| *byte == line_end).map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    Ok(lines.collect::<Vec<_>>().join(&b'\n'))
}

/// The line number and words of each line that starts with `prefix`, up to the script's first command.
pub fn directives(script: &[u8], prefix: &str) -> anyhow::Result<Vec<(usize, Vec<OsString>)>> {
    let is_command = |line: &[u8]| line.trim_ascii().first().is_some_and(|first| *first != b'#');
    let header =
        (1..).zip(script.split(|byte| *byte == b'\n')).take_while(|(_, line)| !is_command(line));
    let own =
        header.filter_map(|(number, line)| Some((number, line.strip_prefix(prefix.as_bytes())?)));
    own.map(|(number, rest)| Ok((number, words(rest).with_context(|| format!("line {number}"))?)))
        .collect()
}

/// Parses the options in the script's `#SBATCH` lines.
pub fn options(known: &[Opt], script: &[u8]) -> anyhow::Result<ParsedArgs> {
    let read = |words| {
        let given = parse(known, Order::Mixed, words)?;
        let Some(word) = given.words.first() else { return Ok(given) };
        let hint = if word.is_ascii() {
            "put a value with spaces in quotes, and # before a comment"
        } else {
            "a word processor may have changed a dash, a quote or a space"
        };
        bail!("{word:?} is no option; {hint}")
    };
    // `#SLURM` is the old spelling, which Slurm still reads.
    let mut lines = [directives(script, "#SBATCH")?, directives(script, "#SLURM ")?].concat();
    lines.sort_by_key(|(number, _)| *number);
    read(lines.iter().flat_map(|(_, words)| words.clone()).collect()).or_else(|whole| {
        // A value may be on the line after its option, so lines are parsed singly only to locate an error.
        for (number, words) in lines {
            read(words).with_context(|| format!("line {number}"))?;
        }
        Err(whole)
    })
}

/// The first line that looks like a directive, but comes too late to be one.
pub fn late_directive(script: &[u8]) -> Option<usize> {
    let lines = (1..).zip(script.split(|byte| *byte == b'\n'));
    let body =
        lines.skip_while(|(_, line)| line.trim_ascii().first().is_none_or(|first| *first == b'#'));
    // Stop at a here-document, whose directives belong to another script.
    let mut own = body.take_while(|(_, line)| !line.windows(2).any(|pair| pair == b"<<"));
    own.find(|(_, line)| {
        ["#SBATCH", "#PBS ", "#BSUB "].iter().any(|it| line.starts_with(it.as_bytes()))
    })
    .map(|(number, _)| number)
}

/// Quotes group, a backslash escapes even inside them, and `#` starts a comment even inside a word.
fn words(line: &[u8]) -> anyhow::Result<Vec<OsString>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<Vec<u8>>, None);
    let mut bytes = line.iter().copied();
    while let Some(byte) = bytes.next() {
        match (byte, quote) {
            (b'\\', _) => {
                bytes.next().into_iter().for_each(|next| word.get_or_insert_default().push(next))
            }
            (_, Some(open)) if byte == open => quote = None,
            (b'"' | b'\'', None) => (quote, word) = (Some(byte), Some(word.unwrap_or_default())),
            (b'#', None) => break,
            (_, None) if byte.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    if let Some(open) = quote {
        bail!("unmatched {}; close it, or put a backslash before it", char::from(open));
    }
    Ok(words.into_iter().chain(word).map(OsString::from_vec).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(header: &str) -> String {
        let lines = directives(format!("#!/bin/sh\n{header}").as_bytes(), "#SBATCH");
        lines.map_or_else(|error| format!("{error:#}"), |lines| format!("{lines:?}"))
    }

    #[test]
    fn words_are_split_as_slurm_does() {
        assert_eq!(
            read("#SBATCH-J 'a #b'\\ \"\\\"\"\t''  x#y"),
            r#"[(2, ["-J", "a #b \"", "", "x"])]"#
        );
        assert_eq!(
            read(" #SBATCH a\n \t\n##SBATCH b\n#SBATCH c\ntrue\n#SBATCH '"),
            r#"[(5, ["c"])]"#
        );
        assert_eq!(read("#SBATCH -J x \\"), r#"[(2, ["-J", "x"])]"#);
        assert!(read("\n#SBATCH -J it's").starts_with("line 3: unmatched '"));
    }

    #[test]
    fn saved_forms_give_the_clean_script() {
        let script = "#!/bin/sh\n#SBATCH -J café\necho\n";
        let windows = format!("\u{feff}{}", script.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [windows.into_bytes(), utf16, script.replace('\n', "\r").into_bytes()] {
            assert_eq!(clean(saved).unwrap(), script.as_bytes());
        }
        let latin1 = b"#!/bin/sh\nprintf 'caf\xe9\r.'\n".to_vec();
        assert_eq!(clean(latin1.clone()).unwrap(), latin1);
    }

    #[test]
    fn a_late_directive_is_found_outside_here_documents() {
        assert_eq!(late_directive(b"#!/bin/sh\n#SBATCH a\nset -e\n#SBATCH b\n"), Some(4));
        assert_eq!(late_directive(b"#!/bin/sh\nsbatch <<END\n#SBATCH b\nEND\n"), None);
    }
}
