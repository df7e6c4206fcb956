//! What the driver makes of a server that does not start.

use agent::driver::Driver;
use agent::loopback::in_pod;
use agent::tablet::Outcome;
use protocol::access::Access;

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
