//! The command line, and the files that it generates.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use api::{crds, engine, entries, merge, validate};
use serde_json::{Value, json};

/// Standard output, or standard error after a failure.
fn shardwright(arguments: &[&str], input: &[u8]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shardwright"));
    let mut child =
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    if output.status.success() {
        Ok(String::from_utf8(output.stdout).unwrap())
    } else {
        Err(String::from_utf8(output.stderr).unwrap())
    }
}

fn validate(text: impl AsRef<[u8]>) -> Result<String, String> {
    shardwright(&["validate", "-f", "-"], text.as_ref())
}

fn cluster(spec: Value) -> Result<String, String> {
    validate(
        json!({"apiVersion": "shardwright.io/v1alpha1", "kind": "Cluster", "metadata": {"name": "shop"}, "spec": spec})
            .to_string(),
    )
}

fn group(overrides: Value) -> Result<String, String> {
    let mut group =
        json!({"name": "db", "engine": "postgres", "image": "postgres:18", "replicas": 3, "storage": {"size": "1Gi"}});
    merge(&mut group, &overrides);
    cluster(json!({"tablets": [group]}))
}

#[test]
fn generated_files_match_the_types() {
    let files = crds::files().unwrap();
    for directory in ["crds", "charts/shardwright/definitions"] {
        assert_eq!(fs::read_dir(directory).unwrap().count(), files.len());
        for (name, yaml) in &files {
            assert!(
                fs::read_to_string(format!("{directory}/{name}")).unwrap() == *yaml,
                "{directory}/{name} is stale; run make generate"
            );
        }
    }
    assert!(
        fs::read_to_string("docs/reference.md").unwrap() == shardwright(&["reference"], b"").unwrap(),
        "docs/reference.md is stale; run make generate"
    );
}

#[test]
fn the_chart_and_the_manual_have_the_crates_version() {
    let version = env!("CARGO_PKG_VERSION");
    for (file, lines) in [
        ("charts/shardwright/Chart.yaml", format!("\nversion: {version}\nappVersion: {version}\n")),
        ("docs/install.md", format!("localhost/shardwright:{version} ")),
    ] {
        assert!(fs::read_to_string(file).unwrap().contains(&lines), "{file} is stale; run make generate");
    }
    assert!(fs::read_to_string("CHANGELOG.md").unwrap().contains(&format!("\n## {version}\n")));
}

#[test]
fn every_crd_fits_in_the_annotation_of_a_client_side_apply() {
    assert!(crds::all().iter().all(|crd| crd.to_string().len() < 256 * 1024));
}

#[test]
fn the_examples_and_the_manifests_in_the_docs_are_valid() {
    let files = |directory| {
        let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.is_file()).map(|path| fs::read_to_string(path).unwrap())
    };
    let pages = files("docs").chain([fs::read_to_string("README.md").unwrap()]).collect::<Vec<_>>();
    let blocks =
        pages.iter().flat_map(|page| page.split("```yaml\n").skip(1)).filter_map(|rest| rest.split("```").next());
    let manifests: Vec<String> = blocks
        .filter(|block| block.starts_with("apiVersion"))
        .map(Into::into)
        .chain(files("examples"))
        .chain(files("examples/engines"))
        .collect();
    assert!(manifests.len() > 3);
    for manifest in manifests {
        assert!(validate(&manifest).is_ok(), "{:?} in\n{manifest}", validate(&manifest));
    }
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let plain = fs::read_to_string("examples/full.yaml").unwrap();
    let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let mixed =
        format!("---\n# nothing\n---\napiVersion: v1\nkind: ConfigMap\ndata: {{a: &x b, c: *x}}\n---\n{plain}---\n");
    for variant in [format!("\u{feff}{}", plain.replace('\n', "\r\n")).into_bytes(), utf16, mixed.into_bytes()] {
        assert_eq!(validate(variant).unwrap(), validate(&plain).unwrap());
    }
}

