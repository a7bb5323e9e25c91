#!/usr/bin/env python3
"""Fails if source files of one crate import each other. Cargo refuses cycles between crates.

A name that is re-exported counts for the file that defines it. Unit tests may import anything.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
USE = re.compile(r"^(pub(?:\(.*?\))? )?use ([^;]+);", re.MULTILINE)
RELATIVE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")
RustPath = tuple[str, ...]


def imports_in(tree: str) -> Iterator[tuple[str, RustPath]]:
    """Each name that a `use` tree brings in, with its path.

    >>> list(imports_in("a::{self, b as c, d::{e,}}"))
    [('a', ('a',)), ('c', ('a', 'b')), ('e', ('a', 'd', 'e'))]
    """
    while group := re.search(r"([\w:]+)\{([^{}]*)\}", tree):
        items = [group[1] + item.strip() for item in group[2].split(",") if item.strip()]
        tree = tree[: group.start()] + ",".join(items) + tree[group.end() :]
    for item in tree.split(","):
        written, _, alias = item.partition(" as ")
        path = tuple(part for part in written.split("::") if part != "self")
        yield alias or path[-1], path


class Crate:
    def __init__(self, source: Path) -> None:
        self.files: dict[RustPath, Path] = {}
        self.code: dict[RustPath, str] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            module = parts[:-1] if file.stem in ("mod", "lib", "main") else parts
            if file.stem != "tests":
                self.files[module] = file
                self.code[module] = re.split(r"mod tests \{", re.sub(r"//.*", "", file.read_text()))[0]

    def imports(self, module: RustPath) -> list[tuple[str, RustPath]]:
        return [item for _, tree in USE.findall(self.code[module]) for item in imports_in(tree)]

    def definer(self, module: RustPath, path: RustPath) -> RustPath | None:
        """The module that defines what `path` means in `module`. `None` if it is in another crate."""
        if path[0] not in ("crate", "super") and (*module, path[0]) not in self.files:
            return None
        for part in path:
            if part in ("crate", "super"):
                module = () if part == "crate" else module[:-1]
            elif (*module, part) in self.files:
                module = (*module, part)
            else:
                imported = dict(self.imports(module)).get(part)
                return self.definer(module, imported) if imported else module
        return module

    def graph(self) -> dict[Path, set[Path]]:
        graph = {}
        for module, code in self.code.items():
            used = [tree for is_public, tree in USE.findall(code) if not is_public]
            body = USE.sub("", code)
            used += RELATIVE_PATH.findall(body) + re.findall(r"(?<![\w:])[a-z_]+(?:::\w+)+", body)
            found = {self.definer(module, path) for tree in used for _, path in imports_in(tree)}
            graph[self.files[module]] = {self.files[it] for it in found if it not in (None, module)}
        return graph


def main() -> None:
    for source in [CHECKOUT / "src", *sorted(CHECKOUT.glob("crates/*/src"))]:
        try:
            TopologicalSorter(Crate(source).graph()).prepare()
        except CycleError as error:
            cycle = " imports ".join(str(file.relative_to(CHECKOUT)) for file in reversed(error.args[1]))
            sys.exit(f"import cycle: {cycle}")


if __name__ == "__main__":
    main()
