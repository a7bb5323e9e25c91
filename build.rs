//! SPANK plugins look for the functions of `crates/sys/src/spank_exports.c` in the program that loads them.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    for names in ["spank_*", "slurm_*"] {
        println!("cargo::rustc-link-arg-bins=-Wl,--export-dynamic-symbol={names}");
    }
}
