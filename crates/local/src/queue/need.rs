//! Models the resources that one job needs, and that all running jobs use together.
//!
//! The queue uses this model to plan ahead. It tracks amounts but not placement, so it may find room
//! where the node's allocator finds none. The allocator makes the final decision.

use std::collections::BTreeMap;
use std::fmt;

use jobfence_node::Supply;
use jobfence_types::config::Queue;
use jobfence_types::config::queue::Limits;
use jobfence_types::{
    Allocation, Bytes, CardOffer, CpuRequest, CpuShare, JobId, QueueAttributes, Request, ShareSize,
};

/// GPUs are counted in thousandths of a card.
const WHOLE_CARD: u64 = 1000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    User(String),
    Account(String),
    Qos(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Cpus,
    Memory,
    Gpus,
}

/// A limit other than the node's hardware: an array's task limit, a licence, or a user, account or QoS limit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pool {
    Array(JobId),
    Licence(String),
    Limit(Holder, Resource),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub pool: Pool,
    pub amount: u64,
    /// The pool's size.
    pub most: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Need {
    own_cpus: u32,
    /// The number of CPUs that must remain in the shared pool.
    shared_cpus: u32,
    names_cpus: bool,
    memory: u64,
    scratch: u64,
    gpu_count: u64,
    /// Each suitable card's index in the supply, and the thousandths of it that one requested GPU takes.
    /// For a running job, the cards that it holds.
    cards: Vec<(usize, u64)>,
    pub claims: Vec<Claim>,
}

impl Pool {
    /// Formats an amount with this pool's unit.
    pub fn amount(&self, amount: u64) -> String {
        let thousandths = amount as f64 / 1e3;
        match self {
            Self::Array(_) => format!("{amount} running tasks"),
            Self::Licence(name) => format!("{amount} {name} licences"),
            Self::Limit(_, Resource::Cpus) => format!("{thousandths} CPUs"),
            Self::Limit(_, Resource::Memory) => format!("{} of memory", Bytes(amount)),
            Self::Limit(_, Resource::Gpus) => format!("{thousandths} GPUs"),
        }
    }
}

/// Names the pool's owner, for messages.
impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Array(id) => write!(f, "the array {id}"),
            Self::Licence(_) => f.write_str("the node"),
            Self::Limit(Holder::User(name), _) => write!(f, "the user {name}"),
            Self::Limit(Holder::Account(name), _) => write!(f, "the account {name}"),
            Self::Limit(Holder::Qos(name), _) => write!(f, "the QoS {name}"),
        }
    }
}

fn part_of(whole: Bytes, part: Bytes) -> u64 {
    (part.0.saturating_mul(WHOLE_CARD) / whole.0.max(1)).clamp(1, WHOLE_CARD)
}

/// The thousandths of this card that one requested GPU takes. `None` if the card is unsuitable.
fn part_wanted(request: &Request, CardOffer { gpu, slices }: &CardOffer) -> Option<u64> {
    if let Some(slices) = slices {
        let fitting = slices.iter().filter(|it| request.fits_slice(gpu, &it.profile, it.memory));
        return fitting.map(|slice| part_of(gpu.memory_bytes, slice.memory)).min();
    }
    request.fits(gpu).then(|| {
        match (request.gpu_share.map(|it| it.size), request.gpu_memory_on(gpu)) {
            (Some(ShareSize::Fraction { parts, of }), Some(_)) => {
                part_of(Bytes(of.into()), Bytes(parts.into()))
            }
            (_, Some(bytes)) => part_of(gpu.usable_memory_bytes, bytes),
            _ => WHOLE_CARD,
        }
    })
}

impl Need {
    pub fn of(
        request: &Request,
        user: &str,
        attributes: &QueueAttributes,
        config: &Queue,
        supply: &Supply,
    ) -> Self {
        let share = request.cpu.share().unwrap_or(CpuShare::whole(1));
        let cpus = share.cpus_needed().next_multiple_of(supply.grain().0);
        let is_shared = matches!(request.cpu, CpuRequest::Share { .. });
        let parts = supply.cards.iter().map(|(card, _)| part_wanted(request, card));
        let cards: Vec<_> =
            parts.enumerate().filter_map(|(place, part)| Some((place, part?))).collect();
        let gpu_count = request.gpus.as_ref().map_or(0, |gpus| gpus.count.into());
        let least_part = cards.iter().map(|(_, part)| *part).min().unwrap_or(WHOLE_CARD);
        // Limits count the requested amounts, so that they do not depend on where the job is placed.
        let amounts = [share.thousandths(), request.memory_bytes.0, gpu_count * least_part];
        Self {
            own_cpus: if is_shared { 0 } else { cpus },
            shared_cpus: if is_shared { cpus } else { 0 },
            names_cpus: matches!(request.cpu, CpuRequest::Named { .. }),
            memory: request.memory_bytes.0,
            scratch: request.tmp_bytes.0,
            gpu_count,
            cards,
            claims: claims(amounts, user, attributes, config),
        }
    }

