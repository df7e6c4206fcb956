//! Backups, and every way back from them.

use crate::harness::*;

pub fn backs_up_and_restores(engine: Engine) {
    let shard = Shard::backed_up("backups", engine, json!({}));
    let ns = &shard.ns;
    shard.ready();
    let load = Writer::on(&shard);
    let before = Writer::visit(&shard, "before", &load);
    ns.succeeds(Kind::Backup, "first", json!({"shard": "db", "verify": true}));
    shard.when("shows the verified backup", |shard| shard.text("/status/backup/lastVerifiedAt").is_some());
    let after = Writer::visit(&shard, "after", &load);

    ns.succeeds(Kind::Restore, "back", json!({"shard": "db", "backup": "first"}));
    shard.ready();
    assert_eq!([load.stored("before"), load.stored("after")], [before, 0]);
    load.progresses();

    ns.succeeds(Kind::Restore, "undo", json!({"shard": "db", "undo": "back"}));
    shard.ready();
    assert_eq!([load.stored("before"), load.stored("after")], [before, after]);

    if !matches!(engine, Engine::Described(_)) {
        let moment = jiff::Timestamp::now();
        Writer::visit(&shard, "later", &load);
        // The moment has to come back although its leader is no longer the one that stores changes.
        shard.switch_to(&shard.followers().remove(0));
        let status = ns.request(Kind::Restore, "moment", json!({"shard": "db", "time": moment}));
        assert!(text(&status["message"]).contains(&format!("restored {moment:.3}")), "{status}");
        shard.ready();
        assert_eq!([load.stored("after"), load.stored("later")], [after, 0]);
    }

    shard.lose_every_volume();
    // The followers, too, have to have the restored data.
    shard.switch_to(&shard.followers().remove(0));
    assert_eq!([load.stored("before"), load.stored("after")], [before, after]);
    load.progresses();
}
