//! Creates a sandboxed Lua interpreter without I/O, and runs a script in it.

use std::sync::Arc;

use mlua::chunk::ChunkMode;
use mlua::debug::Debug;
use mlua::{Error, Function, HookTriggers, Lua, LuaOptions, Result, StdLib, Value, VmState};

use super::super::protocol::{Call, Ending, Fault};
use super::super::values::LuaValue;
use super::crane::{self, Codes};
use super::job_desc::Editable;
use super::progress::Progress;
use jobfence_types::Bytes;

const CHUNK: &str = "=script";
const SUBMIT: &str = "crane_job_submit";
const MODIFY: &str = "crane_job_modify";

/// Bytecode is refused, since Lua does not verify it. The first `os.date` reads the time zone,
/// while files can still be opened.
const RESTRICTIONS: &str = r#"
    os.date()
    os = { time = os.time, date = os.date, clock = os.clock, difftime = os.difftime }
    dofile, loadfile, string.dump = nil
    local load_any = load
    function load(chunk, name, _, ...) return load_any(chunk, name, "t", ...) end
"#;

pub fn new(progress: &Arc<Progress>) -> anyhow::Result<Lua> {
    let build = || {
        let libraries = StdLib::COROUTINE
            | StdLib::TABLE
            | StdLib::STRING
            | StdLib::UTF8
            | StdLib::MATH
            | StdLib::OS;
        let lua = Lua::new_with(libraries, LuaOptions::new())?;
        lua.load(RESTRICTIONS).set_name("=jobfence").exec()?;
        follow_lines(&lua, progress.clone())?;
        Result::Ok(lua)
    };
    build().map_err(|error| anyhow::anyhow!("cannot set up Lua: {error}"))
}

/// Tracks the current line, since Lua reports none for a hang, an allocation failure or a non-string error.
fn follow_lines(lua: &Lua, progress: Arc<Progress>) -> Result<()> {
    let own_line = |frame: &Debug| {
        frame.current_line().filter(|_| frame.source().source.as_deref() == Some(CHUNK))
    };
    // Also hook calls: Lua does not repeat a line's event after that line has called another script function.
    lua.set_global_hook(HookTriggers::EVERY_LINE | HookTriggers::ON_CALLS, move |lua, frame| {
        if let Some(line) = own_line(frame).or_else(|| lua.inspect_stack(1, own_line)?) {
            progress.reach(line);
        }
        Ok(VmState::Continue)
    })
}

pub fn run(
    lua: &Lua,
    text: &[u8],
    call: Option<Call>,
    memory: Bytes,
    progress: &Arc<Progress>,
) -> Ending {
    lua.set_memory_limit(memory.0.try_into().unwrap_or(usize::MAX))
        .and_then(|_| load_and_call(lua, text, call, progress))
        .unwrap_or_else(|error| Ending::Failed(locate(&error, memory, progress)))
}

fn load_and_call(
    lua: &Lua,
    text: &[u8],
    call: Option<Call>,
    progress: &Arc<Progress>,
) -> Result<Ending> {
    let priorities = call.as_ref().map(|call| call.qos_priorities.clone()).unwrap_or_default();
    let codes = crane::install(lua, priorities, progress)?;
    let loaded = lua.load(text).set_name(CHUNK).set_mode(ChunkMode::Text).call(())?;
    if let Some(code) = lua.coerce_integer(loaded)?.filter(|code| *code != crane::SUCCESS) {
        return Err(Error::runtime(format!("it returned {} as it was loaded", codes.name(code))));
    }
    let entry_point = |name| lua.globals().raw_get::<Function>(name).map_err(|_| name);
    let (submit, modify) = match (entry_point(SUBMIT), entry_point(MODIFY)) {
        (Ok(submit), Ok(modify)) => (submit, modify),
        (Err(name), _) | (_, Err(name)) => {
            return Ok(Ending::Failed(Fault::nowhere(format!(
                "it has no function {name}; add one, if only to return crane.SUCCESS"
            ))));
        }
    };
    let Some(call) = call else { return Ok(Ending::Loaded) };
    let job_desc = Editable::new(call.job_desc, lua)?;
    let (partitions, uid) = (call.partitions.to_lua(lua)?, call.caller.0);
    let returned = match call.job {
        None => submit.call((job_desc.clone(), partitions, uid))?,
        Some(job) => modify.call((job_desc.clone(), job.to_lua(lua)?, partitions, uid))?,
    };
    verdict(returned, &job_desc, &codes, lua)
}

fn verdict(returned: Value, job_desc: &Editable, codes: &Codes, lua: &Lua) -> Result<Ending> {
    let kind = returned.type_name();
    match lua.coerce_integer(returned)? {
        Some(crane::SUCCESS) => Ok(Ending::Accepted(Box::new(job_desc.read(lua)?))),
        Some(code) => Ok(Ending::Rejected { code: codes.name(code) }),
        None => {
            Err(Error::runtime(format!("it returned {kind}; return crane.SUCCESS or crane.ERROR")))
        }
    }
}

fn locate(error: &Error, memory: Bytes, progress: &Progress) -> Fault {
    let text = match error {
        Error::CallbackError { cause, .. } => return locate(cause, memory, progress),
        Error::MemoryError(_) => format!("it needed more than {memory} (policy.memory)"),
        Error::RuntimeError(message) | Error::SyntaxError { message, .. } => message.clone(),
        other => other.to_string(),
    };
    let message = text.split("\nstack traceback:").next().unwrap_or_default();
    let placed = || {
        let (line, problem) =
            message.strip_prefix(&CHUNK[1..])?.strip_prefix(':')?.split_once(": ")?;
        Some(Fault { line: Some(line.parse().ok()?), ..progress.fault(problem) })
    };
    placed().unwrap_or_else(|| progress.fault(message))
}
