//! Each named user's password and databases.

use api::access::APPLICATION_USER;
use api::engine::Feature;
use api::{Reason, names};
use protocol::access::{Access, Login};

use crate::observe::Secret;
use crate::plan::Pass;
use crate::plan::access::users::{self, PASSWORD};
use crate::plan::shard::{ShardState, state_of};

/// The users that may use a database, and those that may use none. A user whose Secret is missing keeps its password.
pub fn logins(shard: &mut ShardState, pass: &mut Pass, before: &Access) -> (Vec<Login>, Vec<Login>) {
    let tablets = &shard.spec.tablets;
    let group = match shard.cluster() {
        Some(cluster) => format!("{}-{}", cluster.name, shard.group()),
        None => {
            let (shard_name, connection, retention) = (shard.subject.name(), shard.connection(), shard.retention());
            shard.access.user_problems =
                users::ensure_secrets(pass, &shard.owner, shard_name, tablets, &connection, retention);
            shard_name.into()
        }
    };
    let application = pass.get::<Secret>(&names::credentials(shard.owner.name())).and_then(|it| it.value("username"));
    let mut logins = Vec::new();
    for user in &tablets.users {
        if user.name == application.as_deref().unwrap_or(APPLICATION_USER) {
            let why = format!("user {}: that is the application's account; choose another name", user.name);
            shard.access.user_problems.push(Reason::AccessRejected.because(why));
            continue;
        }
        let stored = pass.get::<Secret>(&names::user(&group, &user.name)).and_then(|it| it.value(PASSWORD));
        let earlier = || Some(before.all_users().find(|login| login.name == user.name)?.password.clone());
        logins.extend(stored.or_else(earlier).map(|password| Login {
            name: user.name.clone(),
            password,
            rights: user.access,
            databases: tablets.databases_of(user),
            roles: user.in_roles.clone(),
        }));
    }
    note_confined_users(shard, pass);
    logins.into_iter().partition(|login| !login.databases.is_empty() || !shard.stored.confined.contains(&login.name))
}

/// A user that was once kept out of the application's database does not gain it when its own databases leave the spec.
fn note_confined_users(shard: &mut ShardState, pass: &mut Pass) {
    let tablets = &shard.spec.tablets;
    let parent = shard.record.parent.as_ref().and_then(|parent| state_of(pass, &parent.shard));
    let before = parent.map_or_else(|| shard.stored.confined.clone(), |parent| parent.confined);
    let confined = tablets.users.iter().filter(|user| match &tablets.databases_of(user)[..] {
        [] => user.databases.is_some() || before.contains(&user.name),
        // In the other engines, a database of that name is a prefix like any other.
        named => !shard.engine.has(Feature::Databases) || !named.contains(&tablets.database),
    });
    shard.stored.confined = confined.map(|user| user.name.clone()).collect();
}
