//! TLS, users and databases, as far as the operator decides.

use std::time::Duration;

use age::secrecy::ExposeSecret;
use api::access::certificate;
use api::keys;
use protocol::Capability;
use protocol::access::{ACCESS_KEY, Access, Certificates, TlsStage};

use super::*;
use crate::plan::execute::{Execution, Failure};
use crate::render::certificate::{Authority, DAY};
use crate::render::secret::data;

const LEADER_HOST: &str = "shop-db-leader.test.svc";

impl Shop {
    fn access(&self) -> Access {
        serde_json::from_str(&self.get(Kind::Secret, "shop-db.access").secret(ACCESS_KEY).unwrap()).unwrap()
    }

    fn certificates(&self) -> Certificates {
        self.access().certificates.unwrap()
    }

    fn value(&self, secret: &str, key: &str) -> String {
        self.get(Kind::Secret, secret).secret(key).unwrap_or_default()
    }

    fn is_published(&self) -> bool {
        self.value("shop-db-credentials", "ca.crt").starts_with("-----BEGIN")
    }

    /// Changes the spec, while the agents do nothing.
    fn change(&mut self, group: Value) {
        let manifest = Self::manifest(group, json!({}));
        self.store.edit(manifest.key(), |body| body["spec"] = manifest.at("/spec").clone());
        self.wait(1);
    }

    /// Has some tablets report what the Secret has now.
    fn take_in(&mut self, tablets: &[&str]) {
        let revision = self.access().revision;
        for tablet in tablets {
            self.report(tablet, |report| report.status.access.revision = revision.clone());
        }
    }

    fn live(&mut self, time: Duration) {
        self.wait(time.as_secs());
        self.settle();
    }

    /// Whether a client that has `bundle` accepts the shard's certificate.
    fn is_trusted_by(&self, bundle: &str) -> bool {
        let Certificates { chain, key, .. } = self.certificates();
        certificate::adopt(&chain, &key, bundle, &[LEADER_HOST.into()], self.store.world.now).is_ok()
    }

    fn put_own_certificate(&mut self, authority: &Authority, names: &[&str]) -> String {
        let names = names.iter().map(ToString::to_string).collect();
        let issued = authority.issue("own", names, b"seed", self.store.world.now).unwrap();
        let files = json!({"tls.crt": data(&issued.chain), "tls.key": data(&issued.key), "ca.crt": data(&authority.certificate)});
        self.store.patch(Kind::Secret.key("own"), &json!({"data": files}));
        issued.chain
    }
}

const ALL: [&str; 3] = ["shop-db-0", "shop-db-1", "shop-db-2"];

fn valkey(mode: Value) -> Value {
    json!({"engine": "valkey", "tls": {"mode": mode}})
}

#[test]
fn the_tablets_of_a_new_shard_demand_each_others_certificate_unless_the_spec_has_its_own_way() {
    for (group, stage) in [
        (json!({}), TlsStage::Optional),
        (json!({"engine": "etcd"}), TlsStage::Optional),
        (json!({"engine": "valkey"}), TlsStage::Optional),
        (json!({"tls": {"mode": false}}), TlsStage::Off),
        (json!({"config": {"ssl": "on"}}), TlsStage::Off),
    ] {
        let shop = Shop::new(group, json!({}));
        shop.says("Ready", &["True"]);
        assert_eq!(shop.access().stage, stage);
        assert_eq!(shop.is_published(), stage != TlsStage::Off);
    }
}

#[test]
fn tls_moves_on_only_when_every_tablet_has_and_clients_are_told_before_plain_is_refused() {
    let mut shop = Shop::new(valkey("Off".into()), json!({}));
    shop.change(valkey("Required".into()));
    for (stage, uri) in
        [(TlsStage::Accepting, "redis://"), (TlsStage::Dialing, "rediss://"), (TlsStage::Required, "rediss://")]
    {
        shop.take_in(&ALL[..2]);
        assert_eq!(shop.access().stage, stage);
        assert!(shop.value("shop-db-credentials", "uri").starts_with(uri));
        shop.says("Ready", &["False", "waiting for shop-db-2"]);
        shop.take_in(&ALL[2..]);
    }
    shop.says("Ready", &["True"]);
    assert_eq!(shop.value("shop-db-credentials", "port"), "6380");
    assert!(shop.get(Kind::ConfigMap, "shop-db-shards").body.to_string().contains("6380"));

    shop.apply(valkey("Off".into()), json!({}));
    assert!(shop.access() == Access::default() && !shop.is_published());
    assert!(shop.value("shop-db-credentials", "uri").starts_with("redis://"));
}

