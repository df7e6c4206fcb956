//! The controllers against an API server on loopback that has no objects, and throttles every write.

use api::shard::Shard;
use api::{Object, keys};
use axum::extract::Request;
use axum::http::Method;
use axum::http::header::RETRY_AFTER;
use axum::response::IntoResponse;
use k8s_openapi::api::batch::v1::Job;
use kube::core::{ObjectMeta, PartialObjectMeta, PartialObjectMetaExt};
use kube::runtime::controller::Action;
use kube::runtime::reflector::{self, Store};
use kube::runtime::watcher::Event;
use runtime::client::Change;
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::controllers::{Controllers, reconcile_orphan, reconcile_urgently};
use super::triggers::Lane;
use super::*;

struct Fixture {
    context: Arc<Context>,
    /// The path of each write.
    writes: UnboundedReceiver<String>,
}

impl Fixture {
    async fn new(retry_after: &'static str) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (listen, (sender, writes)) = (listener.local_addr().unwrap(), mpsc::unbounded_channel());
        let answer = async move |request: Request| {
            if request.method() == Method::GET {
                return StatusCode::NOT_FOUND.into_response();
            }
            sender.send(request.uri().path().to_owned()).ok();
            (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, retry_after)], "Too many requests").into_response()
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        let options = Options {
            chart_version: None,
            keep_crds: false,
            agent_image: "agent".into(),
            watch_namespace: Vec::new(),
            network_policy: NetworkPolicy::Open,
            platform_assigns_users: false,
            memory_limit: None,
            agent_pull_secrets: Vec::new(),
            lease: "lease".into(),
            identity: "test".into(),
            concurrency: 1,
            listen: vec![listen],
        };
        let client = Client::new(kube::Config::new(format!("http://{listen}").parse().unwrap()), REQUEST_TIMEOUT);
        Self { context: Context::new("", client.unwrap(), Arc::default(), options), writes }
    }

    /// Has the watch deliver objects that differ only in name.
    fn watch<K>(&self, kind: Kind, names: &[String], body: Value) -> Store<PartialObjectMeta<K>>
    where
        K: Resource<DynamicType = ()> + Clone,
    {
        let (store, mut writer) = reflector::store();
        writer.apply_watcher_event(&Event::InitDone);
        for name in names {
            let metadata =
                ObjectMeta { name: Some(name.clone()), namespace: Some("test".into()), ..Default::default() };
            let mut object = Object { kind, body: body.clone() };
            api::merge(&mut object.body, &json!({"metadata": metadata}));
            writer.apply_watcher_event(&Event::Apply(metadata.into_response_partial()));
            self.context.cache.apply(kind, &Change::Applied(object));
        }
        store
    }

    async fn next_write(&mut self) -> String {
        tokio::time::timeout(Duration::from_secs(60), self.writes.recv()).await.expect("no write comes").unwrap()
    }
}

fn shard(name: &str) -> Address {
    Address::new("test", Kind::Shard.key(name))
}

fn never() -> Shutdown {
    futures::future::pending().boxed().shared()
}

#[tokio::test]
async fn retry_after_is_waited_out_by_everything_but_an_election() {
    let mut fixture = Fixture::new("30").await;
    // Its spec is refused, which takes a write of status.
    fixture.watch::<Shard>(Kind::Shard, &["db".into()], json!({}));
    let context = fixture.context.clone();
    context.reconcile(&shard("db"), Lane::Normal).await.unwrap_err();
    fixture.next_write().await;

    assert_ne!(context.reconcile(&shard("db"), Lane::Normal).await.unwrap(), Action::await_change());
    assert!(fixture.writes.is_empty());
    context.reconcile(&shard("db"), Lane::Urgent).await.unwrap_err();
    assert!(!fixture.writes.is_empty());
}

#[tokio::test]
async fn an_election_does_not_wait_for_other_shards_that_are_busy() {
    let mut fixture = Fixture::new("1").await;
    let names: Vec<String> = (0..=2 * MIN_URGENT_SLOTS).map(|index| format!("db-{index}")).collect();
    let (store, context) = (fixture.watch(Kind::Shard, &names, json!({})), fixture.context.clone());
    let (free, busy) = names.split_last().unwrap();
    let _locks: Vec<_> = busy.iter().map(|name| context.triggers.attempts(&shard(name)).try_lock_owned()).collect();
    let controllers = Controllers { context: &context, shutdown: &never() };
    tokio::spawn(controllers.start::<Shard, _>(Kind::Shard, Lane::Urgent, &store, reconcile_urgently));
    context.trigger(names.iter().map(|name| (shard(name), Lane::Urgent)));
    assert!(fixture.next_write().await.ends_with(&format!("/shards/{free}/status")));
}

#[tokio::test]
async fn a_job_of_a_deleted_cluster_is_tried_again_even_if_it_is_triggered_while_it_waits() {
    let mut fixture = Fixture::new("1").await;
    let metadata = json!({"annotations": {keys::OWNER: "Cluster/gone"}, "finalizers": [keys::RECORD_OUTCOME]});
    let store = fixture.watch::<Job>(Kind::Job, &["left".into()], json!({"metadata": metadata}));
    let context = fixture.context.clone();
    let controllers = Controllers { context: &context, shutdown: &never() };
    tokio::spawn(controllers.start(Kind::Job, Lane::Normal, &store, reconcile_orphan));
    for _ in 0..2 {
        context.trigger(context.cache.all_subjects());
        assert!(fixture.next_write().await.ends_with("/jobs/left"));
    }
}

#[tokio::test]
async fn a_standby_steps_in_for_a_suspected_leader_and_for_nothing_else() {
    let mut fixture = Fixture::new("0").await;
    let names = ["switching", "suspected"].map(String::from);
    let spec = json!({"engine": "postgres", "image": "a", "replicas": 3, "storage": {"size": "1Gi"}});
    let (store, context) = (
        fixture.watch::<Shard>(Kind::Shard, &names, json!({"metadata": {"uid": "u"}, "spec": spec})),
        fixture.context.clone(),
    );
    let owner = json!({"apiVersion": "shardwright.io/v1alpha1", "kind": "Shard", "name": "suspected", "uid": "u", "controller": true});
    let reports =
        json!({"metadata": {"ownerReferences": [owner]}, "data": {"a": json!({"suspects": true}).to_string()}});
    fixture.watch::<Shard>(Kind::ConfigMap, &["suspected.reports".into()], reports);
    let mut standby = Box::pin(standby::attend_elections(&context, &store));
    assert!(futures::poll!(&mut standby).is_pending());

    context.trigger(names.map(|name| (shard(&name), Lane::Urgent)));
    let mut paths = Vec::<String>::new();
    let two_tries = async {
        while paths.iter().filter(|path| path.contains("/shards/suspected/")).count() < 2 {
            paths.push(fixture.next_write().await);
        }
    };
    tokio::select! {
        () = standby => unreachable!(),
        () = two_tries => {}
    }
    assert!(paths.iter().all(|path| !path.contains("switching")), "{paths:?}");
}
