use std::fs;

use crate::conformance::described;
use crate::harness::*;

const CANARY: &str = "canary";

fn tablet_address(shard: &Shard, tablet: &str) -> String {
    text(shard.pod(tablet).at("/status/podIP")).into()
}

/// The certificate that a tablet shows, if it verifies against `bundle` under the leader Service's name.
pub fn handshake(shard: &Shard, tablet: &str, port: &str, bundle: &str) -> Result<String, String> {
    let file = format!("{}/{}.crt", sandbox_directory(), shard.ns.name);
    fs::write(&file, bundle).unwrap();
    let (server, name) =
        (format!("[{}]:{port}", tablet_address(shard, tablet)), format!("db-leader.{}.svc", shard.ns.name));
    let mut words = vec!["10", "openssl", "s_client", "-connect", &server, "-CAfile", &file, "-verify_hostname", &name];
    words.extend(["-verify_return_error", "-no-CApath", "-no-CAstore"]);
    match shard.engine {
        Engine::Postgres => words.extend(["-starttls", "postgres"]),
        Engine::Described(_) => words.extend(["-starttls", "mysql"]),
        Engine::Valkey | Engine::Etcd => {}
    }
    let output = run("timeout", &words, "")?;
    Ok(output.split("-----").nth(2).ok_or(output.clone())?.into())
}

/// What every tablet shows to a client that has the connection Secret.
#[track_caller]
pub fn served_certificate(shard: &Shard) -> String {
    let (port, bundle) = (shard.ns.secret("db-credentials", "tls-port"), shard.ns.secret("db-credentials", "ca.crt"));
    let shown: Vec<String> =
        shard.tablets().iter().map(|tablet| handshake(shard, tablet, &port, &bundle).unwrap()).collect();
    assert!(shown.iter().all(|certificate| *certificate == shown[0]));
    shown[0].clone()
}

/// Whether the leader takes the superuser's login from another tablet without TLS.
fn takes_plain_login(shard: &Shard) -> bool {
    let (host, password) = (tablet_address(shard, &shard.leader()), shard.ns.secret("db-admin", "password"));
    let line = match shard.engine {
        Engine::Postgres => format!("psql postgresql://postgres:{password}@{host}/app?sslmode=disable -c SELECT"),
        Engine::Valkey => format!("valkey-cli -e -h {host} --pass {password} ping"),
        Engine::Etcd => {
            format!("etcdctl --endpoints=http://{host}:2379 --user=root:{password} --dial-timeout=8s get a")
        }
        Engine::Described(_) => format!("mariadb --skip-ssl -h {host} -uroot -p{password} -e status"),
    };
    let follower = shard.followers().remove(0);
    shard.ns.try_kubectl(&["exec", &follower, "--"].into_iter().chain(line.split(' ')).collect::<Vec<_>>(), "").is_ok()
}

/// What can be read on the network while a new client logs in and writes, and followers copy that.
fn readable(shard: &Shard, writer: &Writer) -> Vec<&'static str> {
    let (capture, password) = (Capture::start(shard), shard.ns.secret("db-credentials", "password"));
    assert!(Writer::visit(shard, CANARY, writer) > 0);
    let admin = shard.ns.secret("db-admin", "password");
    let found = capture.finish(&[CANARY, &password, &admin, "/answer"]);
    let name = |text: &str| [CANARY, "/answer"].into_iter().find(|name| *name == text).unwrap_or("a password");
    found.into_iter().map(name).collect()
}

