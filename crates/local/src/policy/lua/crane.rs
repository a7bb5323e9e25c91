//! Defines the Lua global `crane`, with CraneSched's constants and functions.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use mlua::{
    Error, Function, Lua, MetaMethod, MultiValue, ObjectLike, Result, Table, UserData,
    UserDataMethods, Value,
};

use super::super::protocol::FromHelper;
use super::super::records::{BATCH, INTERACTIVE, Job, status_code};
use super::super::transcript::{Severity, one_line};
use super::super::values::{LuaValue, Record};
use super::progress::{self, Progress};
use jobfence_types::{OsText, State};

pub const SUCCESS: i64 = 0;
const ERROR: i64 = 93;
const FIRST_NAMED_CODE: i64 = 1000;

/// The `ERR_` names that the script has used. Each of them rejects the job, and every CraneSched release
/// adds more, so any name with that prefix is given a number.
#[derive(Clone, Default)]
pub struct Codes(Rc<RefCell<Vec<String>>>);

impl Codes {
    fn add(&self, name: &str) -> i64 {
        let mut names = self.0.borrow_mut();
        names.push(one_line(name));
        FIRST_NAMED_CODE + i64::try_from(names.len() - 1).unwrap_or_default()
    }

    pub fn name(&self, code: i64) -> String {
        let index = usize::try_from(code.saturating_sub(FIRST_NAMED_CODE)).ok();
        match index.and_then(|index| self.0.borrow().get(index).cloned()) {
            Some(name) => name,
            None if code == ERROR => "ERROR".to_owned(),
            None => format!("code {code}"),
        }
    }
}

pub fn install(
    lua: &Lua,
    qos_priorities: BTreeMap<String, i32>,
    progress: &Arc<Progress>,
) -> Result<Codes> {
    let crane = lua.create_table_from([
        ("SUCCESS", SUCCESS),
        ("ERROR", ERROR),
        ("ERR_LUA_FAILED", ERROR),
        ("Interactive", INTERACTIVE.into()),
        ("Batch", BATCH.into()),
        ("Pending", status_code(State::Pending).into()),
        ("Running", status_code(State::Running).into()),
        ("Completed", status_code(State::Completed).into()),
        ("Failed", status_code(State::Failed).into()),
        ("Cancelled", status_code(State::Cancelled).into()),
        ("OutOfMemory", status_code(State::OutOfMemory).into()),
    ])?;
    add_logging(lua, &crane, progress)?;
    let qos_priority = move |_: &Lua, name: Option<String>| {
        Ok(name.and_then(|name| qos_priorities.get(&name).copied()))
    };
    crane.set("get_qos_priority", lua.create_function(qos_priority)?)?;
    crane.set("get_job_env_field", lua.create_function(get_variable)?)?;
    crane.set("set_job_env_field", lua.create_function(set_variable)?)?;
    crane.set("time_str2mins", lua.create_function(|_, text: String| Ok(minutes(&text)))?)?;
    crane.set("get_resv", lua.create_function(|_, ()| Ok(Value::Nil))?)?;
    crane.set("reservations", lua.create_table()?)?;
    let codes = add_late_fields(lua, &crane)?;
    lua.globals().set("crane", crane)?;
    Ok(codes)
}

fn add_logging(lua: &Lua, crane: &Table, progress: &Arc<Progress>) -> Result<()> {
    let format: Function = lua.globals().get::<Table>("string")?.get("format")?;
    let functions = [
        ("log_error", Some(Severity::Error)),
        ("log_info", Some(Severity::Info)),
        ("log_debug", Some(Severity::Debug)),
        ("log_trace", Some(Severity::Debug)),
        ("log_user", None),
    ];
    for (name, severity) in functions {
        let (format, progress) = (format.clone(), progress.clone());
        let log = lua.create_function(move |_, arguments: MultiValue| {
            let text = match format.call::<mlua::LuaString>(&arguments) {
                Ok(text) => text.to_string_lossy(),
                // Scripts concatenate job names into the format string. A `%` in a name must not fail the job.
                Err(Error::RuntimeError(_)) => joined(&arguments)?,
                Err(error) => return Err(error),
            };
            match severity {
                Some(severity) => progress.log(severity, &text),
                None => progress.tell_user(&text),
            }
            Ok(())
        })?;
        crane.set(name, log)?;
    }
    // `print` is redirected to the log, since stdout carries the protocol to the daemon.
    let progress = progress.clone();
    let print = lua.create_function(move |_, arguments: MultiValue| {
        joined(&arguments).map(|text| progress.log(Severity::Info, &text))
    })?;
    lua.globals().set("print", print)
}

