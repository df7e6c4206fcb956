//! Plans for a Shard: leadership first, then credentials, voluntary disruptions, backups, and the objects that all of it needs.

mod access;
mod adoption;
mod backups;
mod credentials;
mod drain;
mod election;
mod growth;
mod import;
mod leadership;
mod leadership_status;
mod lock;
mod majority;
mod members;
mod moves;
mod objects;
mod pod_metadata;
mod pooler;
mod reload;
mod reports;
mod resize;
mod rollout;
mod services;
mod split;
mod standby;
mod status;
mod stop;
mod stored;
mod stranded;
mod switchover;
mod tablets;
mod turndown;
mod upgrade;
mod writable;

use std::{collections::BTreeMap, time::Duration};

use api::{
    engine::{Coordination, Description},
    object::{Kind, Object},
    parts::Retention,
    reason::{Explanation, Reason},
    shard::ShardSpec,
    status::Component,
};
use protocol::{
    leadership::Leadership,
    record::{ORIGIN_KEY, RECORD_KEY, ShardRecord},
};

pub use self::stored::OPERATOR_KEY;
pub(super) use self::{
    backups::{stored_ranges, wait_for_last_log},
    split::{comes_from_split, has_taken_over},
    stored::{mark_retired, record_of},
    switchover::fail_requests,
};
use self::{lock::Ticket, stored::OperatorState, tablets::Tablet, turndown::Turndowns};
use super::{
    Pass,
    status::{Stall, Summary},
};
use crate::render::{Owner, tablet::Blueprint};

pub struct Planner<'a, 'w> {
    pass: &'a mut Pass<'w>,
    subject: &'w Object,
    owner: Owner,
    /// The last spec that was valid.
    spec: &'a ShardSpec,
    engine: &'a Description,
    /// Digest of the outside inputs that restart the engine.
    restart: &'a str,
    record: ShardRecord,
    stored: OperatorState,
    tablets: Vec<Tablet<'w>>,
    access: access::Delivery,
    /// How its own split stands.
    splitting: Option<Explanation>,
    /// The major upgrade that the Shard's own spec asks for. `spec` keeps the old image until that is through.
    target: Option<upgrade::Target>,
}

/// What each tablet's pending change or drain waits for.
type Waits = BTreeMap<String, String>;

/// How the changes that the spec and annotations ask for stand.
#[derive(Default)]
struct Changes {
    ticket: Option<Ticket>,
    waits: Waits,
    turndowns: Turndowns,
    trim: Option<Component>,
    pooler: Option<Component>,
    shared_node: Option<Explanation>,
    stall: Option<Stall>,
}

pub(super) fn plan<'w>(pass: &mut Pass<'w>, subject: &'w Object) -> Result<Summary, Stall> {
    let stored::Loaded { spec, engine, record, stored, invalid, target } =
        stored::load(pass, subject).inspect_err(|stall| {
            fail_requests(
                pass,
                &Reason::ShardStalled.because(format!("{} is stalled: {}", subject.key(), stall.message)),
            )
        })?;
    let has_restart_request = !spec.restart_token.is_empty() || stored.restart.is_some();
    let request = has_restart_request.then_some((&spec.restart_token, &stored.restart));
    let restart = pass.restart_inputs(&spec.tablets.restart_on, request.as_ref());
    let planner = Planner {
        pass,
        subject,
        owner: Owner::of(subject),
        spec: &spec,
        engine: &engine,
        restart: &restart,
        record,
        stored,
        tablets: Vec::new(),
        access: Default::default(),
        splitting: None,
        target,
    };
    let summary = planner.run();
    Ok(Summary { stall: invalid.or(summary.stall), ..summary })
}