/// Waits for a change that `is_done` shows, while the writer's kubelet keeps its Secret fresh.
fn see_through(shard: &Shard, what: &str, is_done: impl Fn(&Object) -> bool) {
    // A stage of etcd's is a rollout, and a new authority waits two minutes for clients.
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(600);
    loop {
        Writer::read_secret_again(&shard.ns, "writer");
        let now = shard.get();
        if now.observed() && now.true_condition("Ready").is_some() && is_done(&now) {
            return println!("{what}");
        }
        assert!(std::time::Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
}

pub fn require_tls(shard: &Shard) {
    shard.change(json!({"tls": {"mode": "Required"}}));
    see_through(shard, "TLS is required", |shard| shard.text("/status/tls/mode") == Some("Required"));
}

fn goes_from_off_to_required(engine: Engine) -> (Shard, Writer) {
    let shard = Shard::start("tls", engine, json!({"tls": {"mode": "Off"}}));
    let (writer, pods) = (Writer::on(&shard), shard.pod_uids());
    let plain = readable(&shard, &writer);
    assert!(plain.contains(&CANARY) && plain.contains(&"/answer") && takes_plain_login(&shard), "{plain:?}");

    require_tls(&shard);
    writer.lost_nothing();
    served_certificate(&shard);
    assert_eq!(readable(&shard, &writer), [""; 0]);
    assert!(!takes_plain_login(&shard));
    assert_eq!(shard.pod_uids() == pods, matches!(engine, Engine::Postgres | Engine::Valkey));
    (shard, writer)
}

fn renews_changes_its_authority_and_goes_back(engine: Engine) {
    let (shard, writer) = goes_from_off_to_required(engine);
    let (pods, first, old_bundle) =
        (shard.pod_uids(), served_certificate(&shard), shard.ns.secret("db-credentials", "ca.crt"));
    let revision = |shard: &Shard| shard.pod("db-0").annotation("shardwright.io/access").map(String::from);
    let before = revision(&shard);
    shard.ns.annotate(Kind::Shard, Shard::NAME, "shardwright.io/renew-certificates", Some("1"));
    until("the renewal has begun", || revision(&shard) != before);
    see_through(&shard, "the certificates are renewed", |_| true);
    assert!(served_certificate(&shard) != first && shard.pod_uids() == pods);

    shard.ns.annotate(Kind::Shard, Shard::NAME, "shardwright.io/renew-authority", Some("1"));
    see_through(&shard, "the authority is new", |_| !shard.ns.secret("db-credentials", "ca.crt").contains(&old_bundle));
    writer.lost_nothing();
    let port = shard.ns.secret("db-credentials", "tls-port");
    assert!(handshake(&shard, &shard.leader(), &port, &old_bundle).is_err());
    assert_eq!(shard.pod_uids() == pods, engine != Engine::Etcd);
    assert_eq!(readable(&shard, &writer), [""; 0]);

    // A clone, a change of leader and a restart, all under the new authority.
    shard.change(json!({"replicas": 4}));
    shard.ready();
    shard.switch_to("db-3");
    shard.delete_pod("db-0");
    served_certificate(&shard);
    shard.change(json!({"tls": {"mode": "Off"}}));
    see_through(&shard, "TLS is off", |shard| shard.at("/status/tls").is_null());
    assert!(takes_plain_login(&shard));
    writer.lost_nothing();
}

#[test]
#[ignore = "make test-all runs it"]
fn postgres_goes_from_off_to_required_without_a_restart_and_then_shows_nothing_on_the_network() {
    goes_from_off_to_required(Engine::Postgres);
}

macro_rules! whole_life {
    ($($name:ident = $engine:expr),*) => {$(
        mod $name {
            use super::*;

            #[test]
            #[ignore = "make test-all runs it"]
            fn requires_tls_renews_changes_its_authority_and_goes_back_without_losing_a_write() {
                renews_changes_its_authority_and_goes_back($engine);
            }
        }
    )*};
}

whole_life!(postgres = Engine::Postgres, valkey = Engine::Valkey, etcd = Engine::Etcd, described = described());

/// Files under an RSA authority that OpenSSL makes once for a namespace.
fn issue(ns: &Namespace, names: &str, days: u32) {
    let at = format!("{}/{}", sandbox_directory(), ns.name);
    if !fs::exists(format!("{at}.ca")).unwrap() {
        sh(&format!(
            "openssl req -x509 -newkey rsa:2048 -nodes -days 900 -subj /CN=own -keyout {at}.ca-key -out {at}.ca"
        ));
    }
    sh(&format!(
        "openssl req -x509 -newkey rsa:2048 -nodes -days {days} -subj /CN=db -CA {at}.ca -CAkey {at}.ca-key
         -addext basicConstraints=CA:FALSE -addext subjectAltName={names} -keyout {at}.key -out {at}.pem"
    ));
    let file = |suffix: &str| fs::read_to_string(format!("{at}.{suffix}")).unwrap();
    let files = json!({"tls.crt": file("pem"), "tls.key": file("key"), "ca.crt": file("ca")});
    ns.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "own"}, "stringData": files}));
}

