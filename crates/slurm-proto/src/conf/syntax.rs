//! Parses Slurm's configuration syntax: case-insensitive `Key=value` pairs, comments, continued lines and includes.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};

use jobfence_types::{Uid, config, document};

const DEEPEST_INCLUDE: u32 = 16;

#[derive(Clone, Debug, Default)]
pub struct Line {
    /// The file name and line number, for messages.
    pub place: String,
    pub pairs: Vec<(String, String)>,
}

impl Line {
    /// Reads one line that is in no file.
    pub fn parse(place: &str, text: &str) -> anyhow::Result<Self> {
        Ok(Self { place: place.to_owned(), pairs: pairs(text.trim()).context(place.to_owned())? })
    }

    pub fn all(&self, key: &str) -> impl Iterator<Item = &str> {
        self.pairs
            .iter()
            .filter(move |(name, _)| name.eq_ignore_ascii_case(key))
            .map(|(_, value)| &**value)
    }

    /// The key's last value, or `None` if that is empty.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.all(key).last().filter(|value| !value.is_empty())
    }

    pub fn starts_with(&self, key: &str) -> bool {
        self.pairs.first().is_some_and(|(name, _)| name.eq_ignore_ascii_case(key))
    }

    pub fn number<T: FromStr>(&self, key: &str) -> anyhow::Result<Option<T>> {
        let parse = |value: &str| {
            value
                .parse()
                .ok()
                .with_context(|| format!("{}: {key}={value} is not a fitting number", self.place))
        };
        self.get(key).map(parse).transpose()
    }

    /// The items of a value such as `Alloc,Contain`.
    pub fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        self.get(key)
            .into_iter()
            .flat_map(|value| value.split(','))
            .map(str::trim)
            .filter(|word| !word.is_empty())
    }

    pub fn has_word(&self, key: &str, word: &str) -> bool {
        self.words(key).any(|found| found.eq_ignore_ascii_case(word))
    }

    /// The line as Slurm would read it.
    pub fn to_text(&self) -> String {
        let quote = |value: &str| if value.contains(char::is_whitespace) { "\"" } else { "" };
        let pairs =
            self.pairs.iter().map(|(key, value)| format!("{key}={0}{value}{0}", quote(value)));
        Vec::from_iter(pairs).join(" ")
    }

    pub fn is_yes(&self, key: &str) -> bool {
        ["yes", "true", "1", "up"].iter().any(|word| self.has_word(key, word))
    }
}

/// The lines of a file and of those that it includes.
#[derive(Default)]
pub struct Document {
    pub lines: Vec<Line>,
    sources: Vec<(PathBuf, std::fs::Metadata)>,
}

impl Document {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut document = Self::default();
        document.add_file(path, DEEPEST_INCLUDE)?;
        Ok(document)
    }

    pub fn read_if_present(path: &Path) -> anyhow::Result<Self> {
        if path.try_exists().unwrap_or(true) { Self::read(path) } else { Ok(Self::default()) }
    }

    /// The files name programs that root runs, so only root and SlurmUser may be able to change them.
    pub fn ensure_trusted(&self, slurm_user: Uid) -> anyhow::Result<()> {
        self.sources.iter().try_for_each(|(path, source)| {
            config::ensure_was_trusted(path, source, slurm_user)
                .with_context(|| format!("{} is refused", path.display()))
        })
    }

    /// Merges the global settings into one line, omitting lines that describe a node, a partition or the like.
    pub fn settings(&self, path: &Path) -> Line {
        const RECORDS: [&str; 6] =
            ["PowerAction", "NodeName", "PartitionName", "DownNodes", "NodeSet", "FrontendName"];
        let plain =
            self.lines.iter().filter(|line| !RECORDS.iter().any(|key| line.starts_with(key)));
        Line {
            place: path.display().to_string(),
            pairs: plain.flat_map(|line| line.pairs.clone()).collect(),
        }
    }

    fn add_file(&mut self, path: &Path, depth_left: u32) -> anyhow::Result<()> {
        let (bytes, source) =
            config::read_bytes(path).with_context(|| path.display().to_string())?;
        self.sources.extend(source.map(|source| (path.to_owned(), source)));
        for statement in statements(path, &bytes)? {
            match statement {
                Statement::Include { place, pattern } => {
                    self.include(path, &pattern, depth_left).context(place)?
                }
                Statement::Pairs(line) => self.lines.push(line),
            }
        }
        Ok(())
    }

    fn include(&mut self, from: &Path, pattern: &str, depth_left: u32) -> anyhow::Result<()> {
        let depth_left =
            depth_left.checked_sub(1).context("the files include each other without end")?;
        let cluster =
            self.lines.iter().rev().find_map(|line| line.get("ClusterName")).unwrap_or_default();
        let path = from.with_file_name("").join(pattern.replace("%c", &cluster.to_lowercase()));
        if !pattern.contains('*') {
            return self.add_file(&path, depth_left);
        }
        glob::glob(&path.to_string_lossy())?
            .try_for_each(|found| self.add_file(&found?, depth_left))
    }
}

