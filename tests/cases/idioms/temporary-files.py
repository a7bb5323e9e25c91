#!/usr/bin/python3
# Prints: named anonymous
import shutil
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as anonymous:
    Path(directory, "model").write_text("named")
    shutil.move(Path(directory, "model"), "model")
    anonymous.write("anonymous")
    anonymous.seek(0)
    print(Path("model").read_text(), anonymous.read())