#[test]
#[ignore = "make test-all runs it"]
fn a_users_certificate_is_picked_up_when_renewed_and_one_for_the_wrong_name_is_told_and_not_used() {
    for engine in [Engine::Postgres, Engine::Valkey, Engine::Etcd] {
        let shard = Shard::apply("own", engine, json!({"tls": {"secretName": "own"}}));
        let names = format!("DNS:*.{0}.svc,DNS:*.db.{0}.svc", shard.ns.name);
        shard.says("Ready", "False", &["tls.secretName", "Secret own does not exist"]);
        issue(&shard.ns, &names, 90);
        shard.ready();
        let (writer, first, pods) = (Writer::on(&shard), served_certificate(&shard), shard.pod_uids());

        issue(&shard.ns, "DNS:elsewhere.example.com", 90);
        shard.says("CertificateValid", "False", &["is not for db-leader."]);
        shard.ns.expect("status shard/db", 0, &["CertificateUnusable", "tablets keep what they have"]);
        assert_eq!(served_certificate(&shard), first);

        issue(&shard.ns, &names, 91);
        shard.says("CertificateValid", "True", &[]);
        shard.ready();
        assert!(served_certificate(&shard) != first && shard.pod_uids() == pods);
        writer.lost_nothing();
    }
}

#[test]
fn workers_and_jobs_verify_the_server_and_another_clusters_certificate_is_refused() {
    let ns = Namespace::new("clusters");
    let mut group = Engine::Postgres.group("db", 1);
    (group["tls"], group["users"]) = (json!({"mode": "Required"}), json!([{"name": "analyst", "access": "ReadOnly"}]));
    let load = script(None, r#"psql "$SHARDWRIGHT_DB_URI" -c 'CREATE TABLE sales AS SELECT 7 AS total'"#);
    let reader = script(Some("postgres:18"), "exec sleep inf");
    let workers = json!({"name": "workers", "dependsOn": ["load"], "connectAs": {"db": "analyst"}, "template": reader});
    let spec = json!({"tablets": [group], "jobs": [{"name": "load", "template": load}], "exec": [workers]});
    ns.apply(&resource(Kind::Cluster, "shop", spec));
    ns.apply(&resource(Kind::Cluster, "bank", json!({"tablets": [group]})));
    ["shop", "bank"].iter().for_each(|cluster| drop(ns.ready(Kind::Cluster, cluster)));

    let worker = |line: &str| ns.try_kubectl(&["exec", "shop-workers-0", "--", "sh", "-c", line], "");
    let query = "SELECT current_user, total, ssl FROM sales, pg_stat_ssl WHERE pid = pg_backend_pid()";
    assert_eq!(worker(&format!(r#"psql "$SHARDWRIGHT_DB_URI" -Atc '{query}'"#)).unwrap(), "analyst|7|t");
    let refusal = worker(&format!("psql '{}' -c SELECT", ns.secret("bank-db-credentials", "uri"))).unwrap_err();
    assert!(refusal.contains("certificate verify failed"), "{refusal}");

    // An agent answers a caller with its own shard's certificate, and no other.
    let address = text(ns.get(Kind::Pod, "shop-db-0").at("/status/podIP")).to_owned();
    let call = |cluster: &str| {
        let access: Value = serde_json::from_str(&ns.secret(&format!("{cluster}-db.access"), "access.json")).unwrap();
        let file = format!("{}/{}-{cluster}.pem", sandbox_directory(), ns.name);
        fs::write(&file, ["key", "chain"].map(|part| text(&access["certificates"][part])).concat()).unwrap();
        run("curl", &["-fsSk", "--noproxy", "*", "--cert", &file, &format!("https://{address}:9190/answer")], "")
    };
    assert!(call("shop").unwrap().contains("shop-db-0"));
    assert!(call("bank").is_err() && http(&address, 9190, "/answer", None).is_none());
}
