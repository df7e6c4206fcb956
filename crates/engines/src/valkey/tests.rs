//! The driver, with a real server.

use agent::driver::Driver;
use agent::driver::replicate::Replicate;
use agent::driver::work::Percent;
use agent::loopback::in_pod;
use agent::tablet::Outcome;
use protocol::access::Access;
use protocol::{KeyRange, MaintenanceTask, Quorum, Sharding, Trim};

use super::Valkey;

#[test]
fn a_follower_that_cannot_start_gives_up_its_data_only_if_that_is_damaged() {
    in_pod(&["valkey-server=9"], async |pod| {
        let follower = async |config: &[(&str, &str)]| {
            pod.mount("valkey", config, &Access::default());
            let mut tablet: Valkey = pod.driver().await;
            tablet.context.volume.prepare().unwrap();
            tablet.context.driver_inputs.leader = Some(("db-1".into(), None));
            tablet
        };
        let mut tablet = follower(&[]).await;
        tablet.initialize().await.unwrap();
        tablet.stop().await.unwrap();
        let log = tablet.context.volume.data().join("appendonlydir/appendonly.aof.1.incr.aof");
        drop(tablet);

        follower(&[("maxmemory-policy", "nonsense")]).await.start(false).await.unwrap_err();
        std::fs::write(log, "half a command\r\n").unwrap();
        assert!(matches!(follower(&[]).await.start(false).await, Ok(Outcome::NeedsReclone)));
    });
}

#[test]
fn a_trim_keeps_what_was_written_after_the_cut_over_and_frees_a_full_server() {
    in_pod(&["valkey-server=9"], async |pod| {
        pod.mount("valkey", &[], &Access::default());
        let mut tablet: Valkey = pod.driver().await;
        tablet.context.volume.prepare().unwrap();
        tablet.initialize().await.unwrap();
        let order = Trim { sharding: Sharding::default(), keep: "80-".parse().unwrap(), within: KeyRange::default() };
        for limit in ["0", "1"] {
            tablet.context.driver_inputs.trim = None;
            tablet.promote(1, &Quorum::default(), false).await.unwrap();
            tablet.command(&["MSET", "{1}copy", "old", "{1}written", "old", "{2}own", "old"]).await.unwrap();

            tablet.context.driver_inputs.trim = Some(order.clone());
            tablet.promote(2, &Quorum::default(), false).await.unwrap();
            tablet.command(&["MSET", "{1}written", "new", "{1}made", "new"]).await.unwrap();
            tablet.command(&["CONFIG", "SET", "maxmemory", limit]).await.unwrap();
            tablet.work_on(MaintenanceTask::Trim(order.clone()), Percent::default()).await.unwrap();

            let mut keys: Vec<String> = tablet.query(&["KEYS", "*"]).await.unwrap();
            keys.sort();
            assert_eq!(keys, ["{1}made", "{1}written", "{2}own"]);
        }
    });
}
