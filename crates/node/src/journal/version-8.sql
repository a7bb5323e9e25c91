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
-- For a page of an array's tasks, and for one task by its index.
CREATE INDEX jobs_by_task ON jobs (array_job, id, array_index) WHERE array_job IS NOT NULL;
