//! The resources that a spec asks for, once a node's defaults are filled in.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::size::count;
use super::{
    Bytes, CpuSet, CpuShare, Gpu, GpuOffer, GpuRequest, GpuShare, Invalid, Span, Spec, Spot,
};

/// Below this the launch itself would not fit.
const MIN_MEMORY: Bytes = Bytes::mib(1);
const MIN_DEFAULT_MEMORY: Bytes = Bytes::mib(64);
/// The kernel counts in pages, and this is the largest page size in use.
const MEMORY_STEP: u64 = 64 * 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum CpuRequest {
    /// Whole cores with at least this many CPUs.
    Cores { count: u32 },
    /// The whole cores that hold these CPUs.
    Named { list: CpuSet },
    /// A quota on the cores that no job holds for itself.
    Share { cpus: CpuShare },
    /// No limit: only for a job that runs without a daemon, or borrows its cgroups.
    Any,
}

impl CpuRequest {
    pub fn share(&self) -> Option<CpuShare> {
        match self {
            Self::Cores { count } => Some(CpuShare::whole(*count)),
            Self::Named { list } => Some(CpuShare::whole(list.count())),
            Self::Share { cpus } => Some(*cpus),
            Self::Any => None,
        }
    }
}

/// Limits per second, on each disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct IoLimits {
    pub read_bps: Option<u64>,
    pub write_bps: Option<u64>,
    pub read_iops: Option<u64>,
    pub write_iops: Option<u64>,
}

impl IoLimits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Request {
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub memory_bytes: Bytes,
    #[serde(with = "count")]
    #[schema(value_type = u64)]
    pub swap_bytes: Bytes,
    pub cpu: CpuRequest,
    pub gpus: Option<GpuRequest>,
    /// If set, `gpus` is one card.
    pub gpu_share: Option<GpuShare>,
    pub pids: u32,
    pub io: IoLimits,
    pub time_limit_seconds: Option<f64>,
    /// The size of the private `/tmp` that `tmp` asked for; 0 without it.
    #[serde(default, with = "count")]
    #[schema(value_type = u64)]
    pub tmp_bytes: Bytes,
    #[serde(default)]
    pub isolate_pids: bool,
    /// Whether a controller chose its resources. It then lasts until that controller ends it.
    #[serde(default)]
    pub assigned: bool,
    /// The UUIDs of the cards or slices that the controller chose, or the spec named.
    #[serde(default)]
    pub assigned_gpus: Vec<String>,
    /// The places of the slices that the controller chose, which are made if they do not exist.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub assigned_slices: Vec<Spot>,
    /// Whether its processes are in containers, whose runtime holds their CPUs and memory. Only its GPUs are fenced.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub borrows_cgroups: bool,
    #[serde(default)]
    pub slurm_style: bool,
    /// How many ports it is given.
    #[serde(default)]
    pub ports: u32,
}

impl Request {
    /// Whether this card, out of MIG mode, could be one of the job's.
    pub fn fits(&self, gpu: &Gpu) -> bool {
        self.gpus.as_ref().is_some_and(|wanted| wanted.profile.is_none() && wanted.accepts(gpu))
            && self.allows(gpu)
            && self.gpu_share.is_none_or(|share| share.on(gpu).is_some())
    }

    /// Whether such a slice of this card could be one of the job's.
    pub fn fits_slice(&self, gpu: &Gpu, profile: &str, memory: Bytes) -> bool {
        self.gpus
            .as_ref()
            .is_some_and(|wanted| wanted.accepts_slice(self.gpu_share, gpu, profile, memory))
            && (self.names_devices() || self.allows(gpu))
    }

    fn allows(&self, gpu: &Gpu) -> bool {
        self.assigned_gpus.is_empty() || self.assigned_gpus.contains(&gpu.uuid)
    }

    /// Whether `assigned_gpus` lists exactly the job's devices, rather than cards on which slices may be made.
    pub fn names_devices(&self) -> bool {
        self.assigned || self.assigned_gpus.iter().any(|uuid| uuid.starts_with("MIG-"))
    }

    /// The job's limit on this card, if it may share it.
    pub fn gpu_memory_on(&self, gpu: &Gpu) -> Option<Bytes> {
        self.gpu_share.filter(|share| share.least_level <= gpu.share_level)?.on(gpu)
    }
}

