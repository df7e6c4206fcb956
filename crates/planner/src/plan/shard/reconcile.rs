//! One pass over a Shard: the order in which its state machines run.

use std::time::Duration;

use api::{
    object::{Kind, Object},
    reason::Reason,
    status::Component,
};
use protocol::{
    leadership::Leadership,
    record::{ORIGIN_KEY, RECORD_KEY, ShardRecord},
};

use super::{
    Changes, OPERATOR_KEY, Planner,
    leadership::{self, Record},
    stored,
    switchover::fail_requests,
};
use crate::{
    plan::{
        Pass,
        status::{Stall, Summary},
    },
    render::Owner,
};

pub fn plan<'w>(pass: &mut Pass<'w>, subject: &'w Object) -> Result<Summary, Stall> {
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
        record: Record::new(record),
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
        let before = ShardRecord::clone(&self.record);
        self.observe_tablets();
        if self.spec.stopped && !self.spec.paused {
            let (why, credentials) = (self.stop(), self.ensure_credentials());
            self.commit(&before);
            return self.summarise_stop(credentials, why);
        }
        self.start_again();
        if let Some((state, why)) = self.stop_for_restore() {
            let credentials = self.ensure_credentials();
            self.order_stores();
            self.commit(&before);
            let leadership = Component::explained(leadership::NAME, state, why);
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
        self.order_stores();

        self.ensure_supporting_objects();
        let cannot_shrink = self.ensure_tablets(credentials.component.is_ready(), &changes.turndowns.still_voting);
        changes.pooler = self.ensure_pooler();
        self.commit(&before);

        let summary = self.summarise(credentials, leadership, &changes);
        Summary { stall: changes.stall.or(cannot_shrink).or(summary.stall), deferred: self.defers_status(), ..summary }
    }

    fn lead(&mut self) -> Component {
        self.note_override();
        self.splitting = self.advance_transfers();
        if self.is_consensus() {
            self.rebuild_if_forced();
        }
        let obstacle = match self.record.leadership.clone() {
            _ if self.record.is_led_from_outside() => None,
            Leadership::Electing { .. } if self.record.is_cutting_over() => None,
            Leadership::Founding { founder } => {
                self.advance_bootstrap(founder);
                None
            }
            _ if self.is_consensus() => self.follow_engine(),
            Leadership::Led { leader, incarnation } => self.watch_leader(&leader, &incarnation),
            Leadership::Electing { previous, planned, .. }
                if self.outbid_reported_terms(previous.as_deref(), planned) =>
            {
                None
            }
            Leadership::Electing { previous, planned, .. } => match self.preferred_candidate() {
                Ok(preferred) => self.elect(previous.as_deref(), planned, preferred),
                Err(wait) => Some(wait),
            },
        };
        self.note_leader();
        self.note_version();
        self.assess_health();
        self.describe_leadership(obstacle)
    }

    fn order_stores(&mut self) {
        self.describe_store();
        self.record.edit().backups.origin = self.origin();
        self.note_other_shards();
        let restores = self.serve_restores();
        self.order_backups(restores);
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
        let mut entries =
            vec![(RECORD_KEY, protocol::json(self.record.seal(before))), (OPERATOR_KEY, protocol::json(&self.stored))];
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
}