#[test]
fn a_step_that_a_tablet_cannot_take_is_named_and_can_be_taken_back() {
    let mut shop = Shop::new(valkey("Off".into()), json!({}));
    shop.change(valkey("Required".into()));
    shop.report("shop-db-0", |report| report.status.access.obstacle = Some("no TLS in this build".into()));
    shop.says("Ready", &["False", "shop-db-0", "no TLS in this build"]);
    shop.change(valkey("Off".into()));
    assert_eq!(shop.access().stage, TlsStage::Off);
}

#[test]
fn an_older_agent_holds_tls_up_visibly_and_gets_no_rule_that_could_lock_it_out() {
    let mut shop = Shop::new(json!({"tls": {"mode": "Off"}}), json!({}));
    shop.report("shop-db-1", |report| report.status = Default::default());
    shop.change(json!({"tls": {}, "hba": ["host all all all reject"]}));
    shop.take_in(&["shop-db-0", "shop-db-2"]);
    shop.says("Ready", &["False", "shop-db-1", "restart the tablets"]);
    shop.says("AccessApplied", &["False", "shop-db-1"]);
    assert!(shop.access().stage == TlsStage::Accepting && shop.access().hba.is_empty());

    shop.annotate(Kind::Cluster, "shop", keys::RESTART, "now");
    shop.settle();
    assert!(shop.access().stage == TlsStage::Required && shop.access().hba.len() == 1);
}

#[test]
fn a_client_that_reads_its_secret_once_a_week_trusts_the_shard_for_twelve_years() {
    let mut shop = Shop::new(json!({"replicas": 1}), json!({}));
    let first = shop.value("shop-db-credentials", "ca.crt");
    for _ in 0..12 * 52 {
        let bundle = shop.value("shop-db-credentials", "ca.crt");
        shop.live(DAY * 7);
        assert!(shop.is_trusted_by(&bundle), "at {}", shop.store.world.now);
        shop.says("CertificateValid", &["True"]);
    }
    assert!(!shop.is_trusted_by(&first) && shop.certificates().authorities.len() == 1);
}

#[test]
fn a_new_authority_signs_only_once_tablets_and_clients_can_know_it_and_the_old_goes_last() {
    let mut shop = Shop::new(json!({"tls": {}, "users": [{"name": "reader"}]}), json!({}));
    let old = shop.value("shop-db-credentials", "ca.crt");
    shop.annotate(Kind::Cluster, "shop", keys::RENEW_AUTHORITY, "now");
    shop.wait(1);
    let both = shop.value("shop-db-user-reader", "ca.crt");
    assert_eq!(certificate::split(&both).unwrap().len(), 2);
    shop.take_in(&ALL[..2]);
    shop.wait(3600);
    assert!(shop.is_trusted_by(&old), "one tablet does not know the new authority");
    shop.take_in(&ALL[2..]);
    assert!(!shop.is_trusted_by(&old) && shop.is_trusted_by(&both));
    assert_eq!(shop.certificates().authorities.len(), 2, "tablets still show the old certificate");
    shop.take_in(&ALL);
    assert_eq!(shop.value("shop-db-user-reader", "ca.crt"), shop.value("shop.cluster-authority", "ca.crt"));

    shop.annotate(Kind::Cluster, "shop", keys::RENEW_AUTHORITY, "again");
    let current = shop.value("shop-db-credentials", "ca.crt");
    shop.live(Duration::from_secs(1));
    shop.live(Duration::from_secs(100));
    assert!(shop.is_trusted_by(&current));
    shop.says("Ready", &["False", "two minutes"]);
}

