#!/usr/bin/python3
# Prints: 4950
import sqlite3
import tempfile

with tempfile.TemporaryDirectory() as directory:
    writer = sqlite3.connect(f"{directory}/study.db")
    writer.execute("pragma journal_mode = wal")
    writer.execute("create table trials (score)")
    with writer:
        writer.executemany("insert into trials values (?)", zip(range(100)))
    reader = sqlite3.connect(f"{directory}/study.db")
    print(reader.execute("select sum(score) from trials").fetchone()[0])
    reader.close()
    writer.close()
