//! What the node believes about its GPUs, from the surveys so far.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::gpu::{Card, Survey};
use crate::job::Gpu;

/// A GPU is handed out only on a survey this recent.
const FRESH_FOR: Duration = Duration::from_secs(3);

pub struct Known {
    pub card: Card,
    /// Why the last survey did not show it.
    missing: Option<String>,
    released_at: Option<Instant>,
}

#[derive(Default)]
pub struct Inventory {
    /// By UUID. A card that goes missing stays, withheld.
    known: BTreeMap<String, Known>,
    /// Reasons by UUID, for the cards that have failed under a job.
    pub withdrawn: BTreeMap<String, String>,
    pub library: Option<PathBuf>,
    pub driver_version: Option<String>,
    pub problem: Option<String>,
    /// Whether a survey is under way, and is taking long.
    pub is_slow: bool,
    /// When the last survey began and ended.
    surveyed: Option<(Instant, Instant)>,
}

impl Inventory {
    pub fn update(&mut self, survey: Result<Survey, String>, began: Instant) {
        let (cards, problem) = match survey {
            Ok(survey) => {
                self.driver_version = Some(survey.driver_version);
                self.library = Some(survey.library);
                (survey.cards, Some(survey.failures.join("; ")).filter(|text| !text.is_empty()))
            }
            Err(problem) => (Vec::new(), Some(problem)),
        };
        for known in self.known.values_mut() {
            known.missing =
                Some(problem.clone().unwrap_or_else(|| "the driver no longer lists it".to_owned()));
        }
        for card in cards {
            let released_at = self.known.get(&card.gpu.uuid).and_then(|known| known.released_at);
            self.known.insert(card.gpu.uuid.clone(), Known { card, missing: None, released_at });
        }
        self.problem = problem;
        self.is_slow = false;
        self.surveyed = Some((began, Instant::now()));
    }

    pub fn release(&mut self, uuid: &str) {
        if let Some(known) = self.known.get_mut(uuid) {
            known.released_at = Some(Instant::now());
        }
    }

    pub fn has_been_surveyed(&self) -> bool {
        self.surveyed.is_some()
    }

    /// Whether the last survey is recent, and began after every GPU was given back.
    pub fn is_fresh(&self) -> bool {
        self.surveyed.is_some_and(|(began, ended)| {
            ended.elapsed() < FRESH_FOR
                && self.known.values().all(|known| known.released_at < Some(began))
        })
    }

    /// In the order of their device nodes.
    pub fn all(&self) -> Vec<&Known> {
        let mut all: Vec<&Known> = self.known.values().collect();
        all.sort_by_key(|known| known.card.gpu.minor);
        all
    }

    /// Why a GPU cannot be handed to a further job.
    pub fn obstacle(&self, known: &Known) -> Option<String> {
        // What the survey saw may have been the job that has ended since.
        let outdated = known.released_at > self.surveyed.map(|(began, _)| began);
        let withdrawn = self
            .withdrawn
            .get(&known.card.gpu.uuid)
            .map(|reason| format!("{reason}; `jobfence gpus --restore` puts it back"));
        withdrawn.or(known.missing.clone()).or_else(|| known.card.obstacle().filter(|_| !outdated))
    }

    /// The GPUs that a further job could have now, room permitting.
    pub fn usable(&self) -> Vec<Gpu> {
        let usable = self.all().into_iter().filter(|known| self.obstacle(known).is_none());
        usable.map(|known| known.card.gpu.clone()).collect()
    }
}
