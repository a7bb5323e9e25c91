-- GPUs that failed under a job. A reboot resets a card, and so ends its withdrawal.
CREATE TABLE withdrawn_gpus (
    uuid        TEXT PRIMARY KEY,
    boot_id     TEXT NOT NULL,
    reason      TEXT NOT NULL
) STRICT;
