//! The layouts of `sacct`: columns of fixed width, or fields with a delimiter.

use anyhow::{Context, ensure};

use super::fields::{FIELDS, Field, Row};
use crate::slurm::getopt::ParsedArgs;
use crate::slurm::view::columns::{Cell, Width};
use crate::slurm::view::tool::Tool;

pub struct Table {
    columns: Vec<(&'static Field, Width)>,
    /// For `--parsable` and `--parsable2`.
    delimiter: Option<String>,
    ends_with_delimiter: bool,
}

impl Table {
    pub fn new(given: &ParsedArgs, format: &str) -> anyhow::Result<Self> {
        let items = format.split([',', ' ']).filter(|item| !item.is_empty());
        let mut columns = Vec::new();
        for item in items {
            columns.extend(columns_of(item)?);
        }
        ensure!(!columns.is_empty(), "the format names no field");
        let style = given.last_of(&["parsable", "parsable2"]).map(|(long, _)| long);
        let delimiter = given.value("delimiter")?.unwrap_or_else(|| "|".to_owned());
        let ends_with_delimiter = style == Some("parsable");
        Ok(Self { columns, delimiter: style.map(|_| delimiter), ends_with_delimiter })
    }

    pub fn warn_of_unmeasured(&self, tool: &Tool) {
        for (field, _) in self.columns.iter().filter(|(field, _)| field.value.is_none()) {
            tool.warn(format!("{} is not recorded, and stays empty", field.name));
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.columns.iter().any(|(field, _)| field.name == name)
    }

    pub fn header(&self) -> Vec<String> {
        if self.delimiter.is_some() {
            return vec![self.join(|field, _| field.name.into())];
        }
        vec![
            self.join(|field, width| width.cut(field.name).into()),
            self.join(|_, width| "-".repeat(width.characters.into()).into()),
        ]
    }

    pub fn line(&self, row: &Row) -> String {
        self.join(|field, _| field.value.and_then(|value| value(row)).unwrap_or_default())
    }

    fn join(&self, cell: impl Fn(&Field, Width) -> Cell) -> String {
        let cells = self.columns.iter().map(|(field, width)| (cell(field, *width), *width));
        let Some(delimiter) = &self.delimiter else {
            return cells.map(|(cell, width)| fit(cell, width) + " ").collect();
        };
        let texts = cells.map(|(cell, _)| cell.into_text(Some(delimiter)));
        let last = self.ends_with_delimiter.then(String::new);
        texts.chain(last).collect::<Vec<_>>().join(delimiter)
    }
}

/// Pads or truncates a cell to its width. A trailing `+` marks truncation.
fn fit(cell: Cell, width: Width) -> String {
    let (is_whole, text) = (cell.is_whole, cell.into_text(None));
    let mut kept = width.cut(&text);
    if is_whole || kept == text {
        return width.pad(&text);
    }
    kept.pop();
    kept + "+"
}

/// Parses `NAME[%[-]WIDTH]`, where the name may be abbreviated, or be `ALL`.
fn columns_of(item: &str) -> anyhow::Result<Vec<(&'static Field, Width)>> {
    let (name, width) =
        item.split_once('%').map_or((item, None), |(name, width)| (name, Some(width)));
    let width: Option<i16> = width
        .map(str::parse)
        .transpose()
        .with_context(|| format!("{item:?} has no usable width"))?;
    let column = |field: &'static Field| {
        let width = width.unwrap_or(field.width);
        (field, Width { characters: width.unsigned_abs(), is_right: width > 0 })
    };
    if name.eq_ignore_ascii_case("all") {
        return Ok(FIELDS.iter().filter(|field| field.value.is_some()).map(column).collect());
    }
    let starts = |field: &&Field| {
        !name.is_empty()
            && field.name.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name))
    };
    let exact = FIELDS.iter().find(|field| field.name.eq_ignore_ascii_case(name));
    let field = exact.or_else(|| FIELDS.iter().find(starts));
    Ok(vec![column(
        field.with_context(|| {
            format!("Invalid field requested: {name:?}; --helpformat lists them")
        })?,
    )])
}
