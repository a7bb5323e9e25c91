//! `scontrol`, on jobs and settings.

use super::queue_fixture::{QueueFixture, SMALL};
use crate::harness::{User, until};

tests![shows_jobs_and_settings, holds_and_updates_jobs, a_job_can_requeue_itself];

fn shows_jobs_and_settings() {
    let queue_fixture = QueueFixture::new();
    queue_fixture.held("-J arr --array 1-3%2 -t 90 --comment 'a b' -L matlab:2 -o out -e err");
    let (alice, work) = (User::Alice.account(), queue_fixture.work.display());
    let (name, uid, gid) = (alice.name, alice.uid, alice.gid);
    queue_fixture.prints(
        "scontrol show job 1 | grep -v SubmitTime=",
        &[
            "JobId=1 ArrayJobId=1 ArrayTaskId=1-3%2 ArrayTaskThrottle=2 JobName=arr",
            &format!("   UserId={name}({uid}) GroupId={name}({gid})"),
            "   Priority=0 Nice=0 Account=(null) QOS=(null)",
            "   JobState=PENDING Reason=JobHeldUser Dependency=(null)",
            "   Requeue=1 Restarts=0 BatchFlag=1 ExitCode=0:0",
            "   RunTime=00:00:00 TimeLimit=01:30:00",
            "   StartTime=Unknown EndTime=Unknown",
            "   Partition=main",
            "   NodeList=",
            "   NumNodes=1 NumCPUs=1 NumTasks=1 CPUs/Task=1",
            "   ReqTRES=cpu=1,mem=100M,node=1,billing=1",
            "   AllocTRES=(null)",
            "   MinCPUsNode=1 MinMemoryNode=100M MinTmpDiskNode=0",
            "   Licenses=matlab:2",
            &format!("   WorkDir={work}"),
            "   Comment=a b",
            &format!("   StdErr={work}/err"),
            &format!("   StdOut={work}/out"),
            "",
        ],
    );
    queue_fixture
        .prints("scontrol -o show jobid=1_2 | cut -d' ' -f2,3", &["ArrayJobId=1 ArrayTaskId=2"]);
    queue_fixture.refuses("scontrol show job 99", "Invalid job id specified");
    queue_fixture.prints(
        "scontrol show config | grep 'MaxArraySize\\|MinJobAge'",
        &["MaxArraySize            = 10001", "MinJobAge               = 300 sec"],
    );
    queue_fixture.prints(
        r"scontrol show part shortpartition | grep -oP '\w+Time=\S+'",
        &["DefaultTime=00:10:00", "MaxTime=01:30:00"],
    );
    queue_fixture.prints(
        "scontrol show lic",
        &["LicenseName=matlab", "    Total=8 Used=0 Free=8 Reserved=0 Remote=no"],
    );
    queue_fixture.prints("scontrol ping", &["Slurmctld(primary) at n1 is UP"]);
    queue_fixture.prints("SLURM_JOB_NODELIST='a[1-2]' scontrol show hostnames", &["a1", "a2"]);
    queue_fixture.refuses("scontrol reconfigure", "invalid keyword: reconfigure");
}

fn holds_and_updates_jobs() {
    let queue_fixture = QueueFixture::new();
    queue_fixture.running("-t 60");
    queue_fixture
        .submit(User::Alice, &format!("{SMALL} -J later --array 1-2 -d afterok:1 -t 60 -- true"));
    let then_reasons = |line: &str| format!("{line} && squeue -ho '%i %r' -S i -j 2");
    queue_fixture
        .prints(&then_reasons("scontrol hold 2_1"), &["2_1 JobHeldUser", "2_2 Dependency"]);
    queue_fixture.prints(&then_reasons("scontrol release name=later"), &["2_[1-2] Dependency"]);
    queue_fixture.prints_for(
        User::Root,
        &then_reasons("scontrol hold 2"),
        &["2_[1-2] JobHeldAdmin"],
    );
    queue_fixture.refuses("scontrol release 2", "root");
    queue_fixture.refuses("scontrol hold 99", "Invalid job id specified for job 99");

    queue_fixture.prints_for(
        User::Root,
        "scontrol update JobId=2 TimeLimit+=15 name=new Partition=shortpartition Nice=3 \
         MinMemoryNode=200 ArrayTaskThrottle=1 && squeue -ho '%i %l %j %P %y %m' -j 2",
        &["2_[1-2%1] 1:15:00 new shortpartition 3 200M"],
    );
    queue_fixture.prints(
        "scontrol update job 1 TimeLimit-=10 Comment=x && squeue -ho '%l %k' -j 1",
        &["50:00 x"],
    );
    queue_fixture
        .refuses("scontrol update JobId=1 TimeLimit=+10", "scontrol: error: job 1: only root");
    queue_fixture.refuses("scontrol update JobId=1 TimeLimit-=50", "its time limit is only 50m");
    queue_fixture.refuses("scontrol update JobId=1 Colour=red", "not supported: Colour");
    queue_fixture.prints_for(User::Root, "scontrol suspend 1 && squeue -ho %t -j 1", &["S"]);
    queue_fixture.prints_for(User::Root, "scontrol resume 1 && squeue -ho %t -j 1", &["R"]);
}

fn a_job_can_requeue_itself() {
    let queue_fixture = QueueFixture::new();
    let script = "trap : TERM; scontrol requeuehold $JOBFENCE_JOB_ID; echo $? > status";
    queue_fixture.submit(User::Alice, &format!("{SMALL} -- bash -c '{script}'"));
    let shown = || queue_fixture.sh(User::Alice, "squeue -hO 'state: ,restartcnt:'").ok();
    until("the job is back in the queue", || shown() == "PENDING 1");
    assert_eq!(
        (&*queue_fixture.file("status"), &queue_fixture.show(1)["held"]),
        ("0", &true.into())
    );
}
