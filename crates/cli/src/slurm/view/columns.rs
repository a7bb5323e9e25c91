//! Cells, and the formats of `squeue` and `sinfo`: `-o '%.10i %j'`, `-O jobid:.10,name` and `--sort`.

use std::fmt::Display;

use anyhow::{Context, ensure};

use super::tool::variable_value;
use crate::slurm::getopt::ParsedArgs;
use jobfence_types::printable;

/// The width of a `--Format` field that specifies none.
const NAMED_WIDTH: u16 = 20;

#[derive(Default)]
pub struct Cell {
    text: String,
    /// The primary sort key. Ties are sorted by `text`.
    rank: i128,
    /// Whether the text overflows a narrow column instead of being truncated.
    pub is_whole: bool,
    /// Whether a user chose the text.
    is_free: bool,
}

impl Cell {
    pub fn count(count: impl Into<i128>) -> Self {
        let count = count.into();
        Self::ranked(count, count)
    }

    pub fn ranked(rank: impl Into<i128>, text: impl Display) -> Self {
        Self { rank: rank.into(), ..text.to_string().into() }
    }

    pub fn free(text: impl AsRef<str>) -> Self {
        Self { is_free: true, ..printable(text.as_ref()).into() }
    }

    pub fn whole(self) -> Self {
        Self { is_whole: true, ..self }
    }

    /// Escapes `delimiter` in text that a user chose, so that it cannot add a column to the line.
    pub fn into_text(self, delimiter: Option<&str>) -> String {
        match delimiter.filter(|delimiter| self.is_free && !delimiter.is_empty()) {
            Some(delimiter) => {
                self.text.replace(delimiter, &delimiter.escape_unicode().to_string())
            }
            None => self.text,
        }
    }
}

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Width {
    /// 0 is as wide as the text.
    pub characters: u16,
    pub is_right: bool,
}

impl Width {
    pub fn cut(self, text: &str) -> String {
        text.chars()
            .take(if self.characters == 0 { usize::MAX } else { self.characters.into() })
            .collect()
    }

    pub fn pad(self, text: &str) -> String {
        let width = usize::from(self.characters);
        if self.is_right { format!("{text:>width$}") } else { format!("{text:width$}") }
    }

    /// Reads `[.][N]`, and returns what follows.
    fn read(text: &str, otherwise: u16) -> anyhow::Result<(Self, &str)> {
        let (is_right, text) = text.strip_prefix('.').map_or((false, text), |rest| (true, rest));
        let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let characters = match &text[..text.len() - rest.len()] {
            "" => otherwise,
            digits => {
                digits.parse().ok().with_context(|| format!("{digits} is too wide a column"))?
            }
        };
        Ok((Self { characters, is_right }, rest))
    }
}

pub struct Field<Row> {
    /// Its letter for `--format`, its names for `--Format`, or both, with spaces between.
    keys: &'static str,
    header: &'static str,
    value: fn(&Row) -> Cell,
    /// Whether only the job's owner and root may see the field.
    is_private: bool,
}

pub const fn field<Row>(
    keys: &'static str,
    header: &'static str,
    value: fn(&Row) -> Cell,
) -> Field<Row> {
    Field { keys, header, value, is_private: false }
}

pub const fn private<Row>(
    keys: &'static str,
    header: &'static str,
    value: fn(&Row) -> Cell,
) -> Field<Row> {
    Field { keys, header, value, is_private: true }
}

impl<Row> Field<Row> {
    fn letter(&self) -> Option<char> {
        self.keys.split(' ').find_map(|key| key.parse().ok())
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        self.keys.split(' ').filter(|key| key.len() > 1)
    }
}

/// For `--helpformat` and `--helpFormat`, if one of them is given.
pub fn field_help<Row>(given: &ParsedArgs, fields: &[Field<Row>]) -> Option<Vec<String>> {
    Some(match given.last_of(&["helpformat", "helpFormat"])? {
        ("helpformat", _) => fields
            .iter()
            .filter_map(|it| Some(format!("%{} {}", it.letter()?, it.header)))
            .collect(),
        _ => fields.iter().flat_map(Field::names).map(str::to_owned).collect(),
    })
}