    /// Adjusts the need of a started job to its actual allocation.
    pub fn placed(self, request: &Request, got: &Allocation, supply: &Supply) -> Self {
        let part_held = |card: &CardOffer| {
            let slices = got.slices.iter().filter(|slice| slice.spot.gpu == card.gpu.uuid);
            let sliced = slices.map(|it| part_of(card.gpu.memory_bytes, it.memory_bytes)).sum();
            if sliced > 0 { sliced } else { part_wanted(request, card).unwrap_or(WHOLE_CARD) }
        };
        let cards = supply.cards.iter().map(|(card, _)| card).enumerate();
        let held = cards.filter(|(_, card)| got.gpus.iter().any(|gpu| gpu.uuid == card.gpu.uuid));
        let for_mps = request.gpu_share.filter(|_| got.mps).map_or(0, |it| it.mps_memory_bytes.0);
        Self {
            own_cpus: if got.exclusive { got.cpus.count() } else { 0 },
            memory: self.memory + for_mps,
            cards: held.map(|(place, card)| (place, part_held(card))).collect(),
            ..self
        }
    }

    /// Rounds GPU shares up to whole cards, since this model can misjudge whether a share fits.
    pub fn with_whole_cards(&self) -> Self {
        let cards = self.cards.iter().map(|(place, _)| (*place, WHOLE_CARD)).collect();
        Self { cards, ..self.clone() }
    }

    /// The CPUs and GPUs that a job holds, where part of a card counts as that part.
    pub fn held(&self, request: &Request) -> (f64, f64) {
        let quota = request.cpu.share().filter(|_| self.own_cpus == 0).map(CpuShare::as_f64);
        let thousandths: u64 = self.cards.iter().map(|(_, part)| part).sum();
        (quota.unwrap_or(self.own_cpus.into()), thousandths as f64 / WHOLE_CARD as f64)
    }

    /// The first claim that is larger than its whole pool.
    pub fn excess(&self) -> Option<&Claim> {
        self.claims.iter().find(|claim| claim.amount > claim.most)
    }
}

/// The pools that a job draws on. `amounts` are its CPUs, memory and GPUs.
fn claims(
    amounts: [u64; 3],
    user: &str,
    attributes: &QueueAttributes,
    config: &Queue,
) -> Vec<Claim> {
    let account = attributes.account.as_ref().and_then(|name| config.accounts.get_key_value(name));
    let qos = attributes.qos.as_ref().and_then(|name| config.qos.get_key_value(name));
    let holders = [
        Some((Holder::User(user.to_owned()), config.limits_of(user))),
        account.map(|(name, found)| (Holder::Account(name.clone()), found.limits())),
        qos.map(|(name, found)| (Holder::Qos(name.clone()), found.limits())),
    ];
    let mut claims = Vec::from_iter(attributes.array.map(|task| {
        let most = task.limit.map_or(u64::MAX, |limit| limit.get().into());
        Claim { pool: Pool::Array(task.job), amount: 1, most }
    }));
    for (name, count) in attributes.licenses.iter().flat_map(|licences| &licences.0) {
        let most = config.licenses.get(name).map_or(0, |total| (*total).into());
        claims.push(Claim { pool: Pool::Licence(name.clone()), amount: (*count).into(), most });
    }
    for (holder, Limits { cpus, mem, gpus }) in holders.into_iter().flatten() {
        let limits = [
            (Resource::Cpus, cpus.map(|count| CpuShare::whole(count).thousandths())),
            (Resource::Memory, mem.map(|bytes| bytes.0)),
            (Resource::Gpus, gpus.map(|count| u64::from(count) * WHOLE_CARD)),
        ];
        for ((resource, most), amount) in limits.into_iter().zip(amounts) {
            let claim = |most| Claim { pool: Pool::Limit(holder.clone(), resource), amount, most };
            claims.extend(most.filter(|_| amount > 0).map(claim));
        }
    }
    claims
}

/// A map of totals, which removes a key when its total returns to 0.
#[derive(Clone, Debug)]
struct Sums<K>(BTreeMap<K, u64>);

impl<K: Ord + Clone> Sums<K> {
    fn get(&self, key: &K) -> u64 {
        self.0.get(key).copied().unwrap_or_default()
    }

