//! `sinfo`: the node, once for each partition.

use std::ffi::OsString;
use std::rc::Rc;

use super::getopt::{ParsedArgs, opt};
use super::view::columns::{Cell, Field, Format, Sorting, field, field_help};
use super::view::machine::{self, Machine, limit_seconds};
use super::view::node_states;
use super::view::notation::{NULL, moment_or, short_clock};
use super::view::tool::{self, CLUSTER_NAME, SLURM_VERSION, Tool};
use crate::client::Locate;
use jobfence_node::{Drain, NodeState};
use jobfence_slurm_proto::hostlist;
use jobfence_types::config::queue::Partition;

const SINFO: Tool = Tool {
    name: "sinfo",
    usage: "[OPTIONS]",
    options: &[
        opt("p|partition=NAMES", "Only these partitions"),
        opt("n|nodes=NODES", "Only these nodes"),
        opt("t|states=STATES", "Only nodes in these states: idle, mix, alloc, drain or down"),
        opt("N|Node", "Start each line with the node"),
        opt("s|summarize", "Count the nodes by state"),
        opt("R|list-reasons", "Say why the node is drained or down"),
        opt("l|long", "Add more columns"),
        opt("o|format=FORMAT", "Fields by letter, as in '%N %C %G' [SINFO_FORMAT]"),
        opt("O|Format=FIELDS", "Fields by name, as in nodelist:10,gres"),
        opt("S|sort=FIELDS", "Sort by these fields; - reverses one [SINFO_SORT]"),
        opt("h|noheader", "Print no header"),
        opt("i|iterate=SECONDS", "Repeat until interrupted"),
        opt("T|reservation", "List the reservations, of which there are none"),
        opt("d|dead", "Only nodes that do not answer, of which there are none"),
        opt("helpformat", "List the letters for --format"),
        opt("helpFormat", "List the names for --Format"),
        opt("help", "Print this"),
        // No-ops: nothing is hidden, grouped or converted, and the only node is responding.
        opt("a|all", ""),
        opt("hide", ""),
        opt("e|exact", ""),
        opt("F|future", ""),
        opt("noconvert", ""),
        opt("r|responding", ""),
    ],
    ignored_options: &[opt("v|verbose", "there is nothing more to tell")],
    variables: &[("SINFO_PARTITION", "partition"), ("SINFO_SORT", "sort")],
};

/// If the node is filtered out, a partition still gets a line only if the format has one of these letters.
const PARTITION_LETTERS: &str = "PR";

struct Row {
    name: String,
    partition: Partition,
    is_default: bool,
    /// `None` if the options leave the node out.
    node: Option<Rc<Machine>>,
}