fn by_letter<Row>(fields: &[Field<Row>], letter: char) -> anyhow::Result<&Field<Row>> {
    let found = fields.iter().find(|field| field.letter() == Some(letter));
    found.with_context(|| format!("there is no field %{letter}; --helpformat lists them"))
}

fn by_name<'a, Row>(fields: &'a [Field<Row>], name: &str) -> anyhow::Result<&'a Field<Row>> {
    let found = fields.iter().find(|field| field.names().any(|own| own.eq_ignore_ascii_case(name)));
    found.with_context(|| format!("there is no field {name:?}; --helpFormat lists them"))
}

enum Piece<Row: 'static> {
    Text(String),
    Column(&'static Field<Row>, Width),
}

pub struct Format<Row: 'static>(Vec<Piece<Row>>);

impl<Row> Format<Row> {
    /// Precedence: `--format` or `--Format`, then `chosen`, then `$VARIABLE`, `$VARIABLE2`, and last `usual`.
    pub fn choose(
        given: &ParsedArgs,
        fields: &'static [Field<Row>],
        chosen: Option<&str>,
        variable: &str,
        usual: &str,
    ) -> anyhow::Result<Self> {
        let from =
            |name: &str| variable_value(name).map(|text| text.to_string_lossy().into_owned());
        match (given.last_of(&["format", "Format"]), chosen) {
            (Some(("format", text)), _) => Self::of_letters(fields, &text.to_string_lossy()),
            (Some((_, text)), _) => Self::of_names(fields, &text.to_string_lossy()),
            (None, Some(chosen)) => Self::of_letters(fields, chosen),
            (None, None) => match (from(variable), from(&format!("{variable}2"))) {
                (None, Some(names)) => Self::of_names(fields, &names),
                (letters, _) => Self::of_letters(fields, letters.as_deref().unwrap_or(usual)),
            },
        }
    }

    fn of_letters(fields: &'static [Field<Row>], mut text: &str) -> anyhow::Result<Self> {
        if text == "%all" {
            let all: Vec<_> =
                fields.iter().filter_map(|it| Some(format!("%{}", it.letter()?))).collect();
            return Self::of_letters(fields, &all.join("|"));
        }
        let mut pieces = Vec::new();
        while let Some((before, rest)) = text.split_once('%') {
            pieces.push(Piece::Text(before.to_owned()));
            let (width, rest) = Width::read(rest, 0)?;
            let mut rest = rest.chars();
            pieces.push(match rest.next().context("the format ends before a field's letter")? {
                '%' => Piece::Text("%".to_owned()),
                letter => Piece::Column(by_letter(fields, letter)?, width),
            });
            text = rest.as_str();
        }
        pieces.push(Piece::Text(text.to_owned()));
        Ok(Self(pieces))
    }

    fn of_names(fields: &'static [Field<Row>], text: &str) -> anyhow::Result<Self> {
        let mut pieces = Vec::new();
        for item in text.split(',').filter(|item| !item.is_empty()) {
            let (name, (width, suffix)) = match item.split_once(':') {
                Some((name, rest)) => (name, Width::read(rest, 0)?),
                None => (item, Width::read("", NAMED_WIDTH)?),
            };
            pieces.push(Piece::Column(by_name(fields, name.trim())?, width));
            pieces.push(Piece::Text(suffix.to_owned()));
        }
        ensure!(!pieces.is_empty(), "the format names no field");
        Ok(Self(pieces))
    }

