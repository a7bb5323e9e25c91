-- A version 7 journal: a pruned array with one failed task, and a job that was queued again and is held.
PRAGMA application_id = 1785097827;
PRAGMA user_version = 7;
BEGIN TRANSACTION;
CREATE TABLE arrays (
    job         INTEGER PRIMARY KEY,
    body        TEXT NOT NULL
) STRICT;
CREATE TABLE attempts (
    serial      INTEGER PRIMARY KEY,
    job         INTEGER NOT NULL,
    attempt     INTEGER NOT NULL,
    uid         INTEGER NOT NULL,
    -- Unix seconds.
    ended_at    INTEGER NOT NULL,
    report      TEXT NOT NULL
) STRICT;
INSERT INTO "attempts" VALUES(1,4,1,0,1798608593,'{"id":4,"attempt":1,"name":"sleep","user":"root","uid":0,"state":"CANCELLED","exit_code":null,"signal":15,"reason":"the job was queued again by root","cause":"cancel","notes":[],"requested":{"memory_bytes":12004622336,"swap_bytes":0,"cpu":{"kind":"cores","count":1},"gpus":null,"gpu_share":null,"pids":1024,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":false,"assigned_gpus":[],"slurm_style":false},"usage":{"memory_peak_bytes":1413120,"anonymous_peak_bytes":98304,"shared_peak_bytes":0,"cache_peak_bytes":1314816,"swap_peak_bytes":0,"memory_peak_sampled":true,"cpu_seconds":0.003112,"launch_cpu_seconds":0.002128,"elapsed_seconds":1.005,"suspended_seconds":0.0,"io_read_bytes":0,"io_write_bytes":0,"pids_peak":1,"pids_limit_hit":false,"scratch_memory_peak_bytes":0,"scratch_disk_peak_bytes":0,"scratch_limit_hit":false,"oom_kills":0,"gpu":null},"efficiency":{"memory":0.0,"cpu":0.001,"time":null},"timings":{"launch_seconds":0.019230559,"prolog_seconds":null,"epilog_seconds":null},"enforcement":{"memory":"watched","cpu":"watched","pids":"watched","io":"none","devices":"kernel","gpu":"none","scratch":"kernel"},"allocation":{"cpus":"0","exclusive":true,"gpus":[],"slices":[],"gpu_memory_bytes":null,"mps":false,"cgroup":"/sys/fs/cgroup/jobfence/job_4"},"gpu_faults":[],"hook_failures":[],"unkillable_pid":null,"limits_repaired":0,"held":false,"requeue":null,"comeback":"held","queue":{"partition":"main","account":null,"qos":null,"comment":null,"key":"cli-2eeff23485690c82","nice":0,"array":null,"dependency":null,"kill_on_invalid_dep":false,"licenses":null,"begin":null,"now":false,"held_by_admin":false,"requeued":null,"ntasks":null,"cpus_per_task":null},"standing":null,"cancelled_by":null,"applied_requests":["cli-a2e992b1516e0a9c"],"chdir":"/home/alice","script_path":null,"mail_type":null,"mail_user":null,"steps":[{"id":0,"name":"sleep","pid":6287,"state":"CANCELLED","exit_code":null,"signal":15,"reason":"the job was queued again by root","cause":"cancel","started_at":"2026-12-30T05:29:52.784386469Z","ended_at":"2026-12-30T05:29:53.800842989Z","task_count":null,"cpu_count":null}],"output":"/home/alice/jobfence-4.out","error":"/home/alice/jobfence-4.out","submitted_at":"2026-12-30T05:29:52.768289786Z","started_at":"2026-12-30T05:29:52.776159573Z","ended_at":"2026-12-30T05:29:53.803841432Z"}');
CREATE TABLE drain (
    body        TEXT NOT NULL
) STRICT;
CREATE TABLE events (
    cursor      INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Unix seconds.
    time        INTEGER NOT NULL,
    body        TEXT NOT NULL
) STRICT;
INSERT INTO "events" VALUES(9,1798608592,'{"cursor":9,"time":"2026-12-30T05:29:52.745420463Z","type":"job","job":{"id":3,"name":"true","user":"root","uid":0,"state":"COMPLETED","requested":{"memory_bytes":12004622336,"swap_bytes":0,"cpu":{"kind":"cores","count":1},"gpus":null,"gpu_share":null,"pids":1024,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":false,"assigned_gpus":[],"slurm_style":false},"elapsed_seconds":0.003,"attempt":1,"held":false,"exit_code":0,"signal":null,"cause":"exit","queue":{"partition":"main","account":null,"qos":null,"comment":null,"key":"cli-88b4853e2f820275","nice":0,"array":null,"dependency":null,"kill_on_invalid_dep":false,"licenses":null,"begin":null,"now":false,"held_by_admin":false,"requeued":null,"ntasks":null,"cpus_per_task":null},"standing":null,"own_cpus":"0","submitted_at":"2026-12-30T05:29:52.700981935Z","started_at":"2026-12-30T05:29:52.706540197Z","ended_at":"2026-12-30T05:29:52.742729988Z"},"verdict":{"state":"COMPLETED","exit_code":0,"signal":null,"reason":"true exited with code 0","cause":"exit"}}');
INSERT INTO "events" VALUES(10,1798608592,'{"cursor":10,"time":"2026-12-30T05:29:52.76896942Z","type":"job","job":{"id":4,"name":"sleep","user":"root","uid":0,"state":"PENDING","requested":{"memory_bytes":12004622336,"swap_bytes":0,"cpu":{"kind":"cores","count":1},"gpus":null,"gpu_share":null,"pids":1024,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":false,"assigned_gpus":[],"slurm_style":false},"elapsed_seconds":0.0,"attempt":1,"held":false,"exit_code":null,"signal":null,"cause":null,"queue":{"partition":"main","account":null,"qos":null,"comment":null,"key":"cli-2eeff23485690c82","nice":0,"array":null,"dependency":null,"kill_on_invalid_dep":false,"licenses":null,"begin":null,"now":false,"held_by_admin":false,"requeued":null,"ntasks":null,"cpus_per_task":null},"standing":null,"own_cpus":null,"submitted_at":"2026-12-30T05:29:52.768289786Z","started_at":null,"ended_at":null},"verdict":{"state":"PENDING","exit_code":null,"signal":null,"reason":"the job has not started","cause":null}}');
INSERT INTO "events" VALUES(11,1798608592,'{"cursor":11,"time":"2026-12-30T05:29:52.777376635Z","type":"job","job":{"id":4,"name":"sleep","user":"root","uid":0,"state":"RUNNING","requested":{"memory_bytes":12004622336,"swap_bytes":0,"cpu":{"kind":"cores","count":1},"gpus":null,"gpu_share":null,"pids":1024,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":false,"assigned_gpus":[],"slurm_style":false},"elapsed_seconds":0.0,"attempt":1,"held":false,"exit_code":null,"signal":null,"cause":null,"queue":{"partition":"main","account":null,"qos":null,"comment":null,"key":"cli-2eeff23485690c82","nice":0,"array":null,"dependency":null,"kill_on_invalid_dep":false,"licenses":null,"begin":null,"now":false,"held_by_admin":false,"requeued":null,"ntasks":null,"cpus_per_task":null},"standing":null,"own_cpus":"0","submitted_at":"2026-12-30T05:29:52.768289786Z","started_at":"2026-12-30T05:29:52.776159573Z","ended_at":null},"verdict":{"state":"RUNNING","exit_code":null,"signal":null,"reason":"the job is running","cause":null}}');
INSERT INTO "events" VALUES(12,1798608593,'{"cursor":12,"time":"2026-12-30T05:29:53.804073888Z","type":"job","job":{"id":4,"name":"sleep","user":"root","uid":0,"state":"COMPLETING","requested":{"memory_bytes":12004622336,"swap_bytes":0,"cpu":{"kind":"cores","count":1},"gpus":null,"gpu_share":null,"pids":1024,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":false,"assigned_gpus":[],"slurm_style":false},"elapsed_seconds":1.001,"attempt":1,"held":false,"exit_code":null,"signal":null,"cause":null,"queue":{"partition":"main","account":null,"qos":null,"comment":null,"key":"cli-2eeff23485690c82","nice":0,"array":null,"dependency":null,"kill_on_invalid_dep":false,"licenses":null,"begin":null,"now":false,"held_by_admin":false,"requeued":null,"ntasks":null,"cpus_per_task":null},"standing":null,"own_cpus":"0","submitted_at":"2026-12-30T05:29:52.768289786Z","started_at":"2026-12-30T05:29:52.776159573Z","ended_at":null},"verdict":{"state":"COMPLETING","exit_code":null,"signal":null,"reason":"the job was queued again by root; it has had SIGTERM, and gets SIGKILL after 30s","cause":null}}');
INSERT INTO "events" VALUES(13,1798608593,'{"cursor":13,"time":"2026-12-30T05:29:53.809137373Z","type":"job","job":{"id":4,"name":"sleep","user":"root","uid":0,"state":"PENDING","requested":{"memory_bytes":12004622336,"swap_bytes":0,"cpu":{"kind":"cores","count":1},"gpus":null,"gpu_share":null,"pids":1024,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":false,"assigned_gpus":[],"slurm_style":false},"elapsed_seconds":0.0,"attempt":2,"held":true,"exit_code":null,"signal":null,"cause":null,"queue":{"partition":"main","account":null,"qos":null,"comment":null,"key":"cli-2eeff23485690c82","nice":0,"array":null,"dependency":null,"kill_on_invalid_dep":false,"licenses":null,"begin":null,"now":false,"held_by_admin":false,"requeued":{"behind":4,"at":"2026-12-30T05:29:53.807324854Z"},"ntasks":null,"cpus_per_task":null},"standing":null,"own_cpus":null,"submitted_at":"2026-12-30T05:29:52.768289786Z","started_at":null,"ended_at":null},"verdict":{"state":"PENDING","exit_code":null,"signal":null,"reason":"the job is held until `jobfence release 4`, because the job was queued again by root","cause":null}}');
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
, array_job INTEGER, array_index INTEGER) STRICT;
INSERT INTO "jobs" VALUES(3,0,'cli-88b4853e2f820275',X'B511C45250F9A7FE58AE3A68E6053B9849A367B58A0D268F7EFF20A65DEDA93B','{"id":3,"attempt":1,"name":"true","user":"root","uid":0,"state":"COMPLETED","exit_code":0,"signal":null,"reason":"true exited with code 0","cause":"exit","notes":[],"requested":{"memory_bytes":12004622336,"swap_bytes":0,"cpu":{"kind":"cores","count":1},"gpus":null,"gpu_share":null,"pids":1024,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":false,"assigned_gpus":[],"slurm_style":false},"usage":{"memory_peak_bytes":0,"anonymous_peak_bytes":0,"shared_peak_bytes":0,"cache_peak_bytes":0,"swap_peak_bytes":0,"memory_peak_sampled":true,"cpu_seconds":0.003107,"launch_cpu_seconds":0.002315,"elapsed_seconds":0.003,"suspended_seconds":0.0,"io_read_bytes":0,"io_write_bytes":0,"pids_peak":0,"pids_limit_hit":false,"scratch_memory_peak_bytes":0,"scratch_disk_peak_bytes":0,"scratch_limit_hit":false,"oom_kills":0,"gpu":null},"efficiency":{"memory":0.0,"cpu":0.264,"time":null},"timings":{"launch_seconds":0.029275806,"prolog_seconds":null,"epilog_seconds":null},"enforcement":{"memory":"watched","cpu":"watched","pids":"watched","io":"none","devices":"kernel","gpu":"none","scratch":"kernel"},"allocation":{"cpus":"0","exclusive":true,"gpus":[],"slices":[],"gpu_memory_bytes":null,"mps":false,"cgroup":"/sys/fs/cgroup/jobfence/job_3"},"gpu_faults":[],"hook_failures":[],"unkillable_pid":null,"limits_repaired":0,"held":false,"requeue":false,"comeback":null,"queue":{"partition":"main","account":null,"qos":null,"comment":null,"key":"cli-88b4853e2f820275","nice":0,"array":null,"dependency":null,"kill_on_invalid_dep":false,"licenses":null,"begin":null,"now":false,"held_by_admin":false,"requeued":null,"ntasks":null,"cpus_per_task":null},"standing":null,"cancelled_by":null,"chdir":"/home/alice","script_path":null,"mail_type":null,"mail_user":null,"steps":[{"id":0,"name":"true","pid":6282,"state":"COMPLETED","exit_code":0,"signal":null,"reason":"true exited with code 0","cause":"exit","started_at":"2026-12-30T05:29:52.721336011Z","ended_at":"2026-12-30T05:29:52.740277579Z","task_count":null,"cpu_count":null}],"output":null,"error":null,"submitted_at":"2026-12-30T05:29:52.700981935Z","started_at":"2026-12-30T05:29:52.706540197Z","ended_at":"2026-12-30T05:29:52.742729988Z"}',NULL,1798608592,NULL,NULL);
INSERT INTO "jobs" VALUES(4,0,'cli-2eeff23485690c82',X'E97383CDA56391B76F17792F5D835A84DFF48DCED25BBA10124E82E0CFE3F643','{"id":4,"attempt":2,"name":"sleep","user":"root","uid":0,"state":"PENDING","exit_code":null,"signal":null,"reason":"the job is held until `jobfence release 4`, because the job was queued again by root","cause":null,"notes":["attempt 1 ended as CANCELLED: the job was queued again by root"],"requested":{"memory_bytes":12004622336,"swap_bytes":0,"cpu":{"kind":"cores","count":1},"gpus":null,"gpu_share":null,"pids":1024,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":false,"assigned_gpus":[],"slurm_style":false},"usage":{"memory_peak_bytes":0,"anonymous_peak_bytes":0,"shared_peak_bytes":0,"cache_peak_bytes":0,"swap_peak_bytes":0,"memory_peak_sampled":false,"cpu_seconds":0.0,"launch_cpu_seconds":0.0,"elapsed_seconds":0.0,"suspended_seconds":0.0,"io_read_bytes":0,"io_write_bytes":0,"pids_peak":0,"pids_limit_hit":false,"scratch_memory_peak_bytes":0,"scratch_disk_peak_bytes":0,"scratch_limit_hit":false,"oom_kills":0,"gpu":null},"efficiency":{"memory":null,"cpu":null,"time":null},"timings":{"launch_seconds":null,"prolog_seconds":null,"epilog_seconds":null},"enforcement":{"memory":"none","cpu":"none","pids":"none","io":"none","devices":"none","gpu":"none","scratch":"none"},"allocation":null,"gpu_faults":[],"hook_failures":[],"unkillable_pid":null,"limits_repaired":0,"held":true,"requeue":null,"comeback":null,"queue":{"partition":"main","account":null,"qos":null,"comment":null,"key":"cli-2eeff23485690c82","nice":0,"array":null,"dependency":null,"kill_on_invalid_dep":false,"licenses":null,"begin":null,"now":false,"held_by_admin":false,"requeued":{"behind":4,"at":"2026-12-30T05:29:53.807324854Z"},"ntasks":null,"cpus_per_task":null},"standing":null,"cancelled_by":null,"applied_requests":["cli-a2e992b1516e0a9c"],"chdir":"/home/alice","script_path":null,"mail_type":null,"mail_user":null,"steps":[],"output":"/home/alice/jobfence-4.out","error":"/home/alice/jobfence-4.out","submitted_at":"2026-12-30T05:29:52.768289786Z","started_at":null,"ended_at":null}',NULL,NULL,NULL,NULL);
CREATE TABLE memos (
    key         TEXT PRIMARY KEY,
    body        TEXT NOT NULL
) STRICT;
CREATE TABLE notices (
    job         INTEGER PRIMARY KEY
) STRICT;
CREATE TABLE own_slices (
    gpu         TEXT NOT NULL,
    profile_id  INTEGER NOT NULL,
    start       INTEGER NOT NULL,
    boot_id     TEXT NOT NULL,
    PRIMARY KEY (gpu, profile_id, start)
) STRICT;
CREATE TABLE results (
    id          INTEGER PRIMARY KEY,
    uid         INTEGER NOT NULL,
    -- The id of its array, or else its own.
    family      INTEGER NOT NULL,
    array_index INTEGER,
    body        TEXT NOT NULL
) STRICT;
INSERT INTO "results" VALUES(1,0,1,1,'{"id":1,"reference":"1_1","uid":0,"state":"COMPLETED","exit_code":0,"signal":null,"reason":"sh exited with code 0","cause":"exit","started_at":"2026-12-30T05:29:52.634689177Z","ended_at":"2026-12-30T05:29:52.669449628Z","pruned":true}');
INSERT INTO "results" VALUES(2,0,1,0,'{"id":2,"reference":"1_0","uid":0,"state":"FAILED","exit_code":1,"signal":null,"reason":"sh exited with code 1","cause":"exit","started_at":"2026-12-30T05:29:52.623559487Z","ended_at":"2026-12-30T05:29:52.669500162Z","pruned":true}');
CREATE TABLE submissions (
    job         INTEGER PRIMARY KEY,
    body        TEXT NOT NULL
) STRICT;
INSERT INTO "submissions" VALUES(4,'{"spec":{"command":["sleep","600"],"script":null,"script_path":null,"name":null,"user":null,"key":"cli-2eeff23485690c82","env":{"JOBFENCE_SOCKET":"/home/alice/s","PATH":"/usr/bin","SLURM_SUBMIT_DIR":"/home/alice"},"chdir":"/home/alice","input":null,"output":null,"error":null,"append":false,"attach":false,"umask":"022","rlimits":{"as":null,"core":0,"cpu":null,"data":null,"fsize":null,"memlock":8388608,"nofile":20000,"nproc":96345,"rss":null,"stack":8388608},"mem":null,"mem_per_cpu":null,"swap":null,"oom_kill_job":false,"cpus_per_task":null,"ntasks":null,"cpu_list":null,"cpus":null,"exclusive":false,"gpus":null,"gres":null,"gpu_list":[],"gpu_mem":null,"gpu_isolation":null,"pids":null,"io_read_bps":null,"io_write_bps":null,"io_read_iops":null,"io_write_iops":null,"time":null,"signal":null,"kill_wait":null,"tmp":null,"isolate_pids":false,"requeue":null,"mail_type":null,"mail_user":null,"partition":"main","account":null,"qos":null,"comment":null,"nice":null,"hold":false,"begin":null,"dependency":null,"kill_on_invalid_dep":false,"array":null,"licenses":null,"now":false,"slurm_style":false,"login":false,"ranks":null},"account":{"uid":0,"gid":0,"name":"root","home":"/root","shell":"/bin/bash","listed_gid":0,"groups":[]},"kill_wait":"30s","hook_variables":{}}');
CREATE TABLE withdrawn_gpus (
    uuid        TEXT PRIMARY KEY,
    boot_id     TEXT NOT NULL,
    reason      TEXT NOT NULL
) STRICT;
CREATE UNIQUE INDEX jobs_by_key ON jobs (uid, key) WHERE key IS NOT NULL;
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE INDEX events_by_time ON events (time);
CREATE INDEX jobs_by_array ON jobs (array_job, ended_at) WHERE array_job IS NOT NULL;
CREATE INDEX results_by_family ON results (family);
CREATE INDEX results_by_user ON results (uid, family);
CREATE UNIQUE INDEX attempts_by_job ON attempts (job, attempt);
CREATE INDEX jobs_for_pruning ON jobs (uid, array_job, ended_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',4);
INSERT INTO "sqlite_sequence" VALUES('events',13);
COMMIT;
