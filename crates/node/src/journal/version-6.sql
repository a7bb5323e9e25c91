ALTER TABLE jobs ADD COLUMN array_job INTEGER;
ALTER TABLE jobs ADD COLUMN array_index INTEGER;
CREATE INDEX jobs_by_array ON jobs (array_job, ended_at) WHERE array_job IS NOT NULL;

-- An array's submission, used by each task whose `submissions.body` is empty. Deleted when the last task ends.
CREATE TABLE arrays (
    job         INTEGER PRIMARY KEY,
    body        TEXT NOT NULL
) STRICT;