    fn change(&mut self, key: &K, amount: u64, how: fn(u64, u64) -> u64) {
        let sum = how(self.0.remove(key).unwrap_or_default(), amount);
        self.0.extend((sum > 0).then(|| (key.clone(), sum)));
    }
}

impl<K> Default for Sums<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Load {
    own_cpus: u64,
    /// How many jobs need each count of shared CPUs. Only the greatest count matters.
    sharers: Sums<u32>,
    memory: u64,
    scratch: u64,
    cards: Sums<usize>,
    pools: Sums<Pool>,
}

impl Load {
    pub fn add(&mut self, need: &Need) {
        self.change(need, u64::saturating_add);
    }

    pub fn remove(&mut self, need: &Need) {
        self.change(need, u64::saturating_sub);
    }

    fn change(&mut self, need: &Need, how: fn(u64, u64) -> u64) {
        self.own_cpus = how(self.own_cpus, need.own_cpus.into());
        self.memory = how(self.memory, need.memory);
        self.scratch = how(self.scratch, need.scratch);
        self.sharers.change(&need.shared_cpus, 1, how);
        need.cards.iter().for_each(|(place, part)| self.cards.change(place, *part, how));
        need.claims.iter().for_each(|claim| self.pools.change(&claim.pool, claim.amount, how));
    }

    pub fn used(&self, pool: &Pool) -> u64 {
        self.pools.get(pool)
    }

    pub fn admits(&self, claim: &Claim) -> bool {
        self.used(&claim.pool) + claim.amount <= claim.most
    }

    /// The need of a waiting job once it has taken the first cards that have room.
    pub fn place(&self, need: &Need, supply: &Supply) -> Need {
        let usable = need
            .cards
            .iter()
            .filter(|(place, _)| supply.cards.get(*place).is_some_and(|card| card.1));
        let spots = usable.flat_map(|&(place, part)| {
            (0..WHOLE_CARD.saturating_sub(self.cards.get(&place)) / part)
                .map(move |_| (place, part))
        });
        Need { cards: spots.zip(0..need.gpu_count).map(|(spot, _)| spot).collect(), ..need.clone() }
    }

    fn cpus_with(&self, needs: &[&Need]) -> u64 {
        let shared =
            needs.iter().map(|need| need.shared_cpus).chain(self.sharers.0.keys().last().copied());
        let own: u64 = needs.iter().map(|need| u64::from(need.own_cpus)).sum();
        self.own_cpus + own + u64::from(shared.max().unwrap_or_default())
    }

    /// How many of the requested GPUs fit on the cards that are in service.
    fn gpu_room(&self, need: &Need, supply: &Supply) -> u64 {
        let usable = need
            .cards
            .iter()
            .filter(|(place, _)| supply.cards.get(*place).is_some_and(|card| card.1));
        usable.map(|(place, part)| WHOLE_CARD.saturating_sub(self.cards.get(place)) / part).sum()
    }

    /// Whether the node has enough free resources. Pools are not checked.
    pub fn fits(&self, need: &Need, supply: &Supply) -> bool {
        self.cpus_with(&[need]) <= supply.cores.iter().sum::<u32>().into()
            && self.memory + need.memory <= supply.memory.0
            && (need.scratch == 0 || self.scratch + need.scratch <= supply.scratch.0)
            && self.gpu_room(need, supply) >= need.gpu_count
    }

    /// Whether `other` certainly takes no resource that `head` is short of, or would be short of afterwards.
    pub fn spares(&self, head: &Need, other: &Need, supply: &Supply) -> bool {
        let cpus = self.cpus_with(&[head, other]) + u64::from(supply.grain().1);
        let share_cards =
            other.cards.iter().any(|(place, _)| head.cards.iter().any(|own| own.0 == *place));
        let leaves = |claim: &Claim| {
            let wanted = head.claims.iter().find(|own| own.pool == claim.pool);
            wanted.is_none_or(|own| self.used(&own.pool) + own.amount + claim.amount <= own.most)
        };
        cpus <= supply.cores.iter().sum::<u32>().into()
            && !(head.names_cpus && other.own_cpus > 0)
            && self.memory + head.memory + other.memory <= supply.memory.0
            && (head.scratch.min(other.scratch) == 0
                || self.scratch + head.scratch + other.scratch <= supply.scratch.0)
            && (!share_cards
                || self.gpu_room(&head.with_whole_cards(), supply)
                    >= head.gpu_count + other.gpu_count)
            && other.claims.iter().all(leaves)
    }
}
