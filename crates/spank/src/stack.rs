//! Loads a process's plugins, and calls them in order.

use anyhow::{Context as _, ensure};

use crate::callback::Callback;
use crate::items::{Job, Task};
use crate::options;
use crate::state::{Context, Environment, Host, state};
use jobfence_sys::SpankLibrary;
use jobfence_types::{OsText, Plugin};

/// The first and the last release of Slurm whose interface we know, as year and month.
const RELEASES: std::ops::RangeInclusive<[u8; 2]> = [24, 11]..=[26, 5];

/// Is told which plugin is about to run, and with `None` that it has returned, so that a crash or a hang has a name.
pub type Announce<'a> = &'a dyn Fn(Option<String>);

pub struct Stack(Vec<(Plugin, SpankLibrary)>);

impl Stack {
    pub fn new(context: Context, job: Option<Job>) -> Self {
        let mut state = state();
        (state.context, state.job) = (context, job);
        Self(Vec::new())
    }

    pub fn load(&mut self, plugin: &Plugin, announce: Announce) -> anyhow::Result<()> {
        announce(Some(format!("the {plugin}, as it was loaded,")));
        let loaded = SpankLibrary::load(plugin, &Host);
        announce(None);
        let library = loaded.with_context(|| format!("the {plugin} cannot be loaded"))?;
        let [year, month, _] = library.release;
        ensure!(
            RELEASES.contains(&[year, month]),
            "the {plugin} was built for Slurm {year}.{month:02}"
        );
        // As under slurmd, a plugin that is listed twice runs once.
        if self.0.iter().all(|(earlier, _)| earlier.path != plugin.path) {
            state()
                .registered
                .extend(library.options().into_iter().map(|it| (library.name.clone(), it)));
            self.0.push((plugin.clone(), library));
        }
        Ok(())
    }

    /// The names that the plugins give themselves.
    pub fn names(&self) -> Vec<&str> {
        self.0.iter().map(|(_, library)| &*library.name).collect()
    }

    pub fn has(&self, callback: Callback) -> bool {
        self.0.iter().any(|(_, library)| library.has(&callback.symbol()))
    }

    /// Stops at the first required plugin that returns an error.
    pub fn call(
        &self,
        callback: Callback,
        task: Option<Task>,
        announce: Announce,
    ) -> anyhow::Result<()> {
        let symbol = callback.symbol();
        state().callback = callback;
        state().task = task;
        for loaded in self.0.iter().filter(|(_, library)| library.has(&symbol)) {
            run(loaded, callback.name(), announce, || loaded.1.call(&symbol))?;
        }
        Ok(())
    }

    /// Calls back each option that the user gave, and removes the options' variables.
    pub fn take_options(&self, announce: Announce) -> anyhow::Result<()> {
        let (env, registered, options) = {
            let state = state();
            (
                state.environment(),
                state.registered.clone(),
                state.job.iter().flat_map(|job| job.step.options.clone()).collect::<Vec<_>>(),
            )
        };
        options::ensure_claimed(&options, &env, &self.names())?;
        let names = Vec::from_iter(
            registered.iter().map(|(plugin, option)| options::variable(plugin, &option.name)),
        );
        let mut given = Vec::from_iter(
            options.into_iter().map(|it| (options::variable(&it.plugin, &it.name), it.value)),
        );
        for name in &names {
            if let Some(value) =
                env.get(name).filter(|_| given.iter().all(|(known, _)| known != name))
            {
                given.push((name.clone(), Some(value.clone())));
            }
        }
        let variables =
            Vec::from_iter(env.into_iter().filter(|(name, _)| name.starts_with(options::PREFIX)));
        state().given = variables
            .iter()
            .map(|(name, value)| (name.clone(), Some(value.clone())))
            .chain(given.clone())
            .collect();
        for (name, value) in given {
            // A plugin may register an option in `srun` alone.
            let Some((plugin, option)) =
                names.iter().position(|it| *it == name).map(|at| &registered[at])
            else {
                continue;
            };
            for loaded in self.0.iter().filter(|(_, library)| library.name == *plugin) {
                run(loaded, &format!("the option --{}", option.name), announce, || {
                    option.call(value.as_ref())
                })?;
            }
        }
        state().changes.extend(variables.into_iter().map(|(name, _)| (name, None)));
        Ok(())
    }

    /// Sets the environment that plugins see. What they have changed so far stays on top of it.
    pub fn set_environment(&self, env: Environment) {
        state().env = env;
    }

    pub fn environment(&self) -> Environment {
        state().environment()
    }

    pub fn set_pids(&self, pids: Vec<Option<i32>>) {
        state().pids = pids;
    }

    /// The words that plugins have put before the task's command.
    pub fn prepended(&self) -> Vec<OsText> {
        state().prepended.clone()
    }
}

fn run(
    (plugin, library): &(Plugin, SpankLibrary),
    what: &str,
    announce: Announce,
    call: impl FnOnce() -> i32,
) -> anyhow::Result<()> {
    state().plugin.clone_from(&library.name);
    state().release = library.release;
    announce(Some(format!("the {plugin}, in {what},")));
    let code = call();
    announce(None);
    ensure!(
        code == 0 || !plugin.is_required,
        "the {plugin} has failed in {what}, with code {code}"
    );
    Ok(())
}