    fn fields(&self) -> impl Iterator<Item = &'static Field<Row>> {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Column(field, _) => Some(*field),
            Piece::Text(_) => None,
        })
    }

    pub fn has_private_fields(&self) -> bool {
        self.fields().any(|field| field.is_private)
    }

    pub fn has_any(&self, letters: &str) -> bool {
        self.fields().filter_map(Field::letter).any(|letter| letters.contains(letter))
    }

    fn join(&self, cell: impl Fn(&Field<Row>) -> Cell) -> String {
        let has_bars =
            self.0.iter().any(|piece| matches!(piece, Piece::Text(it) if it.contains('|')));
        let write = |piece: &Piece<Row>| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Column(field, width) => {
                let cell = cell(field);
                let (is_whole, text) = (cell.is_whole, cell.into_text(has_bars.then_some("|")));
                width.pad(&if is_whole { text } else { width.cut(&text) })
            }
        };
        self.0.iter().map(write).collect()
    }

    /// `None` under `--noheader`.
    pub fn header(&self, given: &ParsedArgs) -> Option<String> {
        (!given.has("noheader")).then(|| self.join(|field| field.header.into()))
    }

    pub fn line(&self, row: &Row) -> String {
        self.join(|field| (field.value)(row))
    }
}

/// `--sort`: each field, and whether it descends.
pub struct Sorting<Row: 'static>(Vec<(&'static Field<Row>, bool)>);

impl<Row> Sorting<Row> {
    pub fn choose(
        given: &ParsedArgs,
        fields: &'static [Field<Row>],
        usual: &str,
    ) -> anyhow::Result<Self> {
        let text = given.value::<String>("sort")?.unwrap_or_else(|| usual.to_owned());
        let mut keys = Vec::new();
        for item in text.split(',') {
            if let Ok(named) = by_name(fields, item.trim_start_matches(['+', '-'])) {
                keys.push((named, item.starts_with('-')));
                continue;
            }
            // Letters need no commas between them. `#` (configuration order) is ignored, as we keep no such order.
            for key in item.split_inclusive(char::is_alphabetic) {
                if let Some(letter) = key.chars().last().filter(|last| !"+-#".contains(*last)) {
                    keys.push((by_letter(fields, letter).context("--sort")?, key.contains('-')));
                }
            }
        }
        Ok(Self(keys))
    }

    pub fn sort(&self, rows: &mut [Row]) {
        for (field, descends) in self.0.iter().rev() {
            let key = |row: &Row| {
                let Cell { rank, text, .. } = (field.value)(row);
                (rank, text)
            };
            if *descends {
                rows.sort_by_cached_key(|row| std::cmp::Reverse(key(row)));
            } else {
                rows.sort_by_cached_key(key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const FIELDS: &[Field<(&str, u32)>] = &[
        field("j Name", "NAME", |row| Cell::free(row.0)),
        field("l Limit", "LIMIT", |row| Cell::count(row.1).whole()),
    ];
    const ROW: (&str, u32) = ("é|\nlong", 12345);

    #[test]
    fn pads_cuts_and_escapes() {
        let line = |text| Format::of_letters(FIELDS, text).unwrap().line(&ROW);
        assert_eq!(line("<%2j><%.10j><%.2l>%%"), "<é|><  é|\\nlong><12345>%");
        assert_eq!(line("%all"), "é\\u{7c}\\nlong|12345");
        let named = Format::of_names(FIELDS, "limit,NAME:.1x,limit:").unwrap();
        assert_eq!(named.line(&ROW), "12345               éx12345");
        for text in ["%", "%5", "%é", "%65536j"] {
            assert!(Format::of_letters(FIELDS, text).is_err(), "{text}");
        }
    }

    #[test]
    fn sorts_numbers_as_numbers() {
        let mut rows = [("b", 9), ("a", 9), ("a", 10)];
        Sorting::choose(&ParsedArgs::default(), FIELDS, "j-l").unwrap().sort(&mut rows);
        assert_eq!(rows, [("a", 10), ("a", 9), ("b", 9)]);
    }

    proptest! {
        #![proptest_config(jobfence_types::testing::seeded())]

        #[test]
        fn no_format_breaks_a_line(text in "(%\\.?[0-9]{0,6}[jlé]?|[ |é]){0,6}") {
            if let Ok(format) = Format::of_letters(FIELDS, &text) {
                prop_assert!(!format.line(&ROW).contains('\n'));
            }
        }
    }
}
