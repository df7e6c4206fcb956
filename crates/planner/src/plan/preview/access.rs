//! Changes in who can connect to a shard, and how. None of them shows in a pod.

use api::{Kind, Object, keys};
use protocol::access::{ACCESS_KEY, Access, Login};
use protocol::pooler::{POOLER_CONFIG_KEY, PoolerConfig};

use super::Effect;
use crate::observe::{Secret, Service, View};

/// What a write to a shard's access Secret, its pooler's configuration or a Service has changed.
pub(super) fn changes(before: &Object, after: &Object) -> Vec<Effect> {
    if after.kind == Kind::Service {
        let (old, new) = (Service::of(before).r#type, Service::of(after).r#type);
        return Vec::from_iter(
            (old != new).then(|| Effect::new("change service", after.name(), format!("{old} -> {new}"))),
        );
    }
    if let Some(shard) = after.label(keys::POOLER) {
        let settings =
            |secret| Secret::of(secret).decode::<PoolerConfig>(POOLER_CONFIG_KEY).map(|it| (it.mode, it.config));
        return Vec::from_iter((settings(before) != settings(after)).then(|| Effect::new("reload pooler", shard, "")));
    }
    let read = |secret| Secret::of(secret).decode::<Access>(ACCESS_KEY);
    match (after.kind, after.label(keys::SHARD), read(before), read(after)) {
        (Kind::Secret, Some(shard), Some(old), Some(new)) => {
            let all = [of_tls(&old, &new), of_databases(&old, &new), of_users(&old, &new), of_rules(&old, &new)];
            all.concat().into_iter().map(|(action, detail)| Effect::new(action, shard, detail)).collect()
        }
        _ => Vec::new(),
    }
}

type Changes = Vec<(&'static str, String)>;

fn of_tls(old: &Access, new: &Access) -> Changes {
    let mut changes = Changes::new();
    match (old.stage.accepts_tls(), new.stage.accepts_tls()) {
        (false, true) => changes.push(("turn on TLS", String::new())),
        (true, false) => changes.push(("turn off TLS", "clients that insist on it are cut off".into())),
        _ => {}
    }
    match (old.stage.accepts_plain_clients(), new.stage.accepts_plain_clients()) {
        (true, false) => changes.push(("require TLS", "plain connections are closed".into())),
        (false, true) => changes.push(("admit plain connections", String::new())),
        _ => {}
    }
    changes
}

fn of_databases(old: &Access, new: &Access) -> Changes {
    let changed = new.databases.iter().filter(|database| !old.databases.contains(database));
    changed
        .map(|database| {
            let was_listed = old.databases.iter().any(|earlier| earlier.name == database.name);
            (if was_listed { "change database" } else { "add database" }, database.name.clone())
        })
        .collect()
}

fn of_users(old: &Access, new: &Access) -> Changes {
    let mut changes = Changes::new();
    for user in new.all_users() {
        let now = reach(user, new);
        match old.all_users().find(|earlier| earlier.name == user.name) {
            None => changes.push(("add user", format!("{}: {now}", user.name))),
            Some(earlier) if reach(earlier, old) != now => {
                changes.push(("change user", format!("{}: {} -> {now}", user.name, reach(earlier, old))));
            }
            Some(earlier) if earlier.password != user.password => changes.push(("change password", user.name.clone())),
            Some(_) => {}
        }
    }
    for user in old.all_users().filter(|user| new.all_users().all(|kept| kept.name != user.name)) {
        changes.push(("remove user", format!("{}: its sessions end, and its data is kept", user.name)));
    }
    changes
}

fn reach(user: &Login, access: &Access) -> String {
    let databases = match &user.databases[..] {
        [] if access.users_without_databases.contains(user) => "no database".into(),
        [] => "all that the application reaches".into(),
        named => named.join(", "),
    };
    let roles = if user.roles.is_empty() { String::new() } else { format!(", in roles {}", user.roles.join(", ")) };
    format!("{:?} on {databases}{roles}", user.rights)
}

fn of_rules(old: &Access, new: &Access) -> Changes {
    if old.hba == new.hba {
        return Changes::new();
    }
    let detail = if new.hba.is_empty() {
        "everybody with a password is admitted"
    } else {
        "whoever they do not name cannot log in"
    };
    vec![("change host rules", detail.into())]
}