#[test]
fn the_revision_changes_only_with_what_disrupts() {
    let base = group(json!({})).unwrap();
    // Stored approvals and running pods depend on this very digest.
    assert_eq!(base, "Cluster/shop is valid, revision 5fa20486da\n");
    for live in [
        json!({"replicas": 5}),
        json!({"config": {"work_mem": "8MB"}}),
        json!({"template": {"metadata": {"labels": {"a": "b"}}}}),
        json!({"storage": {"size": "2Gi"}}),
    ] {
        assert_eq!(group(live).unwrap(), base);
    }
    for disruptive in [
        json!({"image": "postgres:18.1"}),
        json!({"config": {"max_connections": "50"}}),
        json!({"resources": {"limits": {"cpu": 1}}}),
    ] {
        assert_ne!(group(disruptive).unwrap(), base);
    }
}

/// A Cluster with one group, which has these further fields in YAML.
fn typed(engine: &str, fields: &str) -> String {
    format!(
        "apiVersion: shardwright.io/v1alpha1\nkind: Cluster\nmetadata: {{name: shop}}\n\
         spec: {{tablets: [{{name: db, engine: {engine}, image: a, replicas: 3, {fields}}}]}}\n"
    )
}

#[test]
fn a_duration_without_its_unit_is_shown_how_to_write_one() {
    for timeout in [json!(5), json!("5")] {
        let error = group(json!({"pooler": {"image": "p", "drainTimeout": timeout}})).unwrap_err();
        assert!(error.contains("pooler.drainTimeout") && error.contains("write it like 500ms"), "{error}");
    }
}

#[test]
fn unquoted_values_have_the_meaning_and_the_revision_of_quoted_ones() {
    for (engine, plain, quoted) in [
        (
            "postgres",
            "config: {max_connections: 200, huge_pages: off, random_page_cost: 1.1}",
            "config: {max_connections: '200', huge_pages: 'off', random_page_cost: '1.1'}",
        ),
        (
            "postgres",
            "resources: {limits: {cpu: 0.1}, requests: {cpu: 1.0}}",
            "resources: {limits: {cpu: '0.1'}, requests: {cpu: '1'}}",
        ),
        (
            "postgres",
            "pools: [{name: a, replicas: 1, config: {track_commit_timestamp: on}}]",
            "pools: [{name: a, replicas: 1, config: {track_commit_timestamp: 'on'}}]",
        ),
        (
            "valkey",
            "config: {disable-thp: no, loadmodule: [a.so, b.so]}",
            r#"config: {disable-thp: 'no', loadmodule: "a.so\nb.so"}"#,
        ),
        (
            "etcd",
            "config: {enable-pprof: true, quota-backend-bytes: 8589934592}",
            "config: {enable-pprof: 'true', quota-backend-bytes: '8589934592'}",
        ),
    ] {
        let [plain, quoted, without] = [plain, quoted, "zones: []"]
            .map(|fields| validate(typed(engine, &format!("storage: {{size: 1Gi}}, {fields}"))).unwrap());
        assert!(plain == quoted && plain != without, "{engine}: {plain} {quoted}");
    }
}

#[test]
fn every_reserved_setting_is_refused_at_once_with_its_reason_unless_it_has_our_value() {
    let ours = "storage: {size: 1Gi}, config: {hot_standby: on, wal_log_hints: true, port: 5432}";
    assert_eq!(
        validate(typed("postgres", ours)).unwrap(),
        validate(typed("postgres", "storage: {size: 1Gi}")).unwrap()
    );
    let theirs = "storage: {size: 1Gi}, config: {hot_standby: on, max_wal_senders: 10, fsync: off}, pools: [{name: a, replicas: 1, config: {primary_conninfo: a}}]";
    let error = validate(typed("postgres", theirs)).unwrap_err();
    let complaints = [
        "config.fsync: ",
        "survive a crash",
        "config.max_wal_senders: ",
        "keeps it at 70",
        "pools[0].config.primary_conninfo: ",
    ];
    assert!(complaints.iter().all(|complaint| error.contains(complaint)) && !error.contains("hot_standby"), "{error}");
}

