//! What the router remembers of each database: catalogs, plans, and the shards' type OIDs. All of it is dropped when any
//! router of the group changes a schema, and every few seconds in case somebody else has.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use engines::postgres::split::RangeTrigger;

use super::config::Config;
use super::dial::Login;
use super::error::Result;
use super::plan::catalog::{Catalog, Missing};
use super::plan::gather::{self, Conditions, Described, Gather, Stop};
use super::plan::shape::Shape;
use super::plan::{self, Plan};
use super::server::{Settings, Types};
use super::wire::{Message, Oid};
use super::{Layout, Shard};
use crate::gate::Priority;
use crate::lock;

/// The most that cached plans take in all, roughly.
const SIZE_LIMIT: usize = 32 << 20;
/// What a plan takes beside its statement's text, roughly.
const PLAN_SIZE: usize = 512;
/// A longer statement is planned on a thread of its own, so that other clients need not wait.
const LONG_STATEMENT: usize = 32 << 10;
/// The settings that bear on what a statement means.
pub const PLANNED_SETTINGS: [&str; 8] = [
    "extra_float_digits",
    "idle_in_transaction_session_timeout",
    "search_path",
    "role",
    "session_authorization",
    "default_transaction_isolation",
    "client_encoding",
    "standard_conforming_strings",
];

#[derive(Default)]
pub struct Schemas {
    current: Mutex<Arc<Generation>>,
    changes: AtomicU64,
}

/// All that was learnt since the last change.
#[derive(Default)]
pub struct Generation {
    is_outdated: AtomicBool,
    size: AtomicUsize,
    planners: Mutex<HashMap<PlannerKey, Arc<Planner>>>,
    /// By database, and the shard's id.
    oids: Mutex<HashMap<(String, u64), Oids>>,
    /// By database.
    types: Mutex<HashMap<String, TypesByShard>>,
}

/// Each type's OID, by its name.
type Oids = Arc<HashMap<String, Oid>>;
type TypesByShard = HashMap<u64, Option<Arc<Types>>>;
type PlannerKey = (Arc<Login>, bool, [Option<String>; PLANNED_SETTINGS.len()]);

/// Plans statements for the sessions in which names mean the same.
pub struct Planner {
    pub id: u64,
    catalog: Mutex<Arc<Catalog>>,
    plans: Mutex<HashMap<Vec<u8>, Arc<Plan>>>,
    gatherings: Mutex<HashMap<GatheringKey, Arc<Gathering>>>,
}

/// A statement's text, the types that the client gave its parameters, and what else its plan depends on.
pub type GatheringKey = (Vec<u8>, Vec<Oid>, Conditions);

pub struct Gathering {
    pub gather: Gather,
    /// Of the client's parameters, and of those that follow them.
    pub types: Vec<Oid>,
    /// Of the rows of the client's own statement.
    pub description: Option<Message>,
}

/// A plan, and where one statement of its shape has its literals.
pub struct Planned {
    pub plan: Arc<Plan>,
    pub literals: Vec<Range<usize>>,
}

impl Schemas {
    pub fn current(&self) -> Arc<Generation> {
        let is_full = lock(&self.current).size.load(Relaxed) > SIZE_LIMIT;
        if is_full {
            self.forget();
        }
        lock(&self.current).clone()
    }

    pub fn forget(&self) {
        let before = std::mem::take(&mut *lock(&self.current));
        before.is_outdated.store(true, Relaxed);
        // Idle sessions still refer to these.
        for (_, planner) in lock(&before.planners).drain() {
            (*lock(&planner.plans), *lock(&planner.gatherings)) = Default::default();
            planner.update(|catalog| *catalog = Catalog::new(catalog.is_sharded));
        }
        (*lock(&before.oids), *lock(&before.types)) = Default::default();
    }

    pub fn note_change(&self) {
        self.changes.fetch_add(1, Relaxed);
        self.forget();
    }

    /// How often a router has seen the schema change.
    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }
}

