//! Answers the calls that a plugin makes.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::callback::Callback;
use crate::items::{self, Job, Task};
use crate::options;
use jobfence_sys::{SpankError, SpankHost, SpankItem, SpankOption};
use jobfence_types::OsText;

pub type Environment = BTreeMap<String, OsText>;

/// With the interface's numbers.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Context {
    Step = 2,
    #[default]
    Daemon = 4,
    /// A Prolog or an Epilog.
    Hook = 5,
}

#[derive(Default)]
pub struct State {
    pub context: Context,
    pub job: Option<Job>,
    pub pids: Vec<Option<i32>>,
    pub task: Option<Task>,
    /// The callback that runs, and its plugin's name and release.
    pub callback: Callback,
    pub plugin: String,
    pub release: [u8; 3],
    /// A step's or a task's, before `changes`.
    pub env: Environment,
    /// What plugins have set or removed.
    pub changes: BTreeMap<String, Option<OsText>>,
    /// Each with its plugin's name.
    pub registered: Vec<(String, SpankOption)>,
    /// The arguments of the options that the user gave, by the name of the option's variable.
    pub given: BTreeMap<String, Option<OsText>>,
    pub prepended: Vec<OsText>,
}

pub struct Host;

/// Never hold it during a callback.
pub fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    pub fn environment(&self) -> Environment {
        let names = self.env.keys().chain(self.changes.keys());
        names.filter_map(|name| Some((name.clone(), self.variable(name)?.clone()))).collect()
    }

    fn variable(&self, name: &str) -> Option<&OsText> {
        self.changes.get(name).map_or(self.env.get(name), Option::as_ref)
    }
}

fn of_step() -> Result<MutexGuard<'static, State>, SpankError> {
    Some(state()).filter(|state| state.context == Context::Step).ok_or(SpankError::NotRemote)
}

impl SpankHost for Host {
    fn context(&self) -> i32 {
        state().context as i32
    }

    fn item(&self, item: i32, key: u32) -> Result<SpankItem, SpankError> {
        let state = state();
        if let Some(version) = items::version(item, state.release) {
            return Ok(version);
        }
        let job =
            state.job.as_ref().filter(|_| state.context == Context::Step || item <= items::JOB_ID);
        let job = job.ok_or(SpankError::NotAvailable)?;
        if item != items::ENVIRONMENT {
            return job.item(item, key, state.task, &state.pids);
        }
        let entry = |(name, value): (String, OsText)| {
            OsText(OsString::from_iter([name.into(), "=".into(), value.0]))
        };
        Ok(SpankItem::Words(state.environment().into_iter().map(entry).collect()))
    }

    fn variable(&self, name: &str) -> Result<OsText, SpankError> {
        of_step()?.variable(name).cloned().ok_or(SpankError::NoVariable)
    }

    fn set_variable(
        &self,
        name: &str,
        value: Option<OsText>,
        overwrites: bool,
    ) -> Result<(), SpankError> {
        let mut state = of_step()?;
        if name.is_empty() || name.contains('=') {
            return Err(SpankError::BadArgument);
        } else if !overwrites && state.variable(name).is_some() {
            return Err(SpankError::VariableExists);
        }
        state.changes.insert(name.to_owned(), value);
        Ok(())
    }

    fn register_option(&self, option: SpankOption) -> Result<(), SpankError> {
        let mut state = state();
        if state.callback != Callback::Init {
            return Err(SpankError::BadArgument);
        }
        let plugin = state.plugin.clone();
        state.registered.push((plugin, option));
        Ok(())
    }

    fn find_option(&self, name: &str) -> Result<Option<OsText>, SpankError> {
        let state = state();
        if !state.callback.may_read_options() {
            return Err(SpankError::NotAvailable);
        }
        let variable = options::variable(&state.plugin, name);
        // A Prolog has it among its own variables.
        let of_hook =
            || std::env::var_os(format!("SPANK_{variable}")).map(|value| Some(OsText(value)));
        state.given.get(&variable).cloned().or_else(of_hook).ok_or(SpankError::Failed)
    }

    fn prepend(&self, words: Vec<OsText>) -> Result<(), SpankError> {
        let mut state = state();
        if !matches!(state.callback, Callback::TaskInitPrivileged | Callback::TaskInit) {
            return Err(SpankError::NoTask);
        }
        state.prepended.splice(..0, words);
        Ok(())
    }
}
