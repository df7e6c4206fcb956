use crate::harness::*;

#[test]
#[ignore = "make test-all runs it"]
fn the_packaged_chart_installs_upgrades_and_uninstalls_under_helm_3_and_4_and_disturbs_no_data() {
    let shard = Shard::start("chart", Engine::Valkey, json!({}));
    let (writer, pods) = (Writer::on(&shard), shard.pod_uids());
    let values = yaml(&sh(&format!("helm get values shardwright -n {OPERATOR} -o json")));
    let tag = text(&values["image"]["tag"]).to_owned();
    let package = sh(&format!("helm package charts/shardwright -d {}", sandbox_directory()))
        .rsplit(' ')
        .next()
        .unwrap()
        .to_owned();
    let deploy = move |helm: &str, more: &str| {
        sh(&format!("{helm} upgrade --install shardwright {package} -n {OPERATOR} --wait --set image.tag={tag} {more}"))
    };
    let uninstall = |helm: &str| {
        sh(&format!("{helm} uninstall shardwright -n {OPERATOR} --wait"));
        until("the operator is gone", || sh(&format!("kubectl -n {OPERATOR} get pods -o name")).is_empty());
        writer.progresses();
    };
    let restore = deploy.clone();
    let _restore = Fault::until_dropped(move || drop(restore("helm", "")));
    uninstall("helm");
    for (helm, major) in [("helm3", "v3."), ("helm", "v4.")] {
        assert!(sh(&format!("{helm} version --short")).starts_with(major));
        deploy(helm, "");
        deploy(helm, &format!("--set watchNamespace={},log.format=json,monitoring.dashboard=true", shard.ns.name));
        shard.switch_to(&shard.followers().remove(0));
        let log = sh(&format!("kubectl -n {OPERATOR} logs {}", active_operator().name()));
        assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
        uninstall(helm);
    }
    assert_eq!(shard.pod_uids(), pods);
    writer.lost_nothing();
}
