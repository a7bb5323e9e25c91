//! Expands Slurm hostlists such as `n[1-2,5],gpu[08-10]`.

use anyhow::{Context, ensure};

const MAX_NAMES: usize = 1 << 16;
/// Limits the bracketed ranges in one name, since each costs a pass over all names expanded so far.
const MAX_RANGES: usize = 4;
const MAX_NAME: usize = 255;

/// Returns the names in the order written, and keeps zero padding.
pub fn expand(list: &str) -> anyhow::Result<Vec<String>> {
    expand_at_most(list, MAX_NAMES)
}

pub fn expand_at_most(list: &str, most: usize) -> anyhow::Result<Vec<String>> {
    let (mut names, mut depth) = (Vec::new(), 0i32);
    let is_between_items = |character: char| {
        depth += i32::from(character == '[') - i32::from(character == ']');
        depth == 0 && (character == ',' || character.is_whitespace())
    };
    for item in list.split(is_between_items).filter(|item| !item.is_empty()) {
        let start: String = item.chars().take(80).collect();
        names.extend(
            expand_item(item, most - names.len())
                .with_context(|| format!("{start:?} is not a list of names"))?,
        );
    }
    Ok(names)
}

pub fn position(list: &str, name: &str) -> anyhow::Result<Option<usize>> {
    Ok(expand(list)?.iter().position(|listed| listed == name))
}

fn expand_item(mut item: &str, room: usize) -> anyhow::Result<Vec<String>> {
    ensure!(item.matches('[').count() <= MAX_RANGES, "a name has more than {MAX_RANGES} ranges");
    let mut names = vec![String::new()];
    while !item.is_empty() {
        let (plain, endings, rest) = match item.split_once('[') {
            Some((plain, rest)) => {
                let (ranges, rest) = rest.split_once(']').context("a `[` is not closed")?;
                (plain, numbers(ranges, room)?, rest)
            }
            None => (item, vec![String::new()], ""),
        };
        ensure!(!plain.contains(']'), "a `]` closes nothing");
        ensure!(names.len() * endings.len() <= room, "it has too many");
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        ensure!(
            longest(&names) + plain.len() + longest(&endings) <= MAX_NAME,
            "a name is too long"
        );
        names = names
            .iter()
            .flat_map(|name| endings.iter().map(move |end| format!("{name}{plain}{end}")))
            .collect();
        item = rest;
    }
    Ok(names)
}

fn numbers(ranges: &str, room: usize) -> anyhow::Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (low, high, width) = (first.parse::<u32>()?, last.parse::<u32>()?, first.len());
        ensure!(low <= high && width <= 16, "write ranges as in 1-4");
        ensure!(((high - low) as usize) < room - numbers.len(), "it has too many");
        numbers.extend((low..=high).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_order_and_padding() {
        let names = expand("n[5,1-2],gpu[08-10]-ib, r[1-2]c[1-2] x").unwrap();
        assert_eq!(names.join(" "), "n5 n1 n2 gpu08-ib gpu09-ib gpu10-ib r1c1 r1c2 r2c1 r2c2 x");
    }

    #[test]
    fn refuses_what_is_broken_or_vast() {
        for list in [
            "n[1",
            "n1]",
            "n[2-1]",
            "n[]",
            "n[1][1][1][1][1]",
            "n[a]",
            "n[0-4000000000]",
            "n[0-999][0-999]",
            "a[0-65535],b",
        ] {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
