-- A version 5 journal under Slurm: a batch job with a step that its supervisor has yet to get, and a drain.
PRAGMA application_id = 1785097827;
PRAGMA user_version = 5;
BEGIN TRANSACTION;
CREATE TABLE drain (
    body        TEXT NOT NULL
) STRICT;
INSERT INTO "drain" VALUES('{"reason":"fan swap","cause":"admin","job":null,"by":0,"since":"2026-12-25T15:54:14.981218269Z"}');
CREATE TABLE events (
    cursor      INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Unix seconds.
    time        INTEGER NOT NULL,
    body        TEXT NOT NULL
) STRICT;
INSERT INTO "events" VALUES(1,1798214051,'{"cursor":1,"time":"2026-12-25T15:54:11.015269962Z","type":"job","job":{"id":9,"name":"wrap","user":"alice","uid":1001,"state":"PENDING","requested":{"memory_bytes":209715200,"swap_bytes":0,"cpu":{"kind":"named","list":"0-1"},"gpus":null,"gpu_share":null,"pids":2048,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":true,"assigned_gpus":[]},"elapsed_seconds":0.0},"verdict":{"state":"PENDING","exit_code":null,"signal":null,"reason":"the job has not started","cause":null}}');
INSERT INTO "events" VALUES(2,1798214051,'{"cursor":2,"time":"2026-12-25T15:54:11.018946822Z","type":"job","job":{"id":9,"name":"wrap","user":"alice","uid":1001,"state":"RUNNING","requested":{"memory_bytes":209715200,"swap_bytes":0,"cpu":{"kind":"named","list":"0-1"},"gpus":null,"gpu_share":null,"pids":2048,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":true,"assigned_gpus":[]},"elapsed_seconds":0.0},"verdict":{"state":"RUNNING","exit_code":null,"signal":null,"reason":"the job is running","cause":null}}');
INSERT INTO "events" VALUES(3,1798214054,'{"cursor":3,"time":"2026-12-25T15:54:14.98146372Z","type":"drained","by":0,"reason":"fan swap"}');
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
) STRICT;
INSERT INTO "jobs" VALUES(9,1001,NULL,NULL,'{"id":9,"attempt":1,"name":"wrap","user":"alice","uid":1001,"state":"RUNNING","exit_code":null,"signal":null,"reason":"the job is running","cause":null,"notes":[],"requested":{"memory_bytes":209715200,"swap_bytes":0,"cpu":{"kind":"named","list":"0-1"},"gpus":null,"gpu_share":null,"pids":2048,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":true,"assigned_gpus":[]},"usage":{"memory_peak_bytes":0,"anonymous_peak_bytes":0,"shared_peak_bytes":0,"cache_peak_bytes":0,"swap_peak_bytes":0,"memory_peak_sampled":false,"cpu_seconds":0.0,"elapsed_seconds":0.0,"suspended_seconds":0.0,"io_read_bytes":0,"io_write_bytes":0,"pids_peak":0,"pids_limit_hit":false,"scratch_memory_peak_bytes":0,"scratch_disk_peak_bytes":0,"scratch_limit_hit":false,"oom_kills":0,"gpu":null},"efficiency":{"memory":null,"cpu":null,"time":null},"enforcement":{"memory":"watched","cpu":"watched","pids":"watched","io":"none","devices":"kernel","gpu":"none","scratch":"kernel"},"allocation":{"cpus":"0-1","exclusive":false,"gpus":[],"slices":[],"gpu_memory_bytes":null,"mps":false,"cgroup":"/sys/fs/cgroup/jobfence/jobs/job_9"},"gpu_faults":[],"hook_failures":[],"unkillable_pid":null,"limits_repaired":0,"held":false,"requeue":false,"mail_type":null,"mail_user":null,"steps":[],"output":"/home/alice/slurm-9.out","error":"/home/alice/slurm-9.out","submitted_at":"2026-12-25T15:54:11.014574641Z","started_at":"2026-12-25T15:54:11.017946059Z","ended_at":null}','{"boot_id":"2a034039-85c4-41dc-b4e2-c7a57ea50b28","grant":{"memory":"200M","scratch":"0B","own_cpus":"0-1","shared_cpus_needed":0,"gpus":[],"gpu_memory":null,"slices":[]},"fence":{"cgroup":"/sys/fs/cgroup/jobfence/jobs/job_9","private_root":null,"controllers":[],"marker":"18026-1798214051017532530","request":{"memory_bytes":209715200,"swap_bytes":0,"cpu":{"kind":"named","list":"0-1"},"gpus":null,"gpu_share":null,"pids":2048,"io":{"read_bps":null,"write_bps":null,"read_iops":null,"write_iops":null},"time_limit_seconds":null,"tmp_bytes":0,"isolate_pids":false,"assigned":true,"assigned_gpus":[]},"cpus":"0-1","kill_all_on_oom":false,"filters_devices":true,"gpus":[],"slices":[],"mps":null,"isolation":{"can_mount":true,"scratch":true,"ipc":true,"user_services":true,"disk_directory":"/var/tmp"},"hook_cgroups":"/sys/fs/cgroup/jobfence/hooks"}}',NULL);
CREATE TABLE memos (
    key         TEXT PRIMARY KEY,
    body        TEXT NOT NULL
) STRICT;
INSERT INTO "memos" VALUES('slurm/9/2','{"version":1,"body":{"id":2,"name":"true","command":["true"],"script":null,"env":{"HYDRA_BOOTSTRAP":"slurm","HYDRA_LAUNCHER_EXTRA_ARGS":"--external-launcher","I_MPI_HYDRA_BOOTSTRAP":"slurm","I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS":"--external-launcher","OMPI_MCA_plm_slurm_args":"--external-launcher","PATH":"/usr/bin","PRTE_MCA_plm_slurm_args":"--external-launcher","SLURMD_DEBUG":"2","SLURMD_NODENAME":"n1","SLURM_CONF":"/etc/slurm/slurm.conf","SLURM_CPUS_ON_NODE":"2","SLURM_CPU_BIND":"quiet,mask_cpu:0x1,0x2","SLURM_CPU_BIND_LIST":"0x1,0x2","SLURM_CPU_BIND_TYPE":"mask_cpu:","SLURM_CPU_BIND_VERBOSE":"quiet","SLURM_DISTRIBUTION":"block","SLURM_GTIDS":"0,1","SLURM_JOBID":"9","SLURM_JOB_CPUS_PER_NODE":"2","SLURM_JOB_END_TIME":"1829750051","SLURM_JOB_GID":"1001","SLURM_JOB_ID":"9","SLURM_JOB_NAME":"true","SLURM_JOB_NODELIST":"n1","SLURM_JOB_PARTITION":"main","SLURM_JOB_START_TIME":"1798214051","SLURM_JOB_UID":"1001","SLURM_JOB_USER":"alice","SLURM_LABELIO":"1","SLURM_LAUNCH_NODE_IPADDR":"127.0.0.1","SLURM_NNODES":"1","SLURM_NODEID":"0","SLURM_NODELIST":"n1","SLURM_NPROCS":"2","SLURM_NTASKS":"2","SLURM_OOM_KILL_STEP":"0","SLURM_PRIO_PROCESS":"0","SLURM_SRUN_COMM_HOST":"127.0.0.1","SLURM_SRUN_COMM_PORT":"35395","SLURM_STEPID":"1","SLURM_STEP_ID":"1","SLURM_STEP_LAUNCHER_PORT":"35395","SLURM_STEP_NODELIST":"n1","SLURM_STEP_NUM_NODES":"1","SLURM_STEP_NUM_TASKS":"2","SLURM_STEP_TASKS_PER_NODE":"2","SLURM_TASKS_PER_NODE":"2","SLURM_TOPOLOGY_ADDR":"n1","SLURM_TOPOLOGY_ADDR_PATTERN":"node","SLURM_UMASK":"0022","SRUN_DEBUG":"3"},"logs_in":false,"chdir":"/home/alice","umask":"022","rlimits":{"as":null,"core":0,"cpu":null,"data":null,"fsize":null,"memlock":8388608,"nofile":20000,"nproc":96345,"rss":209715200,"stack":8388608},"memory":null,"oom_kills_all":false,"gpus":[],"prolog":null,"epilog":null,"outputs":["/home/alice/out.0","/home/alice/out.0","/home/alice/out.1","/home/alice/out.1"],"inputs":[],"relay":{"appends":false,"is_buffered":true,"label_width":1,"node":"n1","remarks":[],"seal":{"hash":"k12","socket":"/run/munge/munge.socket.2","ttl":0},"srun":[{"component":4294967294,"job":9,"node_index":0,"ranks":[0,1],"replies":"127.0.0.1:35395","signals_are_success":false,"step":1,"streams":"127.0.0.1:44599"},"MUNGE:discarded:"],"step":"9.1","tasks":[{"error":{"file":"/home/alice/out.0"},"input":"srun","output":{"file":"/home/alice/out.0"},"rank":0},{"error":{"file":"/home/alice/out.1"},"input":"srun","output":{"file":"/home/alice/out.1"},"rank":1}],"uid":1001,"version":1,"window":null},"needs_relay":true,"tasks":[{"command":null,"env":{"SLURM_LOCALID":"0","SLURM_PROCID":"0"},"cpus":"0","has_terminal":false},{"command":null,"env":{"SLURM_LOCALID":"1","SLURM_PROCID":"1"},"cpus":"1","has_terminal":false}]}}');
INSERT INTO "memos" VALUES('slurm/9','{"version":1,"body":{"revoked_at":null,"spent":[[0,1798214051],[1,1798214055]],"run":{"uid":1001,"restarts":0,"start":1798214051,"position":0,"refusal":null,"has_main_step":true,"steps":{"0":{"number":4294967291,"srun":null},"2":{"number":1,"srun":{"job":9,"step":1,"component":4294967294,"node_index":0,"ranks":[0,1],"replies":"127.0.0.1:35395","streams":"127.0.0.1:44599","signals_are_success":false}}},"owes_prolog":false,"owes_extern_step":false,"to_suspend":null,"is_given_up":false,"is_lost":false,"ending":null}}}');
INSERT INTO "memos" VALUES('slurm/drain','{"version":1,"body":{"reason":"jobfence: fan swap","sets_down":false,"known_at":"2026-12-25T15:54:15.184011229Z"}}');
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
CREATE TABLE submissions (
    job         INTEGER PRIMARY KEY,
    body        TEXT NOT NULL
) STRICT;
INSERT INTO "submissions" VALUES(9,'{"spec":{"command":[],"script":null,"name":"wrap","user":null,"key":null,"env":{},"chdir":"/home/alice","input":null,"output":null,"error":null,"append":false,"attach":false,"umask":null,"rlimits":{},"mem":"200M","mem_per_cpu":null,"swap":"0B","oom_kill_job":false,"cpus_per_task":null,"cpu_list":"0-1","cpus":null,"exclusive":false,"gpus":null,"gres":null,"gpu_mem":null,"gpu_isolation":null,"pids":null,"io_read_bps":null,"io_write_bps":null,"io_read_iops":null,"io_write_iops":null,"time":null,"signal":null,"kill_wait":null,"tmp":null,"isolate_pids":false,"requeue":false,"mail_type":null,"mail_user":null},"account":{"uid":1001,"gid":1001,"name":"alice","home":"/home/alice","shell":"/bin/sh","listed_gid":1001,"groups":[1001,2000]},"kill_wait":"5s","hook_variables":{"SLURMD_NODENAME":"n1","SLURM_CLUSTER_NAME":"test","SLURM_CONF":"/etc/slurm/slurm.conf","SLURM_JOBID":"9","SLURM_JOB_CPUS_PER_NODE":"2","SLURM_JOB_END_TIME":"1829750051","SLURM_JOB_GID":"1001","SLURM_JOB_ID":"9","SLURM_JOB_NODELIST":"n1","SLURM_JOB_NTASKS":"2","SLURM_JOB_NUM_NODES":"1","SLURM_JOB_OVERSUBSCRIBE":"OK","SLURM_JOB_PARTITION":"main","SLURM_JOB_RESTART_COUNT":"0","SLURM_JOB_START_TIME":"1798214051","SLURM_JOB_STDIN":"/dev/null","SLURM_JOB_UID":"1001","SLURM_JOB_USER":"alice","SLURM_NODELIST":"n1"}}');
CREATE TABLE withdrawn_gpus (
    uuid        TEXT PRIMARY KEY,
    boot_id     TEXT NOT NULL,
    reason      TEXT NOT NULL
) STRICT;
CREATE UNIQUE INDEX jobs_by_key ON jobs (uid, key) WHERE key IS NOT NULL;
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE INDEX events_by_time ON events (time);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',9);
INSERT INTO "sqlite_sequence" VALUES('events',3);
COMMIT;