const FIELDS: &[Field<Row>] = &[
    field("P Partition", "PARTITION", |row| {
        format!("{}{}", row.name, if row.is_default { "*" } else { "" }).into()
    }),
    field("R PartitionName", "PARTITION", |row| row.name.as_str().into()),
    field("l Time", "TIMELIMIT", |row| length(limit_seconds(row.partition.max_time), "infinite")),
    field("L DefaultTime", "DEFAULTTIME", |row| {
        length(limit_seconds(row.partition.default_time), "n/a")
    }),
    field("I PriorityJobFactor", "PRIO_JOB_FACTOR", |row| Cell::count(row.partition.priority)),
    field("N NodeList", "NODELIST", |row| row.text("", |node| node.status.name.clone())),
    field("n NodeHost", "HOSTNAMES", |row| row.text("", |node| node.status.name.clone())),
    field("o NodeAddr", "NODE_ADDR", |row| row.text("", |node| node.status.name.clone())),
    field("D Nodes", "NODES", |row| row.count(|_| 1)),
    field("A NodeAI", "NODES(A/I)", |row| row.text("0/0", |node| slashed(&nodes(node)[..2]))),
    field("F NodeAIOT", "NODES(A/I/O/T)", |row| row.text("0/0/0/0", |node| slashed(&nodes(node)))),
    field("t StateCompact", "STATE", |row| row.text("n/a", |node| node.state().short.into())),
    field("T StateLong", "STATE", |row| row.text("n/a", |node| node.state().long.into())),
    field("StateComplete", "STATECOMPLETE", |row| {
        row.text("n/a", |node| node.state().complete.into())
    }),
    field("E Reason", "REASON", |row| {
        Cell::free(row.drain().map_or("none", |drain| &drain.reason))
    }),
    field("H TimeStamp", "TIMESTAMP", |row| {
        moment_or(row.drain().map(|it| it.since), "Unknown").into()
    }),
    field("u User", "USER", |row| row.drained_by().map_or("Unknown".into(), Cell::free)),
    field("U UserLong", "USER", |row| match row.drained_by().zip(row.drain()) {
        Some((name, drain)) => Cell::free(format!("{name}({})", drain.by)),
        None => "Unknown".into(),
    }),
    field("c CPUs", "CPUS", |row| row.count(|node| node.cpus().into())),
    field("C CPUsState", "CPUS(A/I/O/T)", |row| row.text("0/0/0/0", |node| slashed(&cpus(node)))),
    field("O CPUsLoad", "CPU_LOAD", |row| row.text("N/A", |_| machine::load())),
    field("X Sockets", "SOCKETS", |row| row.text("0", |node| node.shape().0.to_string())),
    field("Y Cores", "CORES", |row| row.text("0", |node| node.shape().1.to_string())),
    field("Z Threads", "THREADS", |row| row.text("0", |node| node.shape().2.to_string())),
    field("z SocketCoreThread", "S:C:T", |row| {
        let (sockets, cores, threads) = row.node.as_deref().map(Machine::shape).unwrap_or_default();
        format!("{sockets}:{cores}:{threads}").into()
    }),
    field("m Memory", "MEMORY", |row| row.count(Machine::memory_mib)),
    field("AllocMem", "ALLOCMEM", |row| row.count(Machine::allocated_mib)),
    field("e FreeMem", "FREE_MEM", |row| row.text("N/A", |_| machine::free_mib())),
    field("d Disk", "TMP_DISK", |row| row.count(Machine::scratch_mib)),
    field("G Gres", "GRES", |row| row.text(NULL, Machine::gres)),
    field("GresUsed", "GRES_USED", |row| row.text(NULL, Machine::gres_used)),
    field("f Features", "AVAIL_FEATURES", |row| row.text(NULL, Machine::features)),
    field("b features_act", "ACTIVE_FEATURES", |row| row.text(NULL, Machine::features)),
    field("v Version", "VERSION", |_| SLURM_VERSION.into()),
    field("V Cluster", "CLUSTER", |_| CLUSTER_NAME.into()),
    // We have no such settings, so these show Slurm's defaults.
    field("a Available", "AVAIL", |_| "up".into()),
    field("Comment", "COMMENT", |_| NULL.into()),
    field("B MaxCPUsPerNode", "MAX_CPUS_PER_NODE", |_| "UNLIMITED".into()),
    field("g Groups", "GROUPS", |_| "all".into()),
    field("S AllocNodes", "ALLOCNODES", |_| "all".into()),
    field("h OverSubscribe", "OVERSUBSCRIBE", |_| "NO".into()),
    field("i Reservation", "RESERVATION", |_| "".into()),
    field("r Root", "ROOT", |_| "no".into()),
    field("s Size", "JOB_SIZE", |_| "1-infinite".into()),
    field("w Weight", "WEIGHT", |_| "1".into()),
];

impl Row {
    fn text(&self, otherwise: &str, of: fn(&Machine) -> String) -> Cell {
        self.node.as_deref().map_or(otherwise.into(), |node| Cell::free(of(node)))
    }

    fn count(&self, of: fn(&Machine) -> u64) -> Cell {
        Cell::count(self.node.as_deref().map_or(0, of))
    }

    fn drain(&self) -> Option<&Drain> {
        self.node.as_ref()?.status.drain.as_ref()
    }

    fn drained_by(&self) -> Option<String> {
        self.node.as_ref()?.drained_by()
    }
}

fn length(seconds: Option<u64>, otherwise: &str) -> Cell {
    seconds.map_or(Cell::ranked(u64::MAX, otherwise), |it| Cell::ranked(it, short_clock(it)))
}

fn slashed(counts: &[u32]) -> String {
    counts.iter().map(u32::to_string).collect::<Vec<_>>().join("/")
}

/// Node counts: allocated, idle, other and total.
fn nodes(node: &Machine) -> [u32; 4] {
    match node.status.state {
        NodeState::Mixed | NodeState::Draining => [1, 0, 0, 1],
        NodeState::Idle => [0, 1, 0, 1],
        NodeState::Drained | NodeState::Down => [0, 0, 1, 1],
    }
}

