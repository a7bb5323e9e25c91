//! The queue options (partition, QoS, dependency and so on), and the options of `jobfence update`.

use clap::Args;

use super::slurm::Moment;
use jobfence_types::{Bytes, Dependency, Gres, JobChange, Licences, TimeLimit};

#[derive(Args)]
pub struct QueueOptions {
    /// [default: the site's]
    #[arg(short, long, value_name = "NAME", help_heading = "Queue")]
    partition: Option<String>,
    /// The account whose limits it counts against
    #[arg(short = 'A', long, value_name = "NAME", help_heading = "Queue")]
    account: Option<String>,
    /// The QoS, which sets priority and limits
    #[arg(long, value_name = "NAME", help_heading = "Queue")]
    qos: Option<String>,
    /// Lower the priority by this much
    #[arg(long, value_name = "N", allow_hyphen_values = true, help_heading = "Queue")]
    nice: Option<i32>,
    /// Wait for other jobs, as in afterok:12:13 or singleton
    #[arg(short, long, value_name = "LIST", help_heading = "Queue")]
    dependency: Option<Dependency>,
    /// Counted licences, as in matlab:8
    #[arg(short = 'L', long, alias = "licences", value_name = "LIST", help_heading = "Queue")]
    licenses: Option<Licences>,
    /// Start no earlier, as in now+1hour, 18:00 or 2027-01-31T08:00
    #[arg(long, value_name = "TIME", help_heading = "Queue")]
    begin: Option<Moment>,
    /// A remark that any user can see
    #[arg(long, value_name = "TEXT", help_heading = "Queue")]
    comment: Option<String>,
}

impl From<QueueOptions> for JobChange {
    fn from(options: QueueOptions) -> Self {
        let QueueOptions { partition, account, qos, nice, dependency, licenses, begin, comment } =
            options;
        Self {
            partition,
            account,
            qos,
            nice,
            dependency,
            licenses,
            begin: begin.map(|moment| moment.0),
            comment,
            ..Self::default()
        }
    }
}

#[derive(Args)]
pub struct ChangeOptions {
    /// The new limit, counted from the job's start
    #[arg(short, long)]
    time: Option<TimeLimit>,
    #[arg(short = 'J', long, visible_alias = "name", value_name = "NAME")]
    job_name: Option<String>,
    #[arg(long, value_name = "SIZE")]
    mem: Option<Bytes>,
    #[arg(short, long, value_name = "N")]
    cpus_per_task: Option<u32>,
    #[arg(long, value_name = "NAME[:TYPE][:N]")]
    gres: Option<Gres>,
    /// How many of an array's tasks may run at once; 0 is no limit
    #[arg(long, value_name = "N")]
    array_limit: Option<u32>,
    #[command(flatten)]
    queue: QueueOptions,
}

impl From<ChangeOptions> for JobChange {
    fn from(options: ChangeOptions) -> Self {
        let ChangeOptions { time, job_name: name, mem, cpus_per_task, gres, array_limit, queue } =
            options;
        Self { time, name, mem, cpus_per_task, gres, array_limit, ..queue.into() }
    }
}
