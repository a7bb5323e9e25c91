-- MIG instances that this node has made, or may have. None outlives a boot.
CREATE TABLE own_slices (
    gpu         TEXT NOT NULL,
    profile_id  INTEGER NOT NULL,
    start       INTEGER NOT NULL,
    boot_id     TEXT NOT NULL,
    PRIMARY KEY (gpu, profile_id, start)
) STRICT;
