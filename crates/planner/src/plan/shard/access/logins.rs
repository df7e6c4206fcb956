//! Each named user's password and reach.

use api::{access::APPLICATION_USER, engine::Feature, names, reason::Reason};
use protocol::access::{Access, Login};

use crate::{
    observe::Secret,
    plan::{
        access::users::{self, PASSWORD},
        shard::{Planner, state_of},
    },
};

impl Planner<'_, '_> {
    /// The users that reach a database, and those that reach none. One whose Secret is away keeps the password that it had.
    pub fn logins(&mut self, before: &Access) -> (Vec<Login>, Vec<Login>) {
        let tablets = &self.spec.tablets;
        let group = match self.cluster() {
            Some(cluster) => format!("{}-{}", cluster.name, self.group()),
            None => {
                let (shard, connection, retention) = (self.subject.name(), self.connection(), self.retention());
                self.access.user_problems =
                    users::ensure_secrets(self.pass, &self.owner, shard, tablets, &connection, retention);
                shard.into()
            }
        };
        let application =
            self.pass.get::<Secret>(&names::credentials(self.owner.name())).and_then(|it| it.value("username"));
        let mut logins = Vec::new();
        for user in &tablets.users {
            if user.name == application.as_deref().unwrap_or(APPLICATION_USER) {
                let why = format!("user {}: that is the application's account; choose another name", user.name);
                self.access.user_problems.push(Reason::AccessRejected.because(why));
                continue;
            }
            let stored = self.pass.get::<Secret>(&names::user(&group, &user.name)).and_then(|it| it.value(PASSWORD));
            let earlier = || Some(before.all_users().find(|login| login.name == user.name)?.password.clone());
            logins.extend(stored.or_else(earlier).map(|password| Login {
                name: user.name.clone(),
                password,
                rights: user.access,
                databases: tablets.databases_of(user),
                roles: user.in_roles.clone(),
            }));
        }
        self.note_confined_users();
        logins.into_iter().partition(|login| !login.databases.is_empty() || !self.stored.confined.contains(&login.name))
    }

    /// A user that was once kept from the application's database does not gain it when its own leave the spec.
    fn note_confined_users(&mut self) {
        let tablets = &self.spec.tablets;
        let parent = self.record.parent.as_ref().and_then(|parent| state_of(self.pass, &parent.shard));
        let before = parent.map_or_else(|| self.stored.confined.clone(), |parent| parent.confined);
        let confined = tablets.users.iter().filter(|user| match &tablets.databases_of(user)[..] {
            [] => user.databases.is_some() || before.contains(&user.name),
            // In the other engines, a database of that name is a prefix like any other.
            named => !self.engine.has(Feature::Databases) || !named.contains(&tablets.database),
        });
        self.stored.confined = confined.map(|user| user.name.clone()).collect();
    }
}