/// The most that a node can give one job, and what it gives a job that does not say.
#[derive(Clone, Debug)]
pub struct Offer {
    pub cpus: CpuSet,
    pub memory: Bytes,
    pub swap: Bytes,
    pub gpus: GpuOffer,
    pub max_pids: u32,
    pub limits_io: bool,
    pub threads_per_core: u32,
    pub default_cpu: CpuRequest,
    pub default_memory_per_cpu: Bytes,
    pub default_pids_per_cpu: u32,
    pub default_kill_wait: Span,
    pub max_kill_wait: Span,
    /// The disk scratch space for all jobs together, or why there is none.
    pub disk_scratch: Result<Bytes, String>,
    pub has_namespaces: bool,
    pub isolates_all_pids: bool,
}

impl Offer {
    /// Fills in the defaults, and refuses what this node could never give.
    pub fn resolve(&self, spec: &Spec) -> Result<Request, Invalid> {
        if let Some(wait) = spec.kill_wait.filter(|wait| *wait > self.max_kill_wait) {
            let problem = format!("{wait} is too long; this node allows {}", self.max_kill_wait);
            return Err(Invalid::new("kill_wait", problem));
        }
        let cpu = self.cpu(spec)?;
        let (gpus, gpu_share) = self.gpus.resolve(spec)?;
        let cpu = match (cpu, &gpus) {
            (CpuRequest::Cores { count }, Some(gpus)) if spec.takes_cpus_from_gpus() => {
                CpuRequest::Cores { count: count.max(self.cpus_of_gpus(gpus, gpu_share)) }
            }
            (cpu, _) => cpu,
        };
        let share = cpu.share().unwrap_or(CpuShare::whole(self.cpus.count()));
        let for_mps = gpu_share.map(|share| share.mps_memory_bytes).unwrap_or_default();
        Ok(Request {
            memory_bytes: self.memory(spec, share, for_mps)?,
            swap_bytes: self.swap(spec)?,
            gpus,
            gpu_share,
            pids: self.pids(spec, share)?,
            io: self.io(spec)?,
            time_limit_seconds: spec.time.unwrap_or_default().as_seconds(),
            tmp_bytes: self.tmp(spec)?,
            isolate_pids: self.isolate_pids(spec)?,
            assigned: false,
            assigned_gpus: Vec::new(),
            assigned_slices: Vec::new(),
            borrows_cgroups: false,
            slurm_style: spec.slurm_style,
            ports: spec.ports.unwrap_or_default(),
            cpu,
        })
    }

    /// The most memory that one job can have, beside what its MPS daemon takes.
    pub fn most_memory(&self, for_mps: Bytes) -> Bytes {
        Bytes(self.memory.0.saturating_sub(for_mps.0) / MEMORY_STEP * MEMORY_STEP)
    }

    fn tmp(&self, spec: &Spec) -> Result<Bytes, Invalid> {
        let Some(asked) = spec.tmp.filter(|asked| asked.0 > 0) else { return Ok(Bytes(0)) };
        let rounded = Bytes(asked.0.next_multiple_of(1 << 20));
        let problem = match &self.disk_scratch {
            Ok(most) if rounded <= *most => return Ok(rounded),
            Ok(most) => format!("{asked} can never be granted; this node has {most} for scratch"),
            Err(why) => format!("there is no scratch on disk here, since {why}"),
        };
        Err(Invalid::new("tmp", problem))
    }

    fn isolate_pids(&self, spec: &Spec) -> Result<bool, Invalid> {
        let wanted = spec.isolate_pids || self.isolates_all_pids;
        if wanted && !self.has_namespaces {
            return Err(Invalid::new(
                "isolate_pids",
                "a PID namespace needs root with CAP_SYS_ADMIN; use the node's daemon",
            ));
        }
        Ok(wanted)
    }

    fn cpu(&self, spec: &Spec) -> Result<CpuRequest, Invalid> {
        let total = self.cpus.count();
        let refuse = |field, asked: String| {
            let fix = format!("this node gives jobs {total} CPUs ({})", self.cpus);
            Err(Invalid::new(field, format!("{asked} can never be granted; {fix}")))
        };
        let tasks = spec.ntasks.filter(|_| spec.cpu_list.is_none() && spec.cpus.is_none());
        let for_tasks = tasks.map(|tasks| tasks.saturating_mul(spec.cpus_per_task.unwrap_or(1)));
        match (for_tasks.or(spec.cpus_per_task), &spec.cpu_list, spec.cpus) {
            (Some(count), ..) if count == 0 || count > total => match tasks {
                Some(tasks @ (0 | 2..)) => {
                    refuse("ntasks", format!("{count} CPUs for {tasks} tasks"))
                }
                _ => refuse("cpus_per_task", count.to_string()),
            },
            (_, Some(list), _) if list.is_empty() || !list.is_subset(&self.cpus) => {
                refuse("cpu_list", format!("\"{list}\""))
            }
            (.., Some(cpus)) if cpus.cpus_needed() > total => refuse("cpus", cpus.to_string()),
            _ if spec.exclusive => Ok(CpuRequest::Cores { count: total }),
            (Some(count), ..) => Ok(CpuRequest::Cores { count }),
            (_, Some(list), _) => Ok(CpuRequest::Named { list: list.clone() }),
            (.., Some(cpus)) => Ok(CpuRequest::Share { cpus }),
            (None, None, None) => Ok(self.default_cpu.clone()),
        }
    }

