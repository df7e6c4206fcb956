//! Deletes the keys that a split's child has only as copies. A key of a sibling's that a client has written since the
//! cut-over is no copy, and stays.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use agent::driver::work::{Percent, throttled};
use agent::{During, Result};
use protocol::Trim;
use protocol::pod_layout::RUN_DIRECTORY;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, IntoConnectionInfo, ProtocolVersion, PushInfo, PushKind, RedisConnectionInfo};

use super::split::{Key, Scan, is_in};

/// A connection on which the server names each key that another has changed.
pub struct Tracking {
    connection: MultiplexedConnection,
    /// Only those that the trim would delete.
    changed: Arc<Mutex<HashSet<Key>>>,
}

fn is_siblings(order: &Trim, key: &[u8]) -> bool {
    !is_in(&order.keep, key) && is_in(&order.within, key)
}

impl Tracking {
    pub async fn begin(password: &str, order: Trim) -> Result<Self> {
        let changed = Arc::<Mutex<HashSet<Key>>>::default();
        let noted = changed.clone();
        let note = move |PushInfo { kind, data }| {
            let lists = data.into_iter().filter(|_| kind == PushKind::Invalidate);
            let keys = lists.flat_map(redis::from_redis_value::<Vec<Key>>).flatten();
            noted.lock().unwrap_or_else(PoisonError::into_inner).extend(keys.filter(|key| is_siblings(&order, key)));
            Ok::<_, ()>(())
        };
        let login = RedisConnectionInfo::default().set_password(password).set_protocol(ProtocolVersion::RESP3);
        let server = format!("unix://{RUN_DIRECTORY}/valkey.sock").into_connection_info().during("connecting")?;
        let client = redis::Client::open(server.set_redis_settings(login)).during("connecting")?;
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_push_sender(note);
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await.during("connecting")?;
        let track = redis::cmd("CLIENT").arg(&["TRACKING", "ON", "BCAST", "NOLOOP"]).clone();
        track.exec_async(&mut connection).await.during("CLIENT TRACKING")?;
        Ok(Self { connection, changed })
    }

    async fn unlink_unchanged(&mut self, mut keys: Vec<Key>) -> Result {
        while !keys.is_empty() {
            redis::cmd("WATCH").arg(&keys).exec_async(&mut self.connection).await.during("WATCH")?;
            // Changes from before `WATCH` may be named only after its reply.
            redis::cmd("PING").exec_async(&mut self.connection).await.during("PING")?;
            keys.retain(|key| !self.changed.lock().unwrap_or_else(PoisonError::into_inner).contains(key));
            if keys.is_empty() {
                return redis::cmd("UNWATCH").exec_async(&mut self.connection).await.during("UNWATCH");
            }
            let unlink = redis::pipe().unlink(&keys).clone();
            match unlink.clone().atomic().query_async(&mut self.connection).await {
                Ok(redis::Value::Nil) => {}
                // A full server queues no transaction, and takes no new data either.
                Err(error) if error.to_string().contains("OOM") => {
                    return unlink.exec_async(&mut self.connection).await.during("UNLINK");
                }
                unlinked => return unlinked.map(drop).during("UNLINK"),
            }
        }
        Ok(())
    }

    pub async fn trim(mut self, order: &Trim, percent: Percent) -> Result {
        let mut scan = Scan::begin(self.connection.clone(), percent).await?;
        loop {
            let batch = async {
                let Some((_, mut keys)) = scan.next().await? else { return Ok(false) };
                keys.retain(|key| is_siblings(order, key));
                self.unlink_unchanged(keys).await.map(|()| true)
            };
            if !throttled(batch).await? {
                return Ok(());
            }
        }
    }
}
