#!/usr/bin/env python3
"""Checks the licences of all that the program is built from, or prints their notices."""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Crate = dict[str, Any]

CHECKOUT = Path(__file__).resolve().parent.parent
# These ask no more of a program under Apache-2.0 than to pass on their notices.
ALLOWED = {"Apache-2.0", "BSD-3-Clause", "ISC", "MIT", "Unicode-3.0", "Zlib"}
NOTICE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice", re.IGNORECASE)
# Each of these comes from the repository of the other, and lacks a copy of its licence.
COVERED_BY = {"mlua-sys": "mlua", "tonic-prost": "tonic"}
# C code whose notice is in a header: its name, its crate, that header, and the notice in it.
BUNDLED = [
    ("Lua", "lua-src", "lua-5.4*/lua.h", r"\* Copyright \(C\).*?IN THE SOFTWARE\."),
    ("SQLite", "libsqlite3-sys", "sqlite3/sqlite3.h", r"\*\* The author disclaims.*?than you give\."),
]


def is_allowed(expression: str) -> bool:
    """Evaluates an SPDX expression. What it does not understand is not allowed.

    >>> [is_allowed(it) for it in ["MIT/GPL-3.0", "(GPL-2.0 OR MIT) AND ISC", "GPL-2.0 AND ISC OR MIT"]]
    [True, True, True]
    >>> [is_allowed(it) for it in ["", "MIT AND GPL-3.0", "(MIT OR ISC) AND GPL-3.0", "MIT WITH x"]]
    [False, False, False, False]
    """
    while group := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(group[0], "MIT" if is_allowed(group[1]) else "refused")
    choices = re.split(r" OR |/", expression)
    return any(all(name.strip() in ALLOWED for name in choice.split(" AND ")) for choice in choices)


def output_of(*command: str) -> str:
    return subprocess.run(command, cwd=CHECKOUT, check=True, stdout=subprocess.PIPE, text=True).stdout


def dependencies() -> list[Crate]:
    """Build dependencies count, since some bring code that is linked."""
    host = output_of("rustc", "--print", "host-tuple").strip()
    graph = json.loads(
        output_of("cargo", "metadata", "-q", "--locked", "--format-version=1", "--filter-platform", host)
    )
    edges = {node["id"]: node["deps"] for node in graph["resolve"]["nodes"]}
    reached, waiting = set(), [graph["resolve"]["root"]]
    while waiting:
        for edge in edges[waiting.pop()]:
            if edge["pkg"] not in reached and any(use["kind"] != "dev" for use in edge["dep_kinds"]):
                reached.add(edge["pkg"])
                waiting.append(edge["pkg"])
    return [crate for crate in graph["packages"] if crate["id"] in reached - set(graph["workspace_members"])]


def notices(crates: list[Crate]) -> Iterator[tuple[str, str]]:
    """Each notice, after the name of what it covers."""
    homes = {crate["name"]: Path(crate["manifest_path"]).parent for crate in crates}
    for crate in crates:
        home = homes.get(COVERED_BY.get(crate["name"], ""), Path(crate["manifest_path"]).parent)
        files = [path for path in sorted(home.rglob("*")) if NOTICE_FILE.match(path.name)]
        texts = [path.read_text() for path in files if path.is_file() and path.suffix != ".rs"]
        if not texts:
            sys.exit(f"{crate['name']} has no licence file; find its notice, and add it to COVERED_BY")
        yield from ((f"{crate['name']} {crate['version']}", text) for text in texts)
    for name, carrier, header, pattern in BUNDLED:
        sources = "".join(path.read_text() for path in homes[carrier].glob(header))
        if not (notice := re.search(pattern, sources, re.DOTALL)):
            sys.exit(f"{carrier} no longer has {name}'s notice in {header}; correct BUNDLED")
        yield name, notice[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "notices"])
    action = parser.parse_args().action

    crates = dependencies()
    if refused := [f"{it['name']} ({it['license']})" for it in crates if not is_allowed(it["license"] or "")]:
        sys.exit(f"these have no licence that jobfence can be shipped with: {', '.join(refused)}")
    covered: dict[str, list[str]] = defaultdict(list)
    covered[(CHECKOUT / "LICENSE").read_text().strip()] += ["jobfence", "Rust's standard library"]
    for name, text in notices(crates):
        covered[text.strip()].append(name)
    if action == "check":
        print(f"all {len(crates)} crates have an allowed licence, and a notice")
        return
    print("jobfence is under the Apache License 2.0. The program is also built from the works below.")
    for text, names in covered.items():
        print(f"\n{'=' * 79}\n{', '.join(dict.fromkeys(names))}\n{'-' * 79}\n{text}")


if __name__ == "__main__":
    main()