impl<'a> Planner<'a, '_> {
    fn run(mut self) -> Summary {
        let before = self.record.clone();
        self.observe_tablets();
        if self.spec.stopped && !self.spec.paused {
            let (why, credentials) = (self.stop(), self.ensure_credentials());
            self.commit(&before);
            return self.summarise_stop(credentials, why);
        }
        self.start_again();
        if let Some((state, why)) = self.stop_for_restore() {
            let credentials = self.ensure_credentials();
            self.order_backups();
            self.commit(&before);
            let leadership = Component::explained(leadership_status::NAME, state, why);
            return self.summarise(credentials, leadership, &Changes::default());
        }
        let leadership = self.lead();
        // First of all writes: kube-proxy takes in one change a second, and this one must not wait behind another.
        self.point_leader_service();
        let credentials = self.ensure_credentials();

        let switchover = self.serve_switchovers(&credentials);
        // In the pass that ends a conversion, new tablets would still get the old image.
        let has_old_image = self.target.is_some() && self.is_regrowing() && self.record.is_bootstrapping();
        let is_left_alone = self.spec.paused || self.record.was_split() || has_old_image;
        let mut changes = if is_left_alone { Changes::default() } else { self.make_changes() };
        changes.trim = self.advance_trim();
        changes.shared_node = self.shared_node();
        self.settle_lock(switchover.or(changes.ticket.take()));
        self.order_backups();

        self.ensure_supporting_objects();
        let cannot_shrink = self.ensure_tablets(credentials.component.is_ready(), &changes.turndowns.still_voting);
        changes.pooler = self.ensure_pooler();
        self.commit(&before);

        let summary = self.summarise(credentials, leadership, &changes);
        Summary { stall: changes.stall.or(cannot_shrink).or(summary.stall), deferred: self.defers_status(), ..summary }
    }

    /// Where several want the disruption lock in one pass, the first here gets it.
    fn make_changes(&mut self) -> Changes {
        self.serve_move();
        let stall = self.adopt_volume().err();
        if stall.is_none() {
            self.replace_stranded_tablets();
            self.resize_pools();
        }
        self.leave_cordoned_node();
        let (drain, drain_waits) = self.serve_drains();
        let (turndown, turndowns) = self.turn_down();
        let reload_waits = self.reload_settings();
        let (rollout, mut waits) = self.roll_out();
        waits.extend(drain_waits);
        waits.extend(reload_waits);
        Changes { ticket: drain.or(turndown).or(rollout), waits, turndowns, stall, ..Changes::default() }
    }

    fn commit(&mut self, before: &ShardRecord) {
        if self.record != *before {
            self.record.serial += 1;
        }
        let mut entries =
            vec![(RECORD_KEY, protocol::json(&self.record)), (OPERATOR_KEY, protocol::json(&self.stored))];
        entries.extend(self.pass.record_map().map(|map| (ORIGIN_KEY, map.uid().into())));
        self.pass.commit(&self.owner, self.retention(), &entries);
    }

    /// Whether another pass will follow in a moment, so that writing status now would only delay it: during a planned
    /// change of leader, and while a new shard makes its objects.
    fn defers_status(&mut self) -> bool {
        match self.record.leadership {
            Leadership::Electing { planned: Some(since), .. } => !self.pass.elapsed(since, Duration::from_secs(1)),
            Leadership::Founding { .. } => self.pass.created_kinds().any(|kind| kind != Kind::Event),
            Leadership::Electing { planned: None, .. } | Leadership::Led { .. } => false,
        }
    }

    fn is_consensus(&self) -> bool {
        self.engine.coordination == Coordination::Consensus
    }

    /// Credentials and the record last as long as any volume does.
    fn retention(&self) -> Retention {
        let retained = self.spec.tablets.all_pools().iter().any(|pool| pool.storage.when_deleted == Retention::Retain);
        if retained { Retention::Retain } else { Retention::Delete }
    }

    /// A pool that has left the spec falls back on the main pool's settings while its tablets are turned down.
    fn blueprint(&self, pool: &'_ str) -> Blueprint<'a> {
        let tablets = &self.spec.tablets;
        let pool =
            tablets.all_pools().into_iter().find(|other| other.name == pool).unwrap_or_else(|| tablets.main_pool());
        Blueprint { tablets, pool, defaults: &self.spec.pod_defaults, engine: self.engine, restart: self.restart }
    }
}
