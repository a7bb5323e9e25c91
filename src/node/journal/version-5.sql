-- What a controller must not forget. Both columns are its own.
CREATE TABLE memos (
    key         TEXT PRIMARY KEY,
    body        TEXT NOT NULL
) STRICT;