#[test]
fn a_users_certificate_is_followed_and_one_that_is_wrong_or_near_its_end_is_told() {
    let (mut shop, group) = (Shop::empty(), json!({"tls": {"secretName": "own"}}));
    let (authority, names) = (Authority::new(b"own", shop.store.world.now).unwrap(), ["*.test.svc"]);
    shop.apply(group.clone(), json!({}));
    shop.says("Ready", &["False", "Secret own does not exist"]);
    assert!(shop.store.get(Kind::Pod, "shop-db-0").is_none());

    let first = shop.put_own_certificate(&authority, &names);
    shop.live(DAY);
    shop.says("Ready", &["True"]);
    shop.put_own_certificate(&authority, &["elsewhere.example.com"]);
    shop.live(DAY);
    shop.says("CertificateValid", &["False", "tls.secretName", "is not for", LEADER_HOST]);
    shop.says("Stalled", &["True"]);
    assert_eq!(shop.certificates().chain, first);

    let renewed = shop.put_own_certificate(&authority, &names);
    shop.live(DAY * 70);
    assert_eq!(shop.certificates().chain, renewed);
    shop.says("CertificateValid", &["True"]);
    shop.live(DAY * 10);
    shop.says("CertificateValid", &["False", "CertificateExpiring", "expires at"]);
    shop.says("Ready", &["True"]);
}

#[test]
fn a_users_new_authority_waits_while_a_paused_cluster_tells_its_pods_nothing() {
    let (mut shop, group) = (Shop::empty(), json!({"tls": {"secretName": "own"}}));
    let [old, new] = [b"old", b"new"].map(|seed| Authority::new(seed, shop.store.world.now).unwrap());
    shop.put_own_certificate(&old, &["*.test.svc"]);
    shop.apply(group.clone(), json!({}));
    shop.apply(group.clone(), json!({"paused": true}));
    shop.put_own_certificate(&new, &["*.test.svc"]);
    for _ in 0..3 {
        shop.live(Duration::from_secs(100));
        shop.take_in(&ALL);
        assert!(shop.is_trusted_by(&shop.value("shop-db.credentials", "ca.crt")));
    }
    shop.apply(group, json!({}));
    shop.live(Duration::from_secs(10));
    assert!(shop.is_trusted_by(&old.certificate));
    shop.live(Duration::from_secs(120));
    assert!(shop.is_trusted_by(&new.certificate));
}

#[test]
fn tls_can_be_turned_off_after_every_certificate_was_lost() {
    let mut shop = Shop::empty();
    shop.put_own_certificate(&Authority::new(b"own", shop.store.world.now).unwrap(), &["*.test.svc"]);
    shop.apply(json!({"tls": {"secretName": "own"}}), json!({}));
    for name in ["own", "shop-db.access"] {
        shop.store.remove(&Kind::Secret.key(name));
    }
    shop.apply(json!({"tls": {"mode": "Off"}}), json!({}));
    assert_eq!(shop.access().stage, TlsStage::Off);
    shop.says("Ready", &["True"]);
}

#[test]
fn another_mode_waits_for_approval_together_with_the_pods_that_have_to_follow_it() {
    let rest =
        json!({"exec": [{"name": "workers", "dependsOn": ["db"], "template": pod()}], "update": {"policy": "Manual"}});
    let mut shop = Shop::new(valkey("Off".into()), rest.clone());
    for (mode, before, after) in
        [("Required", TlsStage::Off, TlsStage::Required), ("Off", TlsStage::Required, TlsStage::Off)]
    {
        shop.apply(valkey(mode.into()), rest.clone());
        assert_eq!(shop.access().stage, before);
        let revision = shop.get(Kind::Cluster, "shop").text("/status/revision").unwrap().to_owned();
        shop.annotate(Kind::Cluster, "shop", keys::APPROVE, &revision);
        shop.settle();
        assert_eq!(shop.access().stage, after);
        shop.says("Ready", &["True"]);
    }
}

#[test]
fn a_user_has_one_password_on_every_shard_and_a_bad_one_keeps_nothing_else_from_starting() {
    let users = json!([{"name": "Billing_Team"}, {"name": "late", "secretName": "missing"}, {"name": "app"}]);
    let databases = json!([{"name": "billing", "owner": "Billing_Team"}]);
    let workers = json!({"exec": [{"name": "workers", "dependsOn": ["db"], "template": pod()}]});
    let mut shop =
        Shop::new(json!({"shards": 2, "replicas": 1, "users": users, "databases": databases}), workers.clone());
    shop.says("Stalled", &["True", "user late", "Secret missing does not exist"]);
    assert!(shop.store.get(Kind::StatefulSet, "shop-workers").is_some());
    let password = shop.value("shop-db-user-billing-team", "password");
    assert_eq!(shop.value("shop-db-user-billing-team", "database"), "billing");
    for shard in ["shop-db-x-80", "shop-db-80-x"] {
        let access: Access = serde_json::from_str(&shop.value(&format!("{shard}.access"), ACCESS_KEY)).unwrap();
        assert!(matches!(&access.users[..], [user] if user.password == password && user.databases == ["billing"]));
    }

    shop.apply(json!({"shards": 2, "replicas": 1}), workers);
    shop.says("Ready", &["True"]);
    assert!(shop.store.get(Kind::Secret, "shop-db-user-billing-team").is_none());
}

