fn main() {
    println!("cargo::rerun-if-changed=src/spank_exports.c");
    cc::Build::new().file("src/spank_exports.c").compile("spank_exports");
}
