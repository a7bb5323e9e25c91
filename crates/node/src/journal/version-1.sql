-- Version 1 of the journal. Columns of type TEXT hold JSON, except `key`.
CREATE TABLE jobs (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    uid         INTEGER NOT NULL,
    key         TEXT,
    -- With a key: what a repeated submission must match.
    spec_digest BLOB,
    report      TEXT NOT NULL,
    -- From the start to the end: what the job holds, and where its fence is.
    placement   TEXT,
    -- Unix seconds.
    ended_at    INTEGER
) STRICT;
CREATE UNIQUE INDEX jobs_by_key ON jobs (uid, key) WHERE key IS NOT NULL;
CREATE INDEX jobs_by_end ON jobs (ended_at);

-- Deleted when the job ends, since it holds the environment.
CREATE TABLE submissions (
    job         INTEGER PRIMARY KEY,
    body        TEXT NOT NULL
) STRICT;

CREATE TABLE events (
    cursor      INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Unix seconds.
    time        INTEGER NOT NULL,
    body        TEXT NOT NULL
) STRICT;
CREATE INDEX events_by_time ON events (time);

-- At most one row.
CREATE TABLE drain (
    body        TEXT NOT NULL
) STRICT;
