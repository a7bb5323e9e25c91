-- Ended jobs for which the notify hook has not run yet. From this version on, `drain` may have several rows.
CREATE TABLE notices (
    job         INTEGER PRIMARY KEY
) STRICT;
