-- How each pruned job ended. `body` is JSON.
CREATE TABLE results (
    id          INTEGER PRIMARY KEY,
    uid         INTEGER NOT NULL,
    -- The id of its array, or else its own.
    family      INTEGER NOT NULL,
    array_index INTEGER,
    body        TEXT NOT NULL
) STRICT;
CREATE INDEX results_by_family ON results (family);
CREATE INDEX results_by_user ON results (uid, family);

-- The last report of each attempt after which its job was queued again. Pruned with the job.
CREATE TABLE attempts (
    serial      INTEGER PRIMARY KEY,
    job         INTEGER NOT NULL,
    attempt     INTEGER NOT NULL,
    uid         INTEGER NOT NULL,
    -- Unix seconds.
    ended_at    INTEGER NOT NULL,
    report      TEXT NOT NULL
) STRICT;
CREATE UNIQUE INDEX attempts_by_job ON attempts (job, attempt);

-- Covers the query that chooses what to prune, which then reads no report.
CREATE INDEX jobs_for_pruning ON jobs (uid, array_job, ended_at);

-- In version 6 every assigned job is Slurm's, and its `handling` is not stored.
UPDATE submissions SET body = json_set(body, '$.handling', json('{
    "terms_only_tasks": true, "continues_before_term": true, "loses_largest_process": true,
    "is_launch_lenient": true, "has_script_file": true, "may_idle": true, "shares_cpus": true
}'))
WHERE json_valid(body) AND job IN (
    SELECT id FROM jobs WHERE json_valid(report) AND json_extract(report, '$.requested.assigned')
);
