//! Assembles the BPF program of the device filter.

use std::os::fd::AsFd;

use super::cgroup::{Cgroup, Error, Result};
use jobfence_sys as sys;
use jobfence_sys::Instruction;

/// This major is fixed, so it can be denied even while no driver is loaded.
pub const NVIDIA_MAJOR: u32 = 195;

/// Allows or denies a character device. The first matching rule wins; a device that matches none is allowed.
#[derive(Debug, PartialEq)]
pub struct Rule {
    pub allow: bool,
    pub major: u32,
    pub minor: Option<u32>,
}

/// Whether this process may filter devices below `cgroup`. Attaches nothing.
pub(super) fn probe(cgroup: &Cgroup) -> Result<()> {
    let directory = cgroup.open()?;
    let tried = sys::load_device_program(&assemble(&[]))
        .and_then(|_| sys::count_device_programs(directory.as_fd()));
    tried.map(drop).map_err(|cause| Error::new("use cgroup BPF in", &cgroup.0, cause))
}

/// The program gets a `struct bpf_cgroup_dev_ctx` in register 1, and returns 1 to allow.
pub fn assemble(rules: &[Rule]) -> Vec<Instruction> {
    const LOAD_WORD: u8 = 0x61;
    const AND: u8 = 0x57;
    const SKIP_IF_EQUAL: u8 = 0x15;
    const SKIP_UNLESS_EQUAL: u8 = 0x55;
    const MOVE: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    const CHARACTER_DEVICE: u32 = 2;
    let (result, context, kind, major, minor) = (0, 1, 2, 3, 4);

    let instruction = |opcode, target: u8, source: u8, offset, value: u32| Instruction {
        opcode,
        registers: if cfg!(target_endian = "little") {
            source << 4 | target
        } else {
            target << 4 | source
        },
        offset,
        immediate: value.cast_signed(),
    };
    let decide = |allow: bool| {
        [instruction(MOVE, result, 0, 0, allow.into()), instruction(EXIT, 0, 0, 0, 0)]
    };
    let mut program = vec![
        instruction(LOAD_WORD, kind, context, 0, 0),
        instruction(AND, kind, 0, 0, 0xffff),
        instruction(SKIP_IF_EQUAL, kind, 0, 2, CHARACTER_DEVICE),
    ];
    program.extend(decide(true));
    for rule in rules {
        // Reload the major for each rule, or the BPF verifier would track every earlier comparison.
        program.push(instruction(LOAD_WORD, major, context, 4, 0));
        program.push(instruction(
            SKIP_UNLESS_EQUAL,
            major,
            0,
            if rule.minor.is_some() { 4 } else { 2 },
            rule.major,
        ));
        if let Some(wanted) = rule.minor {
            program.push(instruction(LOAD_WORD, minor, context, 8, 0));
            program.push(instruction(SKIP_UNLESS_EQUAL, minor, 0, 2, wanted));
        }
        program.extend(decide(rule.allow));
    }
    program.extend(decide(true));
    program
}
