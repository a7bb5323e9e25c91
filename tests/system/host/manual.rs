//! What is made from the manual, and what it says about the tests.

use std::path::Path;
use std::process::Command;

use crate::harness::{RunExt, read};

tests![each_test_that_the_guarantees_name_exists, the_packaged_configuration_sets_nothing];

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Whether some source file at or below `CRATE::MODULE` has unit tests.
fn has_unit_tests(module: &str) -> bool {
    let part = format!("/{}", module.replacen("::", "/src/", 1).replace("::", "/"));
    let files =
        walkdir::WalkDir::new(Path::new(ROOT).join("crates")).into_iter().map(Result::unwrap);
    files
        .filter(|file| file.file_type().is_file() && file.path().to_string_lossy().contains(&part))
        .any(|file| read(file.path()).contains("#[test]"))
}

fn each_test_that_the_guarantees_name_exists() {
    let page = read(Path::new(ROOT).join("docs/guarantees.md"));
    let (tables, _) = page.split_once("## Threat model").unwrap();
    let tests: Vec<&str> = crate::all_tests().into_iter().map(|(name, _)| name).collect();
    let (mut named, mut missing) = (0, Vec::new());
    for cell in tables.lines().filter_map(|row| Some(row.strip_suffix(" |")?.rsplit_once(" | ")?.1))
    {
        // A bare name is in the module that was named last; the table's head names the first.
        let mut module = "guest::accidents";
        for name in cell.split('`').skip(1).step_by(2) {
            let filter = match name.rsplit_once("::") {
                Some((path, _)) => {
                    module = path;
                    name.to_owned()
                }
                None => format!("{module}::{name}"),
            };
            let exists = tests.iter().any(|test| test.contains(&filter))
                || has_unit_tests(name)
                || (name.contains('/') && Path::new(ROOT).join(name).exists());
            missing.extend((!exists).then_some(filter));
            named += 1;
        }
    }
    assert_eq!(missing, [""; 0]);
    assert!(named > 100, "only {named} names were found");
}

fn the_packaged_configuration_sets_nothing() {
    let text = Command::new(Path::new(ROOT).join("packaging/default-config")).run().ok();
    let file: toml::Table = text.parse().unwrap();
    assert!(file.contains_key("gpu"));
    assert!(
        file.values().all(|table| table.as_table().is_some_and(toml::Table::is_empty)),
        "{file}"
    );
}