#[test]
fn pods_with_a_named_user_get_no_other_account_verify_the_server_and_roll_with_its_password() {
    let part = |name| json!([{"name": name, "dependsOn": ["db"], "connectAs": {"db": "reader"}, "template": pod()}]);
    let mut shop = Shop::new(
        json!({"tls": {}, "users": [{"name": "reader"}]}),
        json!({"exec": part("workers"), "jobs": part("report")}),
    );
    let workers = |shop: &Shop| shop.get(Kind::StatefulSet, "shop-workers").at("/spec/template").to_string();
    let job = shop.store.of_kind(Kind::Job).next().unwrap().at("/spec/template").to_string();
    for template in [workers(&shop), job] {
        assert!(
            ["shop-db-user-reader", "tls-uri", "db/ca.crt"].iter().all(|word| template.contains(word)),
            "{template}"
        );
        assert!(
            ["shop-db-credentials", "shop-db-admin", "credentials.json"].iter().all(|word| !template.contains(word))
        );
    }
    assert!(
        shop.value("shop-db-user-reader", "uri")
            .ends_with("sslmode=verify-full&sslrootcert=/var/run/shardwright/db/ca.crt")
    );
    assert!(shop.is_trusted_by(&shop.value("shop-db.credentials", "ca.crt")));

    let before = workers(&shop);
    shop.store.patch(Kind::Secret.key("shop-db-user-reader"), &json!({"data": {"password": data("new")}}));
    shop.settle();
    assert!(workers(&shop) != before && shop.access().users[0].password == "new");
}

#[test]
fn the_leader_service_follows_the_leader_although_its_type_is_refused() {
    let service = json!({"type": "LoadBalancer", "annotations": {"name": "{service}.example.com"}, "loadBalancerSourceRanges": ["10.0.0.0/8"]});
    let mut shop = Shop::new(json!({"service": service}), json!({}));
    for name in ["shop-db-leader", "shop-db-replicas"] {
        let service = shop.get(Kind::Service, name);
        assert_eq!(
            (service.text("/spec/type"), service.list("/spec/loadBalancerSourceRanges").len()),
            (Some("LoadBalancer"), 1)
        );
        assert_eq!(service.annotation("name").unwrap(), format!("{name}.example.com"));
    }
    let key = Kind::Service.key("shop-db-leader");
    shop.store.patch(key.clone(), &json!({"spec": {"type": "ClusterIP", "selector": {keys::TABLET: "earlier"}}}));
    let step = shop.store.plan(&Kind::Shard.key(SHARD)).steps.into_iter().find(|step| step.key() == key).unwrap();
    assert!(
        matches!(step, crate::plan::Step::Patch { patch, .. } if patch["spec"] == json!({"selector": {keys::TABLET: "shop-db-0"}}))
    );
}

#[test]
fn a_preview_tells_who_gains_and_who_loses_access() {
    let users = json!([{"name": "billing"}, {"name": "gone"}]);
    let mut shop = Shop::new(json!({"users": users, "databases": [{"name": "bills", "owner": "billing"}]}), json!({}));
    let group = json!({
        "tls": {}, "users": [{"name": "billing"}, {"name": "new", "access": "ReadOnly", "databases": ["sales"]}],
        "databases": [{"name": "sales"}], "hba": ["host all new all scram-sha-256"], "service": {"type": "NodePort"},
    });
    let steps = crate::plan::preview::preview(&mut shop.store, &[Shop::manifest(group, json!({}))]).steps;
    let steps: Vec<String> = steps.iter().map(|it| format!("{} {} {}", it.action, it.object, it.detail)).collect();
    for expected in [
        "require TLS shop-db",
        "add database shop-db sales",
        "change user shop-db billing: ReadWrite on bills -> ReadWrite on no database",
        "add user shop-db new: ReadOnly on sales",
        "remove user shop-db gone",
        "change host rules shop-db",
        "change service shop-db-leader ClusterIP -> NodePort",
    ] {
        assert_eq!(steps.iter().filter(|step| step.starts_with(expected)).count(), 1, "{expected} in {steps:#?}");
    }
}