pub enum Statement {
    Include { place: String, pattern: String },
    Pairs(Line),
}

/// Decodes lossily: Slurm reads bytes, so a comment may be in any encoding.
pub fn text_of(bytes: &[u8]) -> std::io::Result<String> {
    Ok(document::with_lf(&String::from_utf8_lossy(&document::transcode(bytes)?)))
}

/// Parses one file. `path` is used only in messages.
pub fn statements(path: &Path, bytes: &[u8]) -> anyhow::Result<Vec<Statement>> {
    let text = text_of(bytes)?;
    let read = |(number, line): (usize, String)| {
        let place = format!("{}, line {number}", path.display());
        Ok(match line.split_once(char::is_whitespace) {
            Some((word, pattern)) if word.eq_ignore_ascii_case("include") => {
                Statement::Include { place, pattern: pattern.trim().to_owned() }
            }
            _ => Statement::Pairs(Line { pairs: pairs(&line).context(place.clone())?, place }),
        })
    };
    logical_lines(&text).into_iter().map(read).collect()
}

/// Joins continued lines, and drops comments and blank lines. Each result has the number of its first line.
pub fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let (mut lines, mut unfinished) = (Vec::new(), None::<(usize, String)>);
    for (number, physical) in (1..).zip(text.lines()) {
        let (first, mut line) = unfinished.take().unwrap_or((number, String::new()));
        let (mut characters, mut goes_on) = (physical.chars(), false);
        while let Some(character) = characters.next().filter(|character| *character != '#') {
            let rest = characters.as_str();
            goes_on = character == '\\'
                && (rest.trim().is_empty()
                    || rest.trim_start().starts_with('#') && !rest.starts_with('#'));
            if goes_on {
                break;
            }
            line.extend(if character == '\\' { characters.next() } else { Some(character) });
        }
        if goes_on {
            unfinished = Some((first, line));
        } else {
            lines.push((first, line));
        }
    }
    let trimmed =
        lines.into_iter().chain(unfinished).map(|(number, line)| (number, line.trim().to_owned()));
    trimmed.filter(|(_, line)| !line.is_empty()).collect()
}

fn pairs(mut rest: &str) -> anyhow::Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !rest.is_empty() {
        let Some((key, after)) = rest.split_once('=') else {
            bail!("{rest:?} is not of the form Key=value")
        };
        let (key, after) = (key.trim_end(), after.trim_start());
        ensure!(
            !key.is_empty() && !key.contains(char::is_whitespace),
            "{key:?} is not a key; write Key=value"
        );
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => quoted
                .split_once('"')
                .with_context(|| format!("the quote after {key}= is not closed"))?,
            None => after.split_once(char::is_whitespace).unwrap_or((after, "")),
        };
        pairs.push((key.to_owned(), value.to_owned()));
        rest = after.trim_start();
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_comments_escapes_quotes_and_continued_lines() {
        let lines = logical_lines("# all\n\na = 1 B=\"x y\" \\ # more\n\tc=d\\#e # f\nG=\\\n");
        let read: Vec<_> = lines
            .iter()
            .map(|(number, line)| format!("{number} {:?}", pairs(line).unwrap()))
            .collect();
        assert_eq!(read, [r#"3 [("a", "1"), ("B", "x y"), ("c", "d#e")]"#, r#"5 [("G", "")]"#]);
        assert!(["a", "a b=1", "=1", "a=\"1"].iter().all(|line| pairs(line).is_err()));
    }
}