fn joined(values: &MultiValue) -> Result<String> {
    let text = |value: &Value| match value {
        Value::String(text) => Ok(text.to_string_lossy()),
        other => other.to_string(),
    };
    Ok(values.iter().map(text).collect::<Result<Vec<_>>>()?.join(" "))
}

/// Adds `crane.jobs` and the `ERR_` names, each of which is created when it is first read.
fn add_late_fields(lua: &Lua, crane: &Table) -> Result<Codes> {
    let codes = Codes::default();
    let (used, jobs) = (codes.clone(), RefCell::new(None));
    let make = lua.create_function(move |lua, (crane, key): (Table, Value)| {
        let value = match key.as_string().map(mlua::LuaString::to_string_lossy).as_deref() {
            Some("jobs") => Value::Table(jobs_table(lua, &jobs)?),
            Some(name) if name.starts_with("ERR_") => Value::Integer(used.add(name)),
            _ => return Ok(Value::Nil),
        };
        crane.raw_set(key, &value).map(|()| value)
    })?;
    crane.set_metatable(Some(lua.create_table_from([("__index", make)])?))?;
    Ok(codes)
}

/// Caches the job list: the daemon sends it only once, and a script that caught an error may read it again.
fn jobs_table(lua: &Lua, fetched: &RefCell<Option<Vec<ListedJob>>>) -> Result<Table> {
    if fetched.borrow().is_none() {
        progress::send(&FromHelper::WantJobs)?;
        let jobs: Vec<Job> = progress::receive()?;
        fetched.replace(Some(jobs.into_iter().map(Rc::new).map(ListedJob).collect()));
    }
    let jobs = fetched.borrow().clone().unwrap_or_default();
    lua.create_table_from(jobs.into_iter().map(|job| (job.0.job_id, job)))
}

/// An entry of `crane.jobs`. Fields are converted on access: as tables, a long queue would exhaust Lua's memory.
#[derive(Clone)]
struct ListedJob(Rc<Job>);

impl UserData for ListedJob {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_meta_method(MetaMethod::Index, |lua, job, name: String| {
            job.0.field(&name, lua).unwrap_or(Ok(Value::Nil))
        });
    }
}

fn environment(job: &Value) -> Result<Table> {
    match job {
        Value::UserData(job) => job.get("env"),
        Value::Table(job) => job.get("env"),
        other => Err(Error::runtime(format!("job_desc is wanted, not {}", other.type_name()))),
    }
}

/// As in CraneSched, a missing variable is the empty string.
fn get_variable(lua: &Lua, (job, name): (Value, Value)) -> Result<Value> {
    OsText::from_field("the variable", environment(&job)?.get(name)?, lua)?.to_lua(lua)
}

/// Accepts the job as the first or the last argument, since CraneSched has documented both.
fn set_variable(lua: &Lua, (first, second, third): (Value, Value, Value)) -> Result<()> {
    let (job, name, value) =
        if first.is_string() { (third, first, second) } else { (first, second, third) };
    let value = if value.is_nil() {
        value
    } else {
        OsText::from_field("the value", value, lua)?.to_lua(lua)?
    };
    environment(&job)?.set(name, value)
}

/// Parses a duration as minutes; -1 if it is unlimited or invalid. Unlike in Slurm, `A:B` is hours and
/// minutes, and `D-N` is days and minutes.
fn minutes(text: &str) -> i64 {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let fields: Option<Vec<u32>> =
        [days].into_iter().chain(clock.split(':')).map(|field| field.trim().parse().ok()).collect();
    let [days, hours, minutes, seconds] = match fields.as_deref() {
        Some(&[days, minutes]) => [days, 0, minutes, 0],
        Some(&[days, hours, minutes]) => [days, hours, minutes, 0],
        Some(&[days, hours, minutes, seconds]) => [days, hours, minutes, seconds],
        _ => return -1,
    }
    .map(i64::from);
    (days * 24 + hours) * 60 + minutes + seconds.min(1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_become_minutes() {
        let times = ["90", "2:30", "0:01:01", "1-02:00:00", "1-5", "UNLIMITED", "-1", ""];
        assert_eq!(times.map(super::minutes), [90, 150, 2, 1560, 1445, -1, -1, -1]);
    }
}
