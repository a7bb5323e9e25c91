-- The rows of `submissions` and `arrays` whose jobs have ended. From this version on, those stay until the job is pruned.
CREATE TABLE kept_submissions (
    job             INTEGER NOT NULL,
    -- Whether the row is in `arrays`.
    is_array        INTEGER NOT NULL,
    uid             INTEGER NOT NULL,
    -- Unix seconds.
    ended_at        INTEGER NOT NULL,
    bytes           INTEGER NOT NULL,
    has_environment INTEGER NOT NULL,
    PRIMARY KEY (job, is_array)
) STRICT, WITHOUT ROWID;
