//! A report for people.

use api::backup::BackupsStatus;
use api::workload::Totals;
use api::{Component, Reason, names};

use super::report::{Report, Service, ShardReport};
use crate::cli::output::{paint, plain, table};

/// Beyond this many, shards that are ready are only counted.
const LISTED_SHARDS: usize = 16;
const BAR_WIDTH: i64 = 20;
/// The whole of the message that matters comes below, as the cause.
const DETAIL_WIDTH: usize = 72;

pub fn render(report: &Report, colour: bool) -> String {
    let state = if colour { paint(report.state) } else { report.state.into() };
    let service =
        if matches!(report.state, "Reconciling" | "Stalled") { service(&report.service) } else { String::new() };
    let mut sections = vec![format!("{} {}/{} is {state}{service}\n", report.kind, report.namespace, report.name)];
    if !report.parts.is_empty() {
        let mut rows = vec![["PART", "STATE", "DETAIL"].map(String::from)];
        branch(&report.parts, None, "", &mut rows);
        sections.push(table(&rows, colour));
    }
    if report.shards.iter().any(|shard| !shard.tablets.is_empty()) {
        sections.push(tablets(&report.shards, colour));
    }
    let mut lines: Vec<(&str, String)> = report.placement.iter().map(|totals| ("Placed", fill(totals))).collect();
    lines.extend(report.shards.iter().filter_map(pooler).take(LISTED_SHARDS).map(|line| ("Pooler", line)));
    lines.extend(report.backup.as_ref().and_then(backups).map(|line| ("Backup", line)));
    lines.extend(report.notes.iter().take(LISTED_SHARDS).map(|note| ("Note", note.clone())));
    lines.extend(report.update.clone().map(|update| ("Update", update)));
    if let Some(cause) = &report.cause {
        let place = if cause.path.is_empty() { String::new() } else { format!(" in {}", cause.path.join(" > ")) };
        lines.extend([
            ("Cause", format!("{}{place}", cause.reason)),
            ("", cause.message.clone()),
            ("Next", cause.next.clone()),
        ]);
    }
    if !lines.is_empty() {
        sections.push(lines.iter().map(|(label, line)| format!("{label:8}{}\n", plain(line))).collect());
    }
    sections.join("\n")
}

/// Tells a routine rollout from an outage.
fn service(Service { shards, updating, down }: &Service) -> String {
    if *shards == 0 {
        return String::new();
    }
    let mut line = format!(": {} of {shards} shards serving", shards - down.len());
    if *updating > 0 {
        line += &format!(", {updating} updating");
    }
    match &down[..] {
        [] => line,
        [only] => format!("{line}; {only} takes no writes"),
        [first, others @ ..] => format!("{line}; {first} and {} more take no writes", others.len()),
    }
}

/// A part hangs below the last of its dependencies to start.
fn parent<'a>(parts: &'a [Component], part: &Component) -> Option<&'a str> {
    let earlier = parts.iter().take_while(|other| other.name != part.name);
    earlier.filter(|other| part.depends_on.contains(&other.name)).last().map(|other| other.name.as_str())
}

fn branch(parts: &[Component], below: Option<&str>, indent: &str, rows: &mut Vec<[String; 3]>) {
    let mut children = parts.iter().filter(|part| parent(parts, part) == below).peekable();
    while let Some(part) = children.next() {
        let (twig, trunk) = match (below, children.peek()) {
            (None, _) => ("", ""),
            (_, Some(_)) => ("├─ ", "│  "),
            (_, None) => ("└─ ", "   "),
        };
        let others: Vec<&str> =
            part.depends_on.iter().map(String::as_str).filter(|other| Some(*other) != below).collect();
        let also = if others.is_empty() { String::new() } else { format!(" (also after {})", others.join(", ")) };
        let cut = if part.message.chars().count() > DETAIL_WIDTH { "…" } else { "" };
        let detail: String = part.message.chars().take(DETAIL_WIDTH).collect();
        rows.push([
            format!("{indent}{twig}{}", part.name),
            if part.reason == Reason::Stopped.as_str() { part.reason.clone() } else { format!("{:?}", part.state) },
            format!("{detail}{cut}{also}"),
        ]);
        branch(parts, Some(&part.name), &format!("{indent}{trunk}"), rows);
    }
}

fn tablets(shards: &[ShardReport], colour: bool) -> String {
    let listed: Vec<_> =
        shards.iter().filter(|shard| shards.len() <= LISTED_SHARDS || shard.state != "Ready").collect();
    let mut rows = vec![["TABLET", "STATE", "ROLE", "SYNC", "NODE", "ZONE"].map(String::from)];
    for (shard, tablet) in listed.iter().flat_map(|shard| shard.tablets.iter().map(move |tablet| (shard, tablet))) {
        let status = tablet.status.clone();
        let cells = [
            Some(status.name),
            Some(if shard.state == "Stopped" { shard.state.into() } else { format!("{:?}", tablet.state) }),
            status.role,
            status.lag.map(|lag| format!("{lag:?}")),
            status.node,
            status.zone,
        ];
        rows.push(cells.map(|cell| cell.unwrap_or_else(|| "-".into())));
    }
    match shards.len() - listed.len() {
        0 => table(&rows, colour),
        ready => format!("{}{ready} shards are ready and not shown; -o yaml has them\n", table(&rows, colour)),
    }
}

fn pooler(shard: &ShardReport) -> Option<String> {
    Some(format!("Service {}, {} pods ready", names::pooler(&shard.name), shard.poolers.as_ref()?))
}

fn fill(totals: &Totals) -> String {
    let (placed, room) = (i64::from(totals.placed), i64::from(totals.placed) + totals.free.max(0));
    let used = (placed * BAR_WIDTH / room.max(1)) as usize;
    let bar = "█".repeat(used) + &"░".repeat(BAR_WIDTH as usize - used);
    format!("{bar} {placed} of {room} units on {} pods, {} pending", totals.schedulable_pods, totals.pending)
}

fn backups(status: &BackupsStatus) -> Option<String> {
    let verified =
        status.last_verified_at.map_or("none verified".into(), |at| format!("last verified {}", at.rounded_up()));
    let what = if status.continuous { "any moment" } else { "backups" };
    let (last, from) = (status.last_backup_at?.rounded_up(), status.restorable_from?.rounded_up());
    Some(format!("last {last}, {verified}; restores {what} since {from}"))
}
