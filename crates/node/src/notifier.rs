//! Tells controllers and event readers what has changed.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::{broadcast, watch};

use jobfence_types::{Event, JobId, Report};

pub struct Notifier {
    /// Notified whenever a waiting job may have become able to start.
    changed: watch::Sender<()>,
    pub events: broadcast::Sender<Event>,
    /// The id of each job whose report has changed.
    pub news: broadcast::Sender<JobId>,
    /// The jobs that have changed since the controller's last `update`. `None` before its first.
    pub touched: Option<BTreeSet<JobId>>,
    /// Final reports of the ended jobs in `touched`, which the journal may prune or lose before the next `update`.
    pub endings: BTreeMap<JobId, Report>,
    has_changed: bool,
}

impl Notifier {
    pub fn new(changed: watch::Sender<()>) -> Self {
        Self {
            changed,
            events: broadcast::channel(256).0,
            news: broadcast::channel(256).0,
            touched: None,
            endings: BTreeMap::new(),
            has_changed: false,
        }
    }

    pub fn job_changed(&mut self, id: JobId) {
        self.touched.iter_mut().for_each(|touched| touched.extend([id]));
        self.changed.send_replace(());
    }

    pub fn job_ended(&mut self, report: &Report) {
        if self.touched.is_some() {
            self.endings.insert(report.id, report.clone());
        }
    }

    /// Something other than a job has changed.
    pub fn node_changed(&mut self) {
        self.has_changed = true;
        self.changed.send_replace(());
    }

    /// Call when the controller has had its update. Returns whether the node had changed.
    pub fn reset(&mut self) -> bool {
        (self.touched, self.endings) = (Some(BTreeSet::new()), BTreeMap::new());
        std::mem::take(&mut self.has_changed)
    }
}