    /// The default CPU count for these GPUs: their proportion of the node, rounded down to cores so that all fit.
    fn cpus_of_gpus(&self, gpus: &GpuRequest, share: Option<GpuShare>) -> u32 {
        let cores = self.cpus.count() / self.threads_per_core.max(1);
        self.gpus.part_of(cores, gpus, share) * self.threads_per_core
    }

    fn memory(&self, spec: &Spec, cpus: CpuShare, for_mps: Bytes) -> Result<Bytes, Invalid> {
        let for_cpus = |each: Bytes| Bytes(each.0.saturating_mul(cpus.thousandths()) / 1000);
        // The MPS daemon's memory is taken out of the default, but leaves the job at least half.
        let whole_steps =
            |bytes: u64| bytes.saturating_sub(for_mps.0).max(bytes / 2) / MEMORY_STEP * MEMORY_STEP;
        let most = self.most_memory(for_mps);
        let (field, asked) = match (spec.mem, spec.mem_per_cpu) {
            (Some(Bytes(0)), _) => return Ok(most),
            (Some(mem), _) => ("mem", mem),
            (None, Some(each)) => ("mem_per_cpu", for_cpus(each)),
            (None, None) => {
                // Rounded down, so that default jobs on every CPU fit at once.
                let share = whole_steps(for_cpus(self.default_memory_per_cpu).0);
                return Ok(Bytes(share).max(MIN_DEFAULT_MEMORY).min(most));
            }
        };
        let rounded = Bytes(asked.0.next_multiple_of(MEMORY_STEP));
        let problem = if asked < MIN_MEMORY {
            format!("{asked} is too little to start a process; ask for at least {MIN_MEMORY}")
        } else if rounded > most {
            format!(
                "{asked} can never be granted; this node gives jobs at most {most} \
                 (a number without a unit means MiB)"
            )
        } else {
            return Ok(rounded);
        };
        Err(Invalid::new(field, problem))
    }

    fn swap(&self, spec: &Spec) -> Result<Bytes, Invalid> {
        let asked = spec.swap.unwrap_or_default();
        if asked > self.swap {
            let problem =
                format!("{asked} can never be granted; this node has {} of swap", self.swap);
            return Err(Invalid::new("swap", problem));
        }
        Ok(Bytes(asked.0.next_multiple_of(MEMORY_STEP)))
    }

    fn pids(&self, spec: &Spec, cpus: CpuShare) -> Result<u32, Invalid> {
        match spec.pids {
            None => {
                Ok(self.default_pids_per_cpu.saturating_mul(cpus.cpus_needed()).min(self.max_pids))
            }
            Some(pids) if (1..=self.max_pids).contains(&pids) => Ok(pids),
            Some(pids) => {
                let problem =
                    format!("{pids} can never be granted; ask for 1 to {}", self.max_pids);
                Err(Invalid::new("pids", problem))
            }
        }
    }

