//! The layout of `scontrol show`.

use jobfence_types::printable;

pub enum Record {
    /// Lines of `Key=Value`, with an empty one after them.
    Block(Vec<String>),
    /// Like `Block`, but indented further and with no empty line. Used for licences.
    Compact(Vec<String>),
    /// A message that there is nothing to show.
    Remark(&'static str),
}

impl Record {
    pub fn write(&self, on_one_line: bool) -> String {
        let (lines, between, end) = match self {
            Self::Remark(text) => return (*text).to_owned(),
            Self::Block(lines) | Self::Compact(lines) if on_one_line => (lines, " ", ""),
            Self::Block(lines) => (lines, "\n   ", "\n"),
            Self::Compact(lines) => (lines, "\n    ", ""),
        };
        lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join(between) + end
    }
}
