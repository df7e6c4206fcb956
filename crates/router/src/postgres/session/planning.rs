//! Gets a statement its plan: from the cache, or by looking up what the planner asks for.

use std::sync::Arc;

use super::Session;
use super::transaction::{Block, Transaction};
use crate::postgres::Router;
use crate::postgres::error::{Report, Result, sqlstate};
use crate::postgres::plan::Plan;
use crate::postgres::plan::catalog::{Catalog, Function, Lookup, Missing, Relation};
use crate::postgres::plan::shape::Shape;
use crate::postgres::schema::{Generation, Planned, Planner};

/// Each round of lookups goes one view deeper.
const ROUNDS: usize = 100;

#[derive(Default)]
pub struct Planning {
    generation: Option<Arc<Generation>>,
    planner: Option<Arc<Planner>>,
}

impl Planning {
    /// For when names may mean something else in the session.
    pub fn reset(&mut self) {
        self.planner = None;
    }

    /// A transaction with an old snapshot sees old catalogs, which must not enter a later generation.
    pub fn generation(&mut self, router: &Router, transaction: &Transaction) -> &Arc<Generation> {
        if self.generation.take_if(|it| it.is_outdated() && !transaction.has_snapshot).is_some() {
            self.planner = None;
        }
        self.generation.get_or_insert_with(|| router.schemas.current())
    }
}

impl Session {
    pub(super) fn planner(&mut self) -> &Arc<Planner> {
        let (transaction, is_sharded) = (&self.transaction, self.layout.is_sharded());
        self.planning.generation(&self.router, transaction);
        let Planning { generation, planner } = &mut self.planning;
        planner.get_or_insert_with(|| {
            let sees_own_tables =
                transaction.changed_schema || self.held.iter().any(|held| held.pin.has_temporary_objects);
            match generation.as_ref().filter(|_| !(is_sharded && sees_own_tables)) {
                Some(generation) => {
                    generation.planner(&self.identity.login, is_sharded, transaction.settings(&self.settings))
                }
                None => Planner::new(is_sharded),
            }
        })
    }

    pub(super) async fn plan(&mut self, sql: &[u8]) -> Result<Planned> {
        let shape = Shape::of(sql);
        let plan = match shape.as_ref().and_then(|shape| self.planner().cached(shape)) {
            Some(plan) => plan,
            None => Box::pin(self.plan_anew(sql, shape.as_ref())).await?,
        };
        Ok(Planned { plan, literals: shape.map(|shape| shape.literals).unwrap_or_default() })
    }

    async fn plan_anew(&mut self, sql: &[u8], shape: Option<&Shape>) -> Result<Arc<Plan>> {
        let planner = self.planner().clone();
        let generation = self.planning.generation(&self.router, &self.transaction).clone();
        for _ in 0..ROUNDS {
            match planner.plan(&generation, sql, shape).await {
                Err(missing) => self.look_up(&planner, missing).await?,
                Ok(plan) => {
                    // What does not exist may be made at any moment.
                    planner.update(Catalog::forget_unknown);
                    return Ok(plan);
                }
            }
        }
        Err(Report::new(sqlstate::TOO_COMPLEX, format!("the statement's views are nested over {ROUNDS} deep")).into())
    }

    /// Runs `work` until the catalog has all that it asks for.
    pub(super) async fn with_catalog<T>(&mut self, work: impl Fn(&mut Lookup) -> T) -> Result<T> {
        let planner = self.planner().clone();
        loop {
            let catalog = planner.catalog();
            let mut lookup = Lookup { catalog: &catalog, missing: Missing::default() };
            let done = work(&mut lookup);
            if lookup.missing == Missing::default() {
                return Ok(done);
            }
            self.look_up(&planner, lookup.missing).await?;
        }
    }

    pub(super) async fn look_up(&mut self, planner: &Planner, missing: Missing) -> Result {
        self.check_not_failed()?;
        for name in missing.functions {
            let function = self.code(&name, "false").await?;
            planner.update(|catalog| catalog.add_function(name, function));
        }
        for name in missing.triggers {
            let triggers = self.code(&name, "true").await?;
            planner.update(|catalog| _ = catalog.triggers.insert(name, triggers));
        }
        if missing.defaults {
            let place = self.connection_for_lookups().await?;
            let defaults = self.held[place].lease.query(include_str!("../sql/defaults.sql"), &[]).await?.json()?;
            planner.update(|catalog| catalog.defaults = Some(defaults));
        }
        for name in missing.relations {
            let place = self.connection_for_lookups().await?;
            let relation = self.relation(place, &name).await?;
            planner.update(|catalog| catalog.add_relation(name, relation));
        }
        Ok(())
    }

    async fn code(&mut self, name: &str, is_table: &str) -> Result<Function> {
        let config = self.router.config.current();
        let (sql, values) = (include_str!("../sql/function.sql"), [name, &config.sharding, is_table]);
        if self.transaction.changed_schema && self.layout.is_sharded() {
            let place = self.connection_for_lookups().await?;
            return self.held[place].lease.query(sql, &values).await?.json();
        }
        // The router's own connection leaves a single shard's session untouched.
        self.router.config.query(&self.any_shard(), &self.identity.login.database, sql, &values).await?.json()
    }

    pub(super) async fn relation(&mut self, place: usize, name: &str) -> Result<Relation> {
        let config = self.router.config.current();
        self.held[place].lease.query(include_str!("../sql/relation.sql"), &[name, &config.sharding]).await?.json()
    }

    /// The session's own connection resolves names as its statements will. It joins no block for this.
    async fn connection_for_lookups(&mut self) -> Result<usize> {
        self.close_batch().await?;
        if self.transaction.block != Block::None && self.held.iter().any(|held| held.has_joined) {
            self.take_snapshot().await?;
            return self.enlist(&self.any_shard()).await;
        }
        self.hold(&self.any_shard()).await
    }
}