impl Generation {
    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed) || self.size.load(Relaxed) > SIZE_LIMIT
    }

    pub fn planner(&self, login: &Arc<Login>, is_sharded: bool, settings: &Settings) -> Arc<Planner> {
        let key = (
            login.clone(),
            is_sharded,
            PLANNED_SETTINGS.map(|name| settings.get(name).filter(|_| is_sharded).cloned()),
        );
        let new = || {
            self.size.fetch_add(PLAN_SIZE, Relaxed);
            Planner::new(is_sharded)
        };
        lock(&self.planners).entry(key).or_insert_with(new).clone()
    }

    /// The outer `None` means that [`Generation::load_types`] has yet to run.
    pub fn types(&self, database: &str, shard: &Shard) -> Option<Option<Arc<Types>>> {
        lock(&self.types).get(database)?.get(&shard.id).cloned()
    }

    /// Also gives the shard's database what the router needs there.
    pub async fn load_types(
        &self,
        config: &Config,
        layout: &Layout,
        database: &str,
        shard: &Arc<Shard>,
    ) -> Result<Option<Arc<Types>>> {
        let own = self.oids(config, database, shard).await?;
        // Most databases have no types of their own, and need not wait for the first shard.
        let first = if own.is_empty() { own.clone() } else { self.oids(config, database, layout.first()).await? };
        let pairs = own.iter().filter_map(|(name, own)| Some((*own, *first.get(name).filter(|it| *it != own)?)));
        let types =
            Types { to_client: pairs.clone().collect(), to_server: pairs.map(|(own, first)| (first, own)).collect() };
        let types = (!types.to_client.is_empty()).then(|| Arc::new(types));
        lock(&self.types).entry(database.into()).or_default().insert(shard.id, types.clone());
        Ok(types)
    }

    async fn oids(&self, config: &Config, database: &str, shard: &Arc<Shard>) -> Result<Oids> {
        let key = (database.to_owned(), shard.id);
        if let Some(known) = lock(&self.oids).get(&key) {
            return Ok(known.clone());
        }
        let trigger = RangeTrigger::new(&config.current().given.sharding, &shard.range);
        let mut admin = config.admin(shard, database, Priority::Underway).await?;
        if shard.leader.is_none()
            && admin.query(include_str!("sql/is_installed.sql"), &[&trigger.body]).await?.text()? != "t"
        {
            admin.script(&format!("{}; {}", include_str!("sql/install.sql"), trigger.statements())).await?;
        }
        let oids: Oids = admin.query(include_str!("sql/types.sql"), &[]).await?.json()?;
        admin.release();
        lock(&self.oids).insert(key, oids.clone());
        Ok(oids)
    }
}

impl Planner {
    pub fn new(is_sharded: bool) -> Arc<Self> {
        let catalog = Mutex::new(Arc::new(Catalog::new(is_sharded)));
        Arc::new(Self { id: crate::next_id(), catalog, plans: Mutex::default(), gatherings: Mutex::default() })
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        lock(&self.catalog).clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut Catalog)) {
        change(Arc::make_mut(&mut lock(&self.catalog)));
    }

    pub fn cached(&self, shape: &Shape) -> Option<Arc<Plan>> {
        lock(&self.plans).get(&shape.text).cloned()
    }

    pub fn gathering(&self, key: &GatheringKey) -> Option<Arc<Gathering>> {
        lock(&self.gatherings).get(key).cloned()
    }

    pub fn keep(&self, generation: &Generation, key: GatheringKey, gathering: Gathering) -> Arc<Gathering> {
        let Gather { sources, statement } = &gathering.gather;
        let texts = sources.iter().map(|source| source.query.sql.len()).sum::<usize>() + statement.sql.len();
        let (size, gathering) = (key.0.len() + texts + 128 * gathering.types.len() + PLAN_SIZE, Arc::new(gathering));
        if size < SIZE_LIMIT / 64 {
            generation.size.fetch_add(size, Relaxed);
            lock(&self.gatherings).insert(key, gathering.clone());
        }
        gathering
    }

    pub async fn gather(&self, given: &str, described: &mut Described, conditions: Conditions) -> Result<Gather, Stop> {
        let catalog = self.catalog();
        // A statement is parsed and printed several times over.
        if given.len() < LONG_STATEMENT / 8 {
            return gather::plan(given, &catalog, described, conditions);
        }
        let (sql, known) = (given.to_owned(), std::mem::take(described));
        let (planned, known) =
            crate::off_thread(move || (gather::plan(&sql, &catalog, &known, conditions), known)).await;
        *described = known;
        planned
    }

    pub async fn plan(
        &self,
        generation: &Generation,
        sql: &[u8],
        shape: Option<&Shape>,
    ) -> std::result::Result<Arc<Plan>, Missing> {
        let (catalog, literals) = (self.catalog(), shape.map_or(&[][..], |shape| &shape.literals));
        let plan = if sql.len() < LONG_STATEMENT {
            plan::plan(sql, literals, &catalog)
        } else {
            let (sql, literals) = (sql.to_vec(), literals.to_vec());
            crate::off_thread(move || plan::plan(&sql, &literals, &catalog)).await
        };
        let plan = Arc::new(plan?);
        if let Some(shape) = shape.filter(|it| !plan.effects.depends_on_literals && it.text.len() < SIZE_LIMIT / 64) {
            generation.size.fetch_add(shape.text.len() + 64 * literals.len() + PLAN_SIZE, Relaxed);
            lock(&self.plans).insert(shape.text.clone(), plan.clone());
        }
        Ok(plan)
    }
}
