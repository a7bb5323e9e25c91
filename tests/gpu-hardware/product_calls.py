"""Which NVML functions and fields jobfence's source uses, directly or through the crate nvml-wrapper."""

import os
import re
from pathlib import Path

FUNCTION = re.compile(r"\bnvml[A-Z]\w+")


def code_of(path):
    """Without comments and unit tests."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", path.read_text(), flags=re.DOTALL)
    return re.split(r"#\[cfg\(test\)\]\s*(?:#\[.*\]\s*)*mod \w+ \{", text)[0]


def functions_in(code):
    return {name for name in FUNCTION.findall(code) if not re.search("_t$|_enum_|_NVML_|_st$", name)}


def methods_in(code):
    return set(re.findall(r"\.\s*(\w+)\s*\(", code)) | set(re.findall(r"\b(?:Device|Nvml|Self)::(\w+)", code))


def wrapper_methods(repository):
    """The functions that each method reaches, by its name."""
    version = re.search(r'name = "nvml-wrapper"\nversion = "(.*)"', (repository / "Cargo.lock").read_text())[
        1
    ]
    cargo = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    source = next(cargo.glob(f"registry/src/*/nvml-wrapper-{version}/src"), None)
    if not source:
        raise SystemExit(f"the source of nvml-wrapper {version} is not below {cargo}; run `cargo fetch`")
    methods = {}
    for name in ("lib.rs", "device.rs", "event.rs", "nv_link.rs"):
        bodies = dict(
            re.findall(
                r"^    (?:pub )?fn (\w+)(.*?)^    \}", code_of(source / name), re.DOTALL | re.MULTILINE
            )
        )
        for method in bodies:
            reached = [method]
            for one in reached:
                own = set(re.findall(r"\b(?:self\s*\.|Self::|Nvml::|nvml\s*\.)\s*(\w+)\s*\(", bodies[one]))
                reached += sorted(own & bodies.keys() - set(reached))
            methods.setdefault(method, set()).update(*(functions_in(bodies[one]) for one in reached))
    return methods


def find(repository, sources):
    """The names of functions, and the numbers of fields."""
    methods, functions, fields = wrapper_methods(repository), set(), set()
    for code in (code for code in map(code_of, sources) if "nvml_wrapper" in code):
        functions.update(functions_in(code), *(methods.get(name, ()) for name in methods_in(code)))
        fields.update(map(int, re.findall(r"FieldId\((\d+)\)", code)))
    # Dropping the wrapper's values calls these.
    return functions | methods["drop"], fields