fn cpus(node: &Machine) -> [u32; 4] {
    let (held, total) = (node.allocated_cpus(), node.cpus());
    if node.status.drain.is_some() {
        [held, 0, total - held, total]
    } else {
        [held, total - held, 0, total]
    }
}

pub fn run(args: Vec<OsString>, locate: Locate) -> anyhow::Result<u8> {
    let Some(given) = SINFO.read(args)? else { return Ok(0) };
    tool::refuse_words(&given)?;
    let reservations =
        given.has("reservation").then(|| vec!["No reservations in the system".into()]);
    if let Some(lines) = field_help(&given, FIELDS).or(reservations) {
        tool::print_lines(lines)?;
        return Ok(0);
    }
    let client = locate()?;
    tool::print_rounds(&given, || list(&given, Rc::new(Machine::fetch(&client)?)))
}

fn list(given: &ParsedArgs, node: Rc<Machine>) -> anyhow::Result<Vec<String>> {
    let (names, is_shown) = (given.list::<String>("partition")?, admits(given, &node)?);
    let partitions = node.queue.partitions.iter();
    let mut rows: Vec<_> = partitions
        .filter(|(name, _)| names.is_empty() || names.contains(name))
        .map(|(name, partition)| Row {
            name: name.clone(),
            partition: partition.clone(),
            is_default: *name == node.queue.default_partition,
            node: is_shown.then(|| node.clone()),
        })
        .collect();
    let (chosen, usual) = layouts(given, &rows, &node);
    let format = Format::choose(given, FIELDS, chosen.as_deref(), "SINFO_FORMAT", &usual)?;
    let is_by_node = given.has("Node") || given.has("list-reasons");
    if !is_shown && (is_by_node || !format.has_any(PARTITION_LETTERS)) {
        rows.clear();
    }
    Sorting::choose(given, FIELDS, "")?.sort(&mut rows);
    let mut lines = Vec::new();
    for line in rows.iter().map(|row| format.line(row)) {
        // Partitions that the format does not tell apart share a line.
        if given.has("Node") || !lines.contains(&line) {
            lines.push(line);
        }
    }
    Ok(format.header(given).into_iter().chain(lines).collect())
}

fn admits(given: &ParsedArgs, node: &Machine) -> anyhow::Result<bool> {
    let names = hostlist::expand(&given.value::<String>("nodes")?.unwrap_or_default())?;
    let state = node.state();
    let mut own: Vec<_> =
        state.complete.split('+').chain([state.short, state.long, "all"]).collect();
    own.extend(own.contains(&"mixed").then_some("mix"));
    // Slurm counts a node with any job as allocated.
    own.extend((nodes(node)[0] == 1).then_some(["alloc", "allocated"]).into_iter().flatten());
    let states = node_states::asked(given)?;
    Ok((names.is_empty() || names.contains(&node.status.name))
        && (states.is_empty() || states.iter().any(|word| own.contains(&word.as_str())))
        && (node.status.drain.is_some() || !given.has("list-reasons"))
        && !given.has("dead"))
}

/// The format that the options select, if any, and the default format. Both are wide enough for the names.
fn layouts(given: &ParsedArgs, rows: &[Row], node: &Machine) -> (Option<String>, String) {
    let widths = rows.iter().map(|row| row.name.chars().count() + usize::from(row.is_default));
    let partition = widths.fold("PARTITION".len(), usize::max);
    let name = node.status.name.chars().count().max("NODELIST ".len());
    let (start, node_start) =
        (format!("%{partition}P %.5a %.10l"), format!("%{name}N %.6D %.{partition}P"));
    let mode = given.last_of(&["list-reasons", "Node", "summarize"]).map(|(long, _)| long);
    let chosen = match (mode, given.has("long")) {
        (Some("list-reasons"), false) => Some("%20E %9u %19H %N".to_owned()),
        (Some("list-reasons"), true) => Some("%20E %12U %19H %6t %N".to_owned()),
        (Some("Node"), false) => Some(format!("{node_start} %6t")),
        (Some("Node"), true) => {
            Some(format!("{node_start} %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"))
        }
        (Some(_), _) => Some(format!("{start} %.16F %N")),
        (None, true) => Some(format!("{start} %.10s %.4r %.8h %.10g %.6D %.11T %.11i %N")),
        (None, false) => None,
    };
    (chosen, format!("{start} %.6D %.6t %N"))
}
