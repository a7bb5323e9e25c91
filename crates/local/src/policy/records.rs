//! The records that a script sees, with CraneSched's field names. A field that CraneSched renamed has every name.
//!
//! As in CraneSched, an unset field is 0, false or empty, and never nil. Times are in seconds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::values::record;
use jobfence_types::{OsText, State};

/// The `time_limit` of a job that asks for no limit. A value of 0 would pass a script's check for a maximum.
pub const UNLIMITED_SECONDS: u64 = 315_576_000_000;
pub const GPU: &str = "gpu";
pub const INTERACTIVE: u32 = 0;
pub const BATCH: u32 = 1;

pub fn status_code(state: State) -> u32 {
    match state {
        State::Pending => 0,
        State::Running => 1,
        State::Completed => 2,
        State::Failed | State::NodeFail => 3,
        State::Timeout => 4,
        State::Cancelled | State::Preempted => 5,
        State::OutOfMemory => 6,
        State::Completing => 9,
        State::Suspended => 10,
    }
}

record! {
    Devices {
        total_count: u32,
        untyped_count: u32,
        typed: BTreeMap<String, u32>,
        shared: bool,
    }
}

record! {
    View {
        cpu_count: u32,
        memory_bytes: u64,
        device_map: BTreeMap<String, Devices>,
    }
}

record! {
    JobDesc {
        r#type: u32,
        uid: u32,
        gid: u32,
        username: String,
        array_tasks: u64,
        name: String,
        partition_id: String,
        account: String,
        qos: String,
        time_limit: u64,
        begin_time: u64,
        node_num: u32,
        ntasks_per_node: u32,
        ntasks_per_node_min: u32,
        ntasks_per_node_max: u32,
        cpus_per_task: u32,
        requested_node_res_view: View,
        req_node_res_view: View,
        req_total_res_view: View,
        req_task_res_view: View,
        included_nodes: Vec<String>,
        excluded_nodes: Vec<String>,
        requeue_if_failed: bool,
        get_user_env: bool,
        exclusive: bool,
        cmd_line: OsText,
        cwd: OsText,
        env: BTreeMap<String, OsText>,
        extra_attr: String,
        reservation: String,
        licenses_count: BTreeMap<String, u32>,
    }
}

impl JobDesc {
    /// The name of the first read-only field that differs in `other`.
    pub fn forbidden_change(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            ("uid", self.uid != other.uid),
            ("gid", self.gid != other.gid),
            ("username", self.username != other.username),
            ("type", self.r#type != other.r#type),
            ("array_tasks", self.array_tasks != other.array_tasks),
        ];
        differences.into_iter().find_map(|(field, differs)| differs.then_some(field))
    }
}

record! {
    Job {
        job_id: u64,
        task_id: u64,
        r#type: u32,
        name: String,
        partition: String,
        uid: u32,
        username: String,
        account: String,
        qos: String,
        time_limit: u64,
        submit_time: u64,
        end_time: u64,
        elapsed_time: u64,
        node_num: u32,
        cmd_line: OsText,
        cwd: OsText,
        env: BTreeMap<String, OsText>,
        extra_attr: String,
        reservation: String,
        held: bool,
        status: u32,
        exit_code: u32,
        priority: i64,
        pending_reason: String,
        req_nodes: Vec<String>,
        exclude_nodes: Vec<String>,
        craned_list: String,
        execution_node: Vec<String>,
        exclusive: bool,
        licenses_count: BTreeMap<String, u32>,
        req_res_view: View,
        req_total_res_view: View,
        alloc_res_view: View,
        allocated_res_view: View,
    }
}

record! {
    Partition {
        name: String,
        hostlist: String,
        state: u32,
        total_nodes: u32,
        alive_nodes: u32,
        default_mem_per_cpu: u64,
        max_mem_per_cpu: u64,
        default_mem_per_node: u64,
        max_mem_per_node: u64,
        allowed_accounts: Vec<String>,
        denied_accounts: Vec<String>,
        res_total: View,
        res_avail: View,
        res_alloc: View,
    }
}