#[test]
fn mistakes_in_access_name_their_field() {
    for (group, words) in [
        (json!({"tls": {"mode": "On"}}), "tls.mode: use Off, Optional or Required"),
        (json!({"tls": {}, "config": {"ssl_cert_file": "a"}}), "tls: config sets up TLS too"),
        (json!({"tls": {"dnsNames": ["db:5432"]}}), "tls.dnsNames[0]"),
        (json!({"users": [{"name": "postgres"}]}), "users[0].name: postgres is reserved"),
        (json!({"users": [{"name": "a_b"}, {"name": "A-b"}]}), "users[1].name"),
        (json!({"databases": [{"name": "a", "owner": "nobody"}]}), "databases[0].owner: nobody is not in users"),
        (json!({"users": [{"name": "a", "databases": ["biling"]}]}), "users[0].databases[0]: biling is not in"),
        (json!({"hba": ["local all all all reject"]}), "hba[0]"),
        (json!({"hba": ["host all all all reject\nlocal all all reject"]}), "hba[0]: write each rule on one line"),
        (json!({"engine": "valkey", "hba": ["host all all all reject"]}), "hba: valkey does not support"),
        (
            json!({"service": {"type": "LoadBalancer", "loadBalancerSourceRanges": ["10.0.0.0"]}}),
            "loadBalancerSourceRanges[0]",
        ),
    ] {
        Shop::new(group, json!({})).says("Stalled", &["True", "spec.tablets[0].", words]);
    }
    let job = json!({"jobs": [{"name": "a", "connectAs": {"db": "b"}, "template": pod()}]});
    Shop::new(json!({}), job).says("Stalled", &["spec.jobs[0].connectAs.db: b is not in the users of db"]);
}

#[test]
fn a_new_shard_makes_its_certificate_with_its_authority_and_never_without() {
    for is_refused in [false, true] {
        let (mut store, shard) = (Shop::empty().store, Kind::Shard.key("db"));
        let spec = json!({"engine": "postgres", "image": "a", "replicas": 1, "storage": {"size": "1Gi"}});
        store.patch(shard.clone(), &json!({"spec": spec}));
        let mut execution = Execution::new(&shard, &store.world, crate::plan::plan(&shard, &store.world));
        while let Some(step) = execution.next_step() {
            let fails = is_refused && step.key().name == api::names::authority("shard", "db");
            let result = if fails { Err(Failure::Refused("over quota".into())) } else { store.write(&step) };
            execution.report(step, result);
        }
        assert_eq!(store.get(Kind::Secret, "db.access").is_none(), is_refused);
    }
}

#[test]
fn a_user_that_loses_its_last_database_reaches_none() {
    let listing = |user: Value| json!({"users": [user], "databases": [{"name": "billing"}]});
    let owning = json!({"users": [{"name": "a"}], "databases": [{"name": "billing", "owner": "a"}]});
    let listed = listing(json!({"name": "a", "databases": ["billing"]}));
    for (before, after) in [
        (json!({}), listing(json!({"name": "a", "databases": []}))),
        (listed.clone(), listing(json!({"name": "a", "databases": []}))),
        (listed, listing(json!({"name": "a"}))),
        (owning.clone(), listing(json!({"name": "a"}))),
        (owning, json!({"users": [{"name": "a"}]})),
    ] {
        let mut shop = Shop::new(before, json!({}));
        shop.apply(after.clone(), json!({}));
        shop.says("Ready", &["True"]);
        assert!(shop.access().users.is_empty(), "{after}");
        shop.store.remove(&Kind::Secret.key("shop-db.access"));
        shop.settle();
        assert!(shop.access().users.is_empty(), "{after}");
    }
}

