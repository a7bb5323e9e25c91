-- Persistent controller state. The controller defines both the keys and the values.
CREATE TABLE memos (
    key         TEXT PRIMARY KEY,
    body        TEXT NOT NULL
) STRICT;