#[test]
fn sizes_that_cannot_be_meant_get_a_warning() {
    for (fields, warning) in [
        ("storage: {size: 10}", "spec.tablets[0].storage.size: 10 means 10 bytes; use 10Gi"),
        (
            "storage: {size: 1Gi}, resources: {limits: {memory: 512m}}",
            "limits.memory: 512m means 0.512 bytes; use 512Mi",
        ),
        (
            "storage: {size: 1Gi}, resources: {limits: {memory: 512Mi}}, config: {shared_buffers: 8GB}",
            "config.shared_buffers: does not fit in the memory limit of 512Mi",
        ),
    ] {
        let output = shardwright(&["validate", "-o", "json", "-f", "-"], typed("postgres", fields).as_bytes()).unwrap();
        assert!(output.contains(warning), "{output}");
    }
}

#[test]
fn a_file_may_hold_thousands_of_resources() {
    let workload = |index| {
        format!(
            "---\napiVersion: shardwright.io/v1alpha1\nkind: Workload\nmetadata: {{name: w{index}}}\nspec: {{scheduler: a}}\n"
        )
    };
    assert_eq!(validate((0..2000).map(workload).collect::<String>()).unwrap().lines().count(), 2000);
}

#[test]
fn the_manual_lists_every_reserved_setting() {
    for name in engine::BUILT_IN_NAMES {
        let page = fs::read_to_string(format!("docs/{name}.md")).unwrap();
        for setting in engine::find_built_in(name, &validate::Path::spec()).unwrap().reserved {
            assert!(page.contains(&format!("`{setting}`")), "{name}: {setting}");
        }
    }
}

#[test]
fn the_stated_limits_are_reachable() {
    group(json!({"shards": 1024, "replicas": 30, "pools": [{"name": "more", "replicas": 2}]})).unwrap();
    group(json!({"template": {"spec": {"containers": [{"name": "engine", "resources": {"limits": {"cpu": 1, "memory": "1Gi"}}}]}}})).unwrap();
}

