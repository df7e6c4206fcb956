//! Accounts that somebody changes behind Shardwright's back, or renames in the Secret.

use crate::conformance::described;
use crate::harness::*;

fn client(shard: &Shard, tablet: &str, (user, password): (&str, &str), statement: &[&str]) -> Result<String, String> {
    let (variable, login, secret) =
        (format!("PGPASSWORD={password}"), format!("--user={user}:{password}"), format!("--password={password}"));
    let program: &[&str] = match shard.engine {
        Engine::Postgres => &["env", &variable, "psql", "-h", "127.0.0.1", "-U", user, "app", "-c"],
        Engine::Valkey => &["valkey-cli", "-e", "--user", user, "--pass", password],
        Engine::Etcd => &["etcdctl", TIME_TO_LOG_IN, &login],
        Engine::Described(_) => &["mariadb", "-h127.0.0.1", "-u", user, &secret, "app", "-e"],
    };
    shard.ns.try_kubectl(&[&["exec", "-i", tablet, "--"], program, statement].concat(), "other\n")
}

fn can_read(shard: &Shard, login: (&str, &str)) -> bool {
    let read: &[&str] = match shard.engine {
        Engine::Valkey | Engine::Etcd => &["get", "a"],
        _ => &["SELECT 1"],
    };
    client(shard, &shard.leader(), login, read).is_ok()
}

fn accounts_are_put_back_and_a_former_username_is_revoked(engine: Engine) {
    let shard = Shard::start("drift", engine, json!({"replicas": 2}));
    let [admin, password] = ["username", "password"].map(|key| shard.ns.secret("db-admin", key));
    let (admin, app) = ((admin.as_str(), password.as_str()), ("app", &*shard.ns.secret("db-credentials", "password")));
    for (user, _) in [app, admin] {
        let (alter, identify) = (
            format!("ALTER ROLE {user} PASSWORD 'other'"),
            format!("SET sql_log_bin = 0; ALTER USER {user} IDENTIFIED BY 'other'"),
        );
        let change: &[&str] = match engine {
            Engine::Postgres => &[&alter],
            Engine::Valkey => &["ACL", "SETUSER", user, "resetpass", ">other"],
            Engine::Etcd => &["user", "passwd", user, "--interactive=false"],
            Engine::Described(_) => &[&identify],
        };
        client(&shard, &shard.leader(), admin, change).unwrap();
        until("both accounts work again", || can_read(&shard, admin) && can_read(&shard, app));
    }
    shard.delete_pod(&shard.followers().remove(0));

    for (old, new) in [("app", "second"), ("second", "app")] {
        shard.ns.patch(Kind::Secret, "db-credentials", json!({"stringData": {"username": new}}));
        until("only the new name works", || can_read(&shard, (new, app.1)) && !can_read(&shard, (old, app.1)));
    }
    shard.ready();
}

#[test]
#[ignore = "make test-all runs it"]
fn postgres_puts_its_accounts_back_and_revokes_a_former_username() {
    accounts_are_put_back_and_a_former_username_is_revoked(Engine::Postgres);
}

#[test]
#[ignore = "make test-all runs it"]
fn the_other_engines_put_their_accounts_back_and_revoke_a_former_username() {
    [Engine::Valkey, Engine::Etcd, described()]
        .into_iter()
        .for_each(accounts_are_put_back_and_a_former_username_is_revoked);
}

#[test]
#[ignore = "make test-all runs it"]
fn valkeys_application_reads_settings_but_learns_no_password_that_gives_it_more() {
    let shard = Shard::start("config", Engine::Valkey, json!({"replicas": 2}));
    let app = ("app", &*shard.ns.secret("db-credentials", "password"));
    for tablet in shard.tablets() {
        let all = client(&shard, &tablet, app, &["CONFIG", "GET", "*", "masterauth"]).unwrap();
        assert!(all.contains("maxmemory") && !all.contains(&shard.ns.secret("db-admin", "password")));
        let shown = client(&shard, &tablet, app, &["CONFIG", "GET", "masterauth"]).unwrap();
        let replicator = ("shardwright-replication", shown.lines().last().unwrap());
        assert!(client(&shard, &tablet, replicator, &["PING"]).is_ok());
        assert!(client(&shard, &tablet, replicator, &["ACL", "LIST"]).is_err());
    }
}

#[test]
#[ignore = "make test-all runs it"]
fn an_etcd_user_that_was_added_without_its_role_gets_it() {
    let shard = Shard::start("grant", Engine::Etcd, json!({"replicas": 1}));
    let password = shard.ns.secret("db-credentials", "password");
    shard.etcdctl("db-0", &["user", "add", &format!("half:{password}")], "").unwrap();
    shard.ns.patch(Kind::Secret, "db-credentials", json!({"stringData": {"username": "half"}}));
    until("it can read", || can_read(&shard, ("half", &password)));
}