    fn io(&self, spec: &Spec) -> Result<IoLimits, Invalid> {
        let check = |field, limit: Option<u64>| match limit {
            Some(_) if !self.limits_io => Err(Invalid::new(
                field,
                "this host gives us no cgroup v2 io controller; leave the limit out, or see `jobfence doctor`",
            )),
            // The kernel refuses 0 and 1.
            Some(limit @ 0..2) => {
                Err(Invalid::new(field, format!("{limit} is too low; ask for at least 2")))
            }
            _ => Ok(limit),
        };
        // The kernel treats `u32::MAX` IOPS as no limit.
        let operations = |limit: Option<u32>| limit.map(|limit| limit.min(u32::MAX - 1).into());
        Ok(IoLimits {
            read_bps: check("io_read_bps", spec.io_read_bps.map(|bytes| bytes.0))?,
            write_bps: check("io_write_bps", spec.io_write_bps.map(|bytes| bytes.0))?,
            read_iops: check("io_read_iops", operations(spec.io_read_iops))?,
            write_iops: check("io_write_iops", operations(spec.io_write_iops))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CardOffer, SliceOffer};

    fn small_node() -> Offer {
        Offer {
            cpus: "0-3".parse().unwrap(),
            memory: Bytes::mib(4000),
            swap: Bytes(0),
            gpus: GpuOffer::default(),
            max_pids: 3000,
            limits_io: false,
            threads_per_core: 1,
            default_cpu: CpuRequest::Cores { count: 1 },
            default_memory_per_cpu: Bytes::mib(1000),
            default_pids_per_cpu: 1024,
            default_kill_wait: Span::seconds(30),
            max_kill_wait: Span::seconds(300),
            disk_scratch: Ok(Bytes::mib(100)),
            has_namespaces: false,
            isolates_all_pids: false,
        }
    }

    fn resolve(json: &str) -> Result<Request, Invalid> {
        small_node().resolve(&serde_json::from_str(json).unwrap())
    }

    #[test]
    fn a_gpu_job_that_names_no_cpus_gets_its_cards_part_of_the_node() {
        let slice = SliceOffer { profile: "1g.6gb".to_owned(), memory: Bytes::mib(250), count: 4 };
        let cards = [None, None, None, Some(vec![slice])]
            .map(|slices| CardOffer { gpu: Gpu::sample(0, "A30", ""), slices });
        let offer = Offer {
            cpus: "0-67".parse().unwrap(),
            threads_per_core: 2,
            memory: Bytes::mib(68_000),
            gpus: GpuOffer {
                cards: cards.into(),
                card_count: 4,
                shards_per_gpu: 8,
                ..GpuOffer::default()
            },
            ..small_node()
        };
        let cases = [
            (r#"{"gpus": 1}"#, 16, 16_000),
            (r#"{"gpus": 3}"#, 50, 50_000),
            (r#"{"gpus": 1, "ntasks": 3}"#, 3, 3000),
            (r#"{"gpus": 1, "mem_per_cpu": 8000}"#, 1, 8000),
            (r#"{"gpus": 1, "mem": 5}"#, 16, 5),
            (r#"{"gpus": 1, "cpus_per_task": 2}"#, 2, 2000),
            (r#"{"gpus": 1, "cpus": 3}"#, 3, 3000),
            (r#"{"gres": "mps:50"}"#, 8, 8000),
            (r#"{"gpu_mem": 372}"#, 8, 8000),
            (r#"{"gpus": "1g.6gb:2"}"#, 8, 8000),
        ];
        for (json, cpus, mib) in cases {
            let request = offer.resolve(&serde_json::from_str(json).unwrap()).unwrap();
            let got = (request.cpu.share().unwrap().cpus_needed(), request.memory_bytes);
            assert_eq!(got, (cpus, Bytes::mib(mib)), "{json}");
        }
    }

    #[test]
    fn defaults_grow_with_the_cpus() {
        let of = |json| resolve(json).map(|request| (request.memory_bytes, request.pids)).unwrap();
        assert_eq!(of("{}"), (Bytes::mib(1000), 1024));
        assert_eq!(of(r#"{"cpus": 0.01}"#), (Bytes::mib(64), 1024));
        assert_eq!(of(r#"{"exclusive": true}"#), (Bytes::mib(4000), 3000));
        assert_eq!(of(r#"{"mem": 0}"#), (Bytes::mib(4000), 1024));
        assert_eq!(of(r#"{"mem_per_cpu": "10M", "cpus_per_task": 2}"#), (Bytes::mib(20), 2048));
    }

    #[test]
    fn refuses_what_can_never_be_granted() {
        let cases = [
            ("mem", "\"4G\""),
            ("mem", "\"1K\""),
            ("mem_per_cpu", "\"4000P\""),
            ("swap", "1"),
            ("cpus_per_task", "5"),
            ("cpus_per_task", "0"),
            ("cpu_list", "\"3-4\""),
            ("cpus", "4.001"),
            ("pids", "0"),
            ("tmp", "101"),
            ("isolate_pids", "true"),
            ("gpus", "1"),
            ("gres", "\"gpu\""),
            ("io_write_bps", "\"1M\""),
            ("kill_wait", "\"1h\""),
        ];
        for (field, value) in cases {
            assert_eq!(resolve(&format!("{{\"{field}\": {value}}}")).unwrap_err().field, field);
        }
    }
}