#[test]
fn a_mistake_is_named_by_its_path() {
    let pod = json!({"spec": {"containers": [{"name": "a", "image": "b"}]}});
    let job = |name: &str, run: &str, depends_on: &[&str]| json!({"name": name, "run": run, "dependsOn": depends_on, "template": pod});
    let engine = |fields: Value| group(json!({"template": {"spec": {"containers": [fields]}}}));
    for (result, complaint) in [
        (group(json!({"replicaz": 1})), "spec.tablets[0].replicaz: unknown field"),
        (group(json!({"name": "archive"})), "spec.tablets[0].name: archive is reserved"),
        (group(json!({"engine": "postgress"})), "spec.tablets[0].engine: there is no engine"),
        (
            group(json!({"replicas": 30, "pools": [{"name": "more", "replicas": 3}]})),
            "spec.tablets[0].replicas: a shard has from 1 to 32",
        ),
        (group(json!({"pools": [{"name": "tie", "type": "Voter", "replicas": 1}]})), "spec.tablets[0].pools[0].type"),
        (group(json!({"config": {"work_mem": {"a": 1}}})), "spec.tablets[0].config.work_mem: must be a value"),
        (group(json!({"config": {"work_mem": [1, 2]}})), "config.work_mem: write the value on one line"),
        (
            group(json!({"storage": {"size": "10GB"}})),
            r#"spec.tablets[0].storage.size: "10GB" is not a quantity; use 10Gi"#,
        ),
        (
            group(json!({"resources": {"limits": {"memory": "512 mb"}}})),
            "resources.limits.memory: \"512 mb\" is not a quantity; use 512Mi",
        ),
        (group(json!({"config": {"Synchronous_Commit": "off"}})), "config.Synchronous_Commit: Shardwright manages"),
        (group(json!({"config": {"work_mem": "1\nfsync=off"}})), "config.work_mem: write the value on one line"),
        (group(json!({"engine": "valkey", "durability": "Sync"})), "spec.tablets[0].durability"),
        (group(json!({"keyRanges": ["-80", "40-"]})), "spec.tablets[0].keyRanges: -80 and 40- overlap"),
        (group(json!({"retiredKeyRanges": ["-"]})), "spec.tablets[0].retiredKeyRanges[0]"),
        (
            group(json!({"template": {"metadata": {"labels": {"shardwright.io/role": "leader"}}}})),
            "template.metadata.labels",
        ),
        (
            engine(json!({"name": "engine", "env": [{"name": "A", "value": 1}]})),
            "template.spec.containers[0].env[0].value",
        ),
        (
            engine(json!({"name": "engine", "volumeMounts": [{"name": "a", "mountPath": "/var/lib/postgresql/"}]})),
            "volumeMounts[0].mountPath",
        ),
        (engine(json!({"name": "engin"})), "containers[0].image: give this sidecar an image"),
        (
            cluster(json!({"jobs": [job("a", "Once", &["b"]), job("b", "Once", &["a"])]})),
            "spec.jobs[0].dependsOn: dependency cycle a -> b -> a",
        ),
        (
            cluster(json!({"jobs": [job("a", "Once", &[])], "exec": [{"name": "a", "template": pod}]})),
            "spec.jobs[0].name: a is taken",
        ),
        (
            cluster(json!({"exec": [{"name": "a", "template": pod}, {"name": "a-pods", "template": pod}]})),
            "would both make the Service",
        ),
        (cluster(json!({"jobs": [job("a", "AfterUpdate", &[]), job("b", "Once", &["a"])]})), "spec.jobs[0].run"),
        (cluster(json!({"jobs": [job("a", "Once", &[])], "update": {"only": ["b"]}})), "spec.update.only[0]"),
    ] {
        let error = result.unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}

fn plan(arguments: &[&str], layout: &str) -> Result<String, String> {
    shardwright(&[&["plan"], arguments, &["-f", "-"]].concat(), layout.as_bytes())
}

#[test]
fn the_plan_in_the_manual_is_what_the_command_prints() {
    let page = fs::read_to_string("docs/balance.md").unwrap();
    let block = |start: &str| page.split(start).nth(1).unwrap().split("```").next().unwrap().to_owned();
    assert_eq!(
        plan(&["leaders"], &format!("nodes:\n{}", block("```yaml\nnodes:\n"))).unwrap(),
        block("-f layout.yaml\n")
    );
}

#[test]
fn plans_print_as_json_with_node_names() {
    let layout = "nodes: [{name: a}, {name: b}, {name: c}]\nshards: [{name: s, leader: a, replicas: [a]}, {name: t, leader: a, replicas: [a, b]}]";
    let printed = |subject| serde_json::from_str::<Value>(&plan(&[subject, "-o", "json"], layout).unwrap()).unwrap();
    assert_eq!(printed("leaders"), json!({"switchovers": [{"shard": "t", "from": "a", "to": "b"}]}));
    assert_eq!(printed("replicas"), json!({"moves": [{"shard": "s", "from": "a", "to": "c"}]}));
}

#[test]
fn a_malformed_layout_is_refused_by_its_entry() {
    for (shards, complaint) in [
        ("[{name: s, leader: a, replicas: [a, x]}]", "layout.shards[0].replicas[1]: shard s names node x"),
        ("[{name: s, leader: b, replicas: [a], voters: [b]}]", "layout.shards[0].leader: shard s is led from b"),
        (
            "[{name: s, leader: a, replicas: [a], voters: [a]}]",
            "layout.shards[0].voters[0]: shard s names node a twice",
        ),
        ("[{name: s, leader: a, replicas: [a]}, {name: s, leader: a, replicas: [a]}]", "layout.shards[1].name"),
        ("[{name: s, leader: a, replicas: [a], voter: [b]}]", "layout.shards[0].voter: unknown field"),
        ("[{name: s, replicas: [a]}]", "layout.shards[0]: missing field `leader`"),
        ("[{name: s", "line 2"),
    ] {
        let error = plan(&["leaders"], &format!("nodes: [{{name: a}}, {{name: b}}]\nshards: {shards}")).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn a_read_only_tablet_is_no_excuse_for_moving_a_quorum_into_one_zone() {
    let nodes = "[{name: e1, zone: e}, {name: e2, zone: e}, {name: w, zone: w}, {name: n1, zone: north}, {name: n2, zone: north, cordoned: true}]";
    let shards = "[{name: s, leader: w, replicas: [e1, w, n1], readOnly: [n2]}, {name: t, leader: n1, replicas: [n1]}]";
    let moves: Value =
        serde_json::from_str(&plan(&["replicas", "-o", "json"], &format!("nodes: {nodes}\nshards: {shards}")).unwrap())
            .unwrap();
    assert_eq!(moves, json!({"moves": [{"shard": "t", "from": "n1", "to": "e2"}]}));
}

#[test]
fn kubectl_explain_has_words_for_every_field() {
    fn check(schema: &Value, path: &str) {
        for (name, field) in entries(&schema["properties"]) {
            assert!(field["description"].is_string(), "{path}.{name}");
            check(field.get("items").or(field.get("additionalProperties")).unwrap_or(field), &format!("{path}.{name}"));
        }
    }
    crds::all().iter().for_each(|crd| {
        check(&crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], &crd["spec"]["names"]["kind"].to_string())
    });
}

#[test]
fn an_engine_is_checked_together_with_what_uses_it() {
    let check = |engine: Value, tablets: Value| {
        let document = |kind, mut spec: Value, overrides| {
            merge(&mut spec, overrides);
            json!({"apiVersion": "shardwright.io/v1alpha1", "kind": kind, "metadata": {"name": "own"}, "spec": spec})
        };
        let shard = document(
            "Shard",
            json!({"engine": "own", "image": "own", "replicas": 1, "storage": {"size": "1Gi"}}),
            &tablets,
        );
        validate(format!(
            "{shard}\n---\n{}",
            document("Engine", json!({"commands": {"start": {"run": ["own"]}}}), &engine)
        ))
    };
    check(json!({}), json!({})).unwrap();
    let command = |verb: &str, program: &str| json!({"commands": {verb: {"run": [program]}}});
    for (engine, tablets, complaint) in [
        (json!({"commands": {"start": null}}), json!({}), "spec.commands.start: is required"),
        (command("probe", "./probe.sh"), json!({}), "spec.commands.probe.run: ./probe.sh is not in scripts"),
        (command("join", "true"), json!({}), "spec.commands.join: has no use under Replication"),
        (command("promote", "true"), json!({}), "spec.commands.promote: only commands.probe"),
        (json!({"files": {"../own": ""}}), json!({}), "spec.files.../own: name it"),
        (json!({"files": {"own": "{% if %}"}}), json!({}), "spec.files.own: syntax error"),
        (json!({"port": 9190}), json!({}), "spec.port: is taken"),
        (
            json!({}),
            json!({"replicas": 2}),
            "spec.replicas: Replication is off, since the Engine has no commands.probe",
        ),
        (
            json!({"reservedSettings": ["log_*"]}),
            json!({"config": {"Log-File": "a"}}),
            "spec.config.Log-File: Shardwright manages",
        ),
    ] {
        let error = check(engine, tablets).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn validate_reads_directories_and_prints_data() {
    let verdicts: Value =
        serde_json::from_str(&shardwright(&["validate", "-f", "examples", "-o", "json"], b"").unwrap()).unwrap();
    assert!(
        verdicts["items"]
            .as_array()
            .unwrap()
            .iter()
            .any(|item| item["resource"] == "Cluster/orders" && item["revision"].is_string())
    );
}

#[test]
fn every_shell_gets_a_completion_script() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(shardwright(&["completion", shell], b"").unwrap().contains("switchover"));
    }
}

#[test]
fn a_file_mode_is_read_as_octal_as_kubectl_reads_it() {
    let manifest = |mode: &str| {
        let pod =
            format!("{{containers: [{{name: a, image: a}}], volumes: [{{name: v, secret: {{defaultMode: {mode}}}}}]}}");
        validate(format!(
            "{{apiVersion: shardwright.io/v1alpha1, kind: Cluster, metadata: {{name: a}}, spec: {{exec: [{{name: w, template: {{spec: {pod}}}}}]}}}}"
        ))
    };
    assert_eq!(manifest("0440").unwrap(), manifest("288").unwrap());
}

#[test]
fn mistakes_outside_the_spec_and_oversized_data_are_named() {
    for (mistake, complaint) in [
        (json!({"apiVersion": null, "apiversion": "shardwright.io/v1alpha1"}), "apiVersion"),
        (json!({"metadata": {"namespce": "a"}}), "metadata.namespce"),
        (json!({"metadata": {"labels": {"v": 1}}}), "metadata.labels.v"),
        (json!({"metadata": {"name": "Bad_Name"}}), "metadata.name"),
        (json!({"spec": {"data": {"a": "x".repeat(5000)}}}), "spec.data"),
    ] {
        let mut workload = json!({"apiVersion": "shardwright.io/v1alpha1", "kind": "Workload", "metadata": {"name": "a"}, "spec": {"scheduler": "a"}});
        merge(&mut workload, &mistake);
        let error = validate(workload.to_string()).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn subdirectories_are_read_on_request() {
    let read = |flags: &[&str]| shardwright(&[&["validate", "-f", "tests"], flags].concat(), b"");
    assert!(read(&[]).is_err() && read(&["-R"]).unwrap().contains("Engine/raft"));
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let pages = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path()).chain(["./README.md".into()]);
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|it| !it.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{}: {link}", page.display());
            let slug = |heading: &str| {
                let words = heading.trim_start_matches('#').trim().to_lowercase();
                words.replace(|c: char| !c.is_alphanumeric() && !" -".contains(c), "").replace(' ', "-")
            };
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && slug(line) == anchor);
            assert!(
                anchor.is_empty() || has_heading(fs::read_to_string(target).unwrap()),
                "{}: {link}",
                page.display()
            );
        }
    }
}

