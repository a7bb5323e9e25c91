//! Finds out which of the site's SPANK plugins load. Each is tried in a helper process, never in the daemon.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::helper;
use super::lock::lock;
use super::site::{Listed, Site};
use jobfence_node::{Gap, Severity};
use jobfence_spank::{Callback, Context, Stack};
use jobfence_types::{HookPlugins, Plugin};

pub const ROLE: &str = "spank-daemon";
const HELPER_TIMEOUT: Duration = Duration::from_secs(20);
/// How soon a required plugin that has failed is tried again. An optional one is not, since a launch would wait for that.
const RETRY: Duration = Duration::from_secs(4);

/// What a helper does once it has loaded its plugin.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Action {
    Nothing,
    Init,
    Exit,
}

#[derive(Clone, Serialize, Deserialize)]
struct Facts {
    name: String,
    has_prolog: bool,
    has_epilog: bool,
    has_exit: bool,
}

#[derive(Clone)]
struct Tried {
    listed: Listed,
    facts: Result<Facts, String>,
    at: Instant,
}

/// The site's plugins at one time.
#[derive(Clone, Default)]
pub struct Loaded {
    tried: Vec<Tried>,
    unreadable: Option<String>,
}

impl Loaded {
    fn working(&self) -> impl Iterator<Item = (&Plugin, &Facts)> {
        self.tried.iter().filter_map(|it| Some((&it.listed.plugin, it.facts.as_ref().ok()?)))
    }

    pub fn plugins(&self) -> Vec<Plugin> {
        self.working().map(|(plugin, _)| plugin.clone()).collect()
    }

    pub fn names(&self) -> Vec<&str> {
        self.working().map(|(_, facts)| &*facts.name).collect()
    }

    pub fn for_hooks(&self) -> HookPlugins {
        let with = |has: fn(&Facts) -> bool| {
            self.working().filter(|it| has(it.1)).map(|it| it.0.clone()).collect()
        };
        HookPlugins {
            prolog: with(|facts| facts.has_prolog),
            epilog: with(|facts| facts.has_epilog),
        }
    }

    pub fn gaps(&self) -> Vec<Gap> {
        let drain = |setting, consequence| Gap { setting, consequence, severity: Severity::Drain };
        let gap = |Tried { listed: Listed { plugin, .. }, facts, .. }: &Tried| {
            let why = facts.as_ref().err()?;
            Some(match plugin.is_required {
                true => drain(format!("required {plugin} ({why})"), "no job may run without it"),
                false => Gap {
                    setting: format!("optional {plugin} ({why})"),
                    consequence: "a job that uses its options is refused",
                    severity: Severity::Warning,
                },
            })
        };
        let unreadable =
            self.unreadable.clone().map(|why| drain(why, "it may list a required SPANK plugin"));
        unreadable.into_iter().chain(self.tried.iter().filter_map(gap)).collect()
    }

    /// Why no step may start.
    pub fn failure(&self) -> Option<String> {
        self.gaps().iter().find(|gap| gap.severity == Severity::Drain).map(Gap::to_string)
    }

    /// For `doctor`: loads each plugin, and calls none.
    pub async fn inspect(site: &Site) -> Self {
        Self::default().renew(site.plugstack.read(), Action::Nothing).await
    }

    /// Tries the plugins that are new or have changed, and those that are due again.
    async fn renew(&self, list: anyhow::Result<Vec<Listed>>, action: Action) -> Self {
        let mut new = Self {
            tried: Vec::new(),
            unreadable: list.as_ref().err().map(|error| format!("{error:#}")),
        };
        for listed in list.into_iter().flatten() {
            let is_current = |old: &&Tried| {
                old.listed == listed
                    && (old.facts.is_ok() || !listed.plugin.is_required || old.at.elapsed() < RETRY)
            };
            new.tried.push(match (self.tried.iter().find(is_current), listed.file.clone()) {
                (Some(old), _) => old.clone(),
                (None, Ok(_)) => {
                    Tried { facts: ask(&listed.plugin, action).await, listed, at: Instant::now() }
                }
                (None, Err(why)) => Tried { facts: Err(why), listed, at: Instant::now() },
            });
        }
        new
    }
}

pub struct Plugins {
    last: Mutex<Arc<Loaded>>,
    /// Held during a read, so that a file system that hangs blocks only one thread.
    reader: Arc<Semaphore>,
}

impl Plugins {
    pub fn new() -> Self {
        Self { last: Mutex::default(), reader: Arc::new(Semaphore::new(1)) }
    }

    pub fn last(&self) -> Arc<Loaded> {
        lock(&self.last).clone()
    }

    /// Reads `plugstack.conf` again, as slurmd does for each step. If that takes longer than `timeout`, the last result stays.
    pub async fn refresh(&self, site: &Site, timeout: Duration) -> Arc<Loaded> {
        let plugstack = site.plugstack.clone();
        let reading = async {
            let permit = self.reader.clone().acquire_owned().await.ok()?;
            tokio::task::spawn_blocking(move || (plugstack.read(), permit)).await.ok()
        };
        if let Ok(Some((list, _permit))) = tokio::time::timeout(timeout, reading).await {
            let (old, new) = (self.last().gaps(), self.last().renew(list, Action::Init).await);
            new.gaps()
                .iter()
                .filter(|gap| !old.contains(gap))
                .for_each(|gap| tracing::warn!("{gap}"));
            *lock(&self.last) = Arc::new(new);
        }
        self.last()
    }

    /// Calls `slurmd_exit`.
    pub async fn stop(&self) {
        let last = self.last();
        for (plugin, _) in Vec::from_iter(last.working().filter(|(_, facts)| facts.has_exit)) {
            if let Err(why) = ask(plugin, Action::Exit).await {
                tracing::warn!("{plugin}: {why}");
            }
        }
    }
}

async fn ask(plugin: &Plugin, action: Action) -> Result<Facts, String> {
    let ask = async {
        helper::ask(&[ROLE, &serde_json::to_string(&(plugin, action))?], HELPER_TIMEOUT).await
    };
    ask.await.map_err(|error: anyhow::Error| format!("{error:#}"))
}

/// Entry point of the helper process.
pub fn run_as_role(request: &str) -> anyhow::Result<()> {
    let ((plugin, action), mut stack): ((Plugin, _), _) =
        (serde_json::from_str(request)?, Stack::new(Context::Daemon, None));
    stack.load(&plugin, &drop)?;
    match action {
        Action::Nothing => {}
        Action::Init => stack.call(Callback::Init, None, &drop)?,
        Action::Exit => stack.call(Callback::SlurmdExit, None, &drop)?,
    }
    let [has_prolog, has_epilog, has_exit] =
        [Callback::JobProlog, Callback::JobEpilog, Callback::SlurmdExit].map(|it| stack.has(it));
    helper::answer(&Facts { name: stack.names().concat(), has_prolog, has_epilog, has_exit })
}
