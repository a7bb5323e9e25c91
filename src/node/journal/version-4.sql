-- Ended jobs that the notify hook has yet to hear of. From here on, `drain` may have several rows.
CREATE TABLE notices (
    job         INTEGER PRIMARY KEY
) STRICT;