#[test]
fn the_krew_manifest_names_an_archive_without_links_and_its_checksum() {
    let directory = std::env::temp_dir().join(format!("krew-{}", std::process::id()));
    fs::create_dir_all(&directory).unwrap();
    let script = r#"touch shardwright; ln -s shardwright kubectl-shardwright
        tar -czf shardwright-linux-arm64.tar.gz shardwright kubectl-shardwright
        "$0/scripts/krew" v1.2.3 https://example.com/a/releases/download/v1.2.3 >manifest
        test "$(tar -tzf shardwright-krew-linux-arm64.tar.gz | xargs)" = "shardwright LICENSE"
        grep -q "$(sha256sum shardwright-krew-linux-arm64.tar.gz | cut -c-64)" manifest"#;
    let mut shell = std::process::Command::new("sh");
    assert!(
        shell.args(["-ec", script, env!("CARGO_MANIFEST_DIR")]).current_dir(&directory).status().unwrap().success()
    );
    let manifest: Value = serde_saphyr::from_str(&fs::read_to_string(directory.join("manifest")).unwrap()).unwrap();
    assert_eq!(manifest["spec"]["platforms"][0]["selector"]["matchLabels"], json!({"os": "linux", "arch": "arm64"}));
    fs::remove_dir_all(directory).unwrap();
}

#[test]
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn names_resolve_whatever_modules_the_image_asks_for() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("--endpoint=http://localhost:{}", listener.local_addr().unwrap().port());
    std::thread::spawn(move || {
        for mut client in listener.incoming().map(Result::unwrap) {
            drop(std::io::Read::read(&mut client, &mut [0; 8192]));
            drop(client.write_all(b"HTTP/1.1 403 No\r\nContent-Length: 20\r\n\r\n<Code>Reached</Code>"));
        }
    });
    let script = r#"mount -t tmpfs etc /etc && echo '127.0.0.1 localhost' >/etc/hosts &&
        echo 'hosts: resolve [!UNAVAIL=return] myhostname' >/etc/nsswitch.conf && exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script, "sh", env!("CARGO_BIN_EXE_shardwright")]);
    command.args(["backups", "--url=s3://backups", &endpoint]).env("NO_PROXY", "*");
    let output = command.envs([("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")]).output().unwrap();
    let failure = String::from_utf8_lossy(&output.stderr);
    assert!(failure.contains("Reached"), "{failure}");
}