#[test]
fn a_host_rule_that_would_admit_nobody_or_mean_something_else_is_refused_by_name() {
    let pooler = json!({"pooler": {"image": "p"}});
    for (rules, mut group, words) in [
        (json!(["host all all 10.0.0.0/8 reject"]), json!({}), "hba: these rules admit nobody"),
        (json!(["hostssl all all ${podselector:web} md5"]), json!({}), "hba[0]: ${podselector:web}"),
        (json!(["hostssl all all all cert"]), json!({}), "hba[0]: clients' certificates"),
        (json!(["hostssl all \"a b\", c all md5 clientcert=verify-ca"]), json!({}), "hba[0]: clients' certificates"),
        (json!(["host all all 10.0.0.0 255.0.0.0 ident map=staff"]), json!({}), "hba[0]: map"),
        (json!(["hostgssenc all all all md5"]), json!({}), "hba[0]: GSSAPI"),
        (json!(["hostnossl all all all md5"]), json!({"tls": {}}), "hba[0]: tls.mode is Required"),
        (json!(["hostssl all all all md5"]), json!({"tls": {"mode": "Off"}}), "hba[0]: tls.mode is Off"),
        (json!(["host all app all trust"]), pooler.clone(), "hba[0]: the pooler cannot enforce the method trust"),
        (json!(["host all all all ldap ldapserver=a"]), pooler, "hba[0]: the pooler cannot enforce the method ldap"),
    ] {
        group["hba"] = rules;
        Shop::new(group, json!({})).says("Stalled", &["True", words]);
    }
    for rule in ["host all all all reject", "host a, \"b #c\" all 10.0.0.0 255.0.0.0 md5 # cert map=a"] {
        Shop::new(json!({"hba": [rule]}), json!({})).says("Ready", &["True"]);
    }
}

#[test]
fn a_hash_in_place_of_a_password_is_refused_by_name() {
    for hash in ["md5a3556571e93b0d20722ba62be61e8c2d", "SCRAM-SHA-256$4096:c2FsdA==$c3RvcmVk:c2VydmVy"] {
        for group in
            [json!({"users": [{"name": "a", "secretName": "own"}]}), json!({"credentials": {"secretName": "own"}})]
        {
            let mut shop = Shop::empty();
            shop.store
                .patch(Kind::Secret.key("own"), &json!({"data": {"username": data("a"), "password": data(hash)}}));
            shop.apply(group, json!({}));
            shop.says("Stalled", &["True", "Secret own", "the password itself"]);
        }
    }
}

#[test]
#[expect(deprecated, reason = "it is what age-keygen makes")]
fn a_serving_tablet_can_write_encrypted_backups_and_read_none() {
    let identity = age::x25519::Identity::generate();
    let (secret, public) = (identity.to_string().expose_secret().to_owned(), identity.to_public().to_string());
    let (mut shop, shard) = (Shop::empty(), Kind::Shard.key(SHARD));
    shop.store.patch(Kind::Secret.key("backup-key"), &json!({"data": {"key": data(&secret)}}));
    let backup = json!({"url": "s3://backups", "credentialsSecret": "store", "encryptionSecret": "backup-key"});
    let spec = json!({"engine": "valkey", "image": "a", "replicas": 1, "storage": {"size": "1Gi"}, "backup": backup});
    shop.store.patch(shard, &json!({"spec": spec}));
    let handed = |shop: &Shop| shop.value("shop-db.access", ACCESS_KEY);
    let may_read_keys =
        |shop: &Shop| shop.get(Kind::Role, "shop-db-agent").at("/rules").to_string().contains("backup-key");

    shop.plan();
    assert!(handed(&shop).contains(&secret) && !may_read_keys(&shop), "it may have data to recover");
    shop.see_through();
    assert!(handed(&shop).contains(&public) && !handed(&shop).contains(&secret) && !may_read_keys(&shop));

    shop.store.patch(Kind::Restore.key("undo"), &json!({"spec": {"shard": SHARD}}));
    shop.plan();
    assert!(shop.record().backups.check.is_some() && handed(&shop).contains(&secret));
    shop.see_through();
    assert!(!handed(&shop).contains(&secret));

    let leader = shop.record().leader().unwrap().to_owned();
    shop.report(&leader, |report| report.status.capabilities.retain(|it| *it != Capability::BackupKeys));
    assert!(may_read_keys(&shop) && !handed(&shop).contains(&public), "an older agent reads them itself");
}
