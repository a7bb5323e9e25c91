-- MIG instances that jobfence has created, or may have created. They do not survive a reboot.
CREATE TABLE own_slices (
    gpu         TEXT NOT NULL,
    profile_id  INTEGER NOT NULL,
    start       INTEGER NOT NULL,
    boot_id     TEXT NOT NULL,
    PRIMARY KEY (gpu, profile_id, start)
) STRICT;
