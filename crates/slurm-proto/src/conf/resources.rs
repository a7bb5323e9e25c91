//! Reads generic resources (GRES): their counts from `slurm.conf`, and their devices from `gres.conf`.

use anyhow::Context;

use super::syntax::Line;
use crate::hostlist;

/// An item of the node's `Gres=`, or a line of `gres.conf`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resource {
    pub name: String,
    pub model: Option<String>,
    pub count: Option<u64>,
    pub files: Vec<String>,
    pub cores: Option<String>,
    /// Those of its `Flags`, in lower case.
    pub flags: Vec<String>,
}

impl Resource {
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.iter().any(|own| own == flag)
    }

    /// Reads `name[:type][:no_consume][:count]`, for each item.
    pub fn counted(node: &Line) -> Vec<Self> {
        let read = |item: &str| {
            let item = item.split('(').next().unwrap_or(item);
            let mut fields: Vec<&str> =
                item.split(':').filter(|field| *field != "no_consume").collect();
            let count = fields.last().filter(|_| fields.len() > 1).and_then(|last| amount(last));
            fields.truncate(fields.len() - usize::from(count.is_some()));
            let field = |index: usize| fields.get(index).map(|text| (*text).to_owned());
            Self {
                name: field(0).unwrap_or_default(),
                model: field(1),
                count: count.or(Some(1)),
                ..Self::default()
            }
        };
        node.words("Gres").map(read).collect()
    }

    pub fn are_detected(lines: &[Line], node: &str) -> bool {
        let ours = lines.iter().filter(|line| is_about(line, node).unwrap_or(false));
        let last = ours
            .filter(|line| line.get("AutoDetect").is_some())
            .max_by_key(|line| line.get("NodeName").is_some());
        last.is_some_and(|line| !line.has_word("AutoDetect", "off"))
    }

    /// The lines of `gres.conf` that are about this node.
    pub fn placed(lines: &[Line], node: &str) -> anyhow::Result<Vec<Self>> {
        let read = |line: &Line| {
            let is_ours = is_about(line, node)?;
            let Some(name) = line.get("Name").filter(|_| is_ours) else { return anyhow::Ok(None) };
            let count = line
                .get("Count")
                .map(|text| amount(text).with_context(|| format!("Count={text} is not a number")));
            let mut files =
                hostlist::expand(line.get("File").or(line.get("Files")).unwrap_or_default())?;
            // `MultipleFiles` describes a single device, which its first file identifies.
            files.extend(
                hostlist::expand(line.get("MultipleFiles").unwrap_or_default())?
                    .into_iter()
                    .take(1),
            );
            Ok(Some(Self {
                name: name.to_owned(),
                model: line.get("Type").map(str::to_owned),
                count: count.transpose()?,
                files,
                cores: line.get("Cores").map(str::to_owned),
                flags: line.words("Flags").map(str::to_lowercase).collect(),
            }))
        };
        lines.iter().filter_map(|line| read(line).context(line.place.clone()).transpose()).collect()
    }
}

fn is_about(line: &Line, node: &str) -> anyhow::Result<bool> {
    Ok(line.get("NodeName").map_or(Ok(Some(0)), |list| hostlist::position(list, node))?.is_some())
}

/// A number, with K, M, G, T or P for powers of 1024.
fn amount(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let suffix = text[digits.len()..].to_lowercase();
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == suffix)?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}
