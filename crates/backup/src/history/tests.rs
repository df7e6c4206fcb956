//! Times are in hours, and positions in quarters of a segment.

use std::ops::Range;

use jiff::Timestamp;
use protocol::backup::{RestorePoint, Target};
use protocol::{Cause, Fork, KeyRange, Location, Problem, TermHistory, compact};

use super::*;
use crate::format::{NeededLog, Parent, StreamHeader};
use crate::wal::Layout;

const QUARTER: u64 = 1 << 22;

fn hour(hour: i64) -> Timestamp {
    Timestamp::from_second(hour * 3600).unwrap()
}

fn layout() -> Layout {
    Layout { segment_size: 4 * QUARTER, timeline: 1, history: String::new() }
}

/// `parent` is a term, and where this stream's history leaves that one's.
fn stream(term: u64, parent: Option<(u64, u64)>, partials: &[(Range<u64>, i64)]) -> WalStream {
    let parent = parent.map(|(term, fork)| Parent { stream: term.to_string(), fork: Some(fork * QUARTER) });
    let from = partials.first().map_or(0, |(range, _)| range.start * QUARTER);
    let mut stream = WalStream::new(term.to_string(), StreamHeader { term, from, parent, layout: layout() });
    for (range, written) in partials.iter().rev() {
        stream.add(range.start * QUARTER..range.end * QUARTER, hour(*written));
    }
    stream
}

fn snapshot(finished: i64) -> StoredBackup {
    let name = format!("{}-at-{finished}", compact(hour(finished)));
    StoredBackup { manifest: Manifest { name, finished_at: hour(finished), ..Manifest::default() }, verification: None }
}

fn base(finished: i64, term: u64, log: Range<u64>) -> StoredBackup {
    let mut backup = snapshot(finished);
    backup.manifest.log = Some(NeededLog { stream: term.to_string(), range: log.start * QUARTER..log.end * QUARTER });
    backup
}

fn verified(backup: StoredBackup, passed: bool) -> StoredBackup {
    StoredBackup { verification: Some(Verification { at: hour(0), error: (!passed).then(String::new) }), ..backup }
}

fn branch(
    name: &str,
    created: i64,
    parent: Option<&str>,
    backups: Vec<StoredBackup>,
    streams: Vec<WalStream>,
) -> History {
    let branch =
        Branch { name: name.into(), created_at: hour(created), parent: parent.map(Into::into), ..Branch::default() };
    History { branch, backups, streams, ..History::default() }
}

fn try_choose(all: &[History], target: Target, branches: &[&str]) -> Result<Option<Choice>, Problem> {
    let branches = branches.iter().map(ToString::to_string).collect();
    let source =
        RestorePoint { location: Location::default(), namespace: "a".into(), shard: "b".into(), branches, target };
    choose(all, &source, hour(1000))
}

/// The hour of the chosen backup, and the end of the log that goes with it.
fn chosen(all: &[History], target: Target) -> Result<(i64, u64), Cause> {
    let choice = try_choose(all, target, &[]).map_err(|problem| problem.cause)?.unwrap();
    Ok((choice.backup.finished_at.as_second() / 3600, choice.log.map_or(0, |log| log.range.end / QUARTER)))
}

fn term_history(forks: &[(u64, u64)]) -> TermHistory {
    TermHistory(forks.iter().map(|&(term, at)| Fork { term, leader: "a".into(), offset: at * QUARTER }).collect())
}

#[test]
fn a_promoted_follower_archives_the_log_that_it_received_and_its_leader_never_stored() {
    let streams = [stream(1, None, &[(0..6, 1)])];
    let (parent, from) = continuation(&streams, &term_history(&[(1, 0), (2, 21)]), &layout()).unwrap();
    assert_eq!((parent.stream.as_str(), from), ("1", 4 * QUARTER));
}

#[test]
fn a_leader_continues_neither_a_tail_that_was_given_up_nor_a_term_that_it_never_knew() {
    let streams = [stream(1, None, &[(0..14, 1)]), stream(2, Some((1, 14)), &[(12..30, 2)])];
    let (parent, from) = continuation(&streams, &term_history(&[(1, 0), (3, 9)]), &layout()).unwrap();
    assert_eq!((parent.stream.as_str(), from), ("1", 8 * QUARTER));
}

#[test]
fn a_backup_of_writes_that_a_failover_gave_up_is_passed_over() {
    let streams = vec![stream(1, None, &[(0..14, 3)]), stream(2, Some((1, 9)), &[(8..20, 9)])];
    let all = [branch("a", 0, None, vec![base(1, 1, 0..2), base(3, 1, 8..13)], streams)];
    assert_eq!(chosen(&all, Target::Latest), Ok((1, 20)));
    assert_eq!(chosen(&all, Target::Time(hour(5))), Ok((1, 20)));
}

#[test]
fn a_backup_counts_only_once_its_last_segment_is_stored() {
    let with_log_to = |end| branch("a", 0, None, vec![base(1, 1, 1..6)], vec![stream(1, None, &[(0..end, 1)])]);
    assert_eq!(with_log_to(5).inventory(|_| true).last, None);
    assert!(with_log_to(6).inventory(|_| true).last.is_some());
}

#[test]
fn a_time_after_the_last_commit_is_restored_and_one_outside_the_window_is_refused() {
    let all = [branch("a", 0, None, vec![base(2, 1, 0..1), base(6, 1, 8..9)], vec![stream(1, None, &[(0..12, 7)])])];
    let at = |time| chosen(&all, Target::Time(hour(time)));
    assert_eq!([at(2), at(5), at(900)], [Ok((2, 12)), Ok((2, 12)), Ok((6, 12))]);
    assert_eq!([at(1), at(1001)], [Err(Cause::OutsideWindow); 2]);
    assert_eq!(chosen(&all, Target::Backup("at-2".into())), Ok((2, 1)));
    assert_eq!(chosen(&all, Target::Backup("other".into())), Err(Cause::NoBackup));
}

#[test]
fn a_missing_segment_is_named_and_only_what_lies_before_it_is_restored() {
    let all = [branch("a", 0, None, vec![base(1, 1, 0..1)], vec![stream(1, None, &[(0..4, 3), (8..12, 9)])])];
    let refusal = try_choose(&all, Target::Latest, &[]).unwrap_err();
    assert!(refusal.message.contains("segment 000000010000000000000001 is missing"), "{refusal}");
    assert_eq!(chosen(&all, Target::Time(hour(2))), Ok((1, 4)));
    assert_eq!(chosen(&all, Target::Time(hour(5))), Err(Cause::OutsideWindow));
    assert_eq!(all[0].inventory(|_| true).last, None, "so that another backup is taken");
}

#[test]
fn a_gap_splits_the_window_and_calls_for_a_new_backup() {
    let streams = vec![stream(1, None, &[(0..4, 3)]), stream(2, None, &[(40..44, 9)])];
    let mut history = branch("a", 0, None, vec![base(1, 1, 0..1)], streams);
    assert_eq!(history.inventory(|_| true).last, None);
    history.backups.push(base(8, 2, 40..41));
    assert_eq!(history.inventory(|_| true).restorable_from, Some(hour(8)));
    assert_eq!(history.windows().len(), 2);
    assert_eq!(chosen(&[history], Target::Time(hour(5))), Err(Cause::OutsideWindow));
}

#[test]
fn a_time_is_looked_up_in_the_branch_that_was_written_then() {
    let all = [branch("a", 0, None, vec![snapshot(1)], vec![]), branch("b", 5, Some("a"), vec![snapshot(6)], vec![])];
    assert_eq!(chosen(&all, Target::Time(hour(4))), Ok((1, 0)));
    assert_eq!(chosen(&all, Target::Latest), Ok((6, 0)));
}

#[test]
fn a_time_while_a_restore_stood_is_found_in_its_branch_after_it_was_undone() {
    let mut undo = branch("c", 9, Some("a"), vec![snapshot(10)], vec![]);
    undo.branch.supersedes = vec!["b".into()];
    let all =
        [branch("a", 0, None, vec![snapshot(1)], vec![]), branch("b", 5, Some("a"), vec![snapshot(6)], vec![]), undo];
    assert_eq!([4, 7, 11].map(|time| chosen(&all, Target::Time(hour(time)))), [Ok((1, 0)), Ok((6, 0)), Ok((10, 0))]);
}

#[test]
fn a_branch_that_has_forgotten_its_past_takes_it_from_the_store() {
    let old = Branch { name: "a".into(), identity: "data".into(), served: Some("once".into()), ..Branch::default() };
    let rebuilt = link(&Branch { name: "b".into(), served: None, ..old.clone() }, std::slice::from_ref(&old));
    assert_eq!((rebuilt.parent, rebuilt.served), (Some("a".into()), Some("once".into())));
    let fresh = link(&Branch { name: "b".into(), starts_over: true, ..Branch::default() }, &[old]);
    assert_eq!((fresh.parent, fresh.supersedes), (None, vec!["a".into()]));
}

#[test]
fn rival_histories_wait_for_a_choice() {
    let first = branch("a", 0, None, vec![snapshot(1), snapshot(9)], vec![]);
    for parent in [None, Some("a")] {
        let all = [first.clone(), branch("b", 5, parent, vec![snapshot(6)], vec![])];
        assert_eq!(chosen(&all, Target::Latest), Err(Cause::RivalHistories));
        let choice = try_choose(&all, Target::Latest, &["b"]).unwrap().unwrap();
        assert_eq!((choice.branch.name, choice.rivals), ("b".into(), vec!["a".into()]));
    }
}

#[test]
fn a_store_is_empty_only_if_nothing_was_ever_backed_up() {
    let unsaved = branch("b", 5, None, vec![], vec![]);
    assert!(try_choose(std::slice::from_ref(&unsaved), Target::Latest, &[]).unwrap().is_none());
    assert_eq!(chosen(&[History { has_parts: true, ..unsaved.clone() }], Target::Latest), Err(Cause::NoBackup));
    let damaged = History { unreadable: vec![snapshot(6).manifest.name], ..unsaved };
    assert_eq!(chosen(&[damaged], Target::Latest), Err(Cause::BackupDamaged));
    let restored = [branch("a", 0, None, vec![snapshot(1)], vec![]), branch("b", 5, Some("a"), vec![], vec![])];
    assert_eq!(chosen(&restored, Target::Latest), Err(Cause::NoBackup));
}

/// The hours of the backups that have expired after a day, and the position before which the log has.
fn expired_at(history: &History, now: i64) -> (Vec<i64>, u64) {
    let Expired { backups, log_before, .. } = expired(&[], history, 1, hour(now));
    (backups.iter().map(|backup| backup.finished_at.as_second() / 3600).collect(), log_before / QUARTER)
}

#[test]
fn retention_keeps_the_whole_window_with_the_log_that_it_needs() {
    let backups = vec![base(1, 1, 0..1), base(10, 1, 9..10), base(30, 1, 20..21)];
    let history = branch("a", 0, None, backups, vec![stream(1, None, &[(0..40, 40)])]);
    assert_eq!(expired_at(&history, 40), (vec![1], 9));
    assert_eq!(expired_at(&history, 900), (vec![1, 10], 20));
}

#[test]
fn retention_keeps_the_last_backup_that_is_known_to_be_good() {
    let backups = vec![verified(snapshot(1), true), snapshot(2), snapshot(3), verified(snapshot(4), false)];
    assert_eq!(expired_at(&branch("a", 0, None, backups, vec![]), 900).0, [2, 4]);
    let broken = branch(
        "a",
        0,
        None,
        vec![base(1, 1, 0..1), base(2, 1, 4..5)],
        vec![stream(1, None, &[(0..1, 1)]), stream(2, None, &[(8..9, 3)])],
    );
    assert_eq!(expired_at(&broken, 900), (vec![], 0));
}

#[test]
fn a_replaced_branch_expires_whole_and_a_rivals_never() {
    let old = |name, created, parent| branch(name, created, parent, vec![snapshot(created + 1)], vec![]);
    let all = [old("a", 0, None), old("b", 2, None), old("c", 5, Some("a")), old("d", 50, Some("c"))];
    assert_eq!(expired(&all, &all[3], 1, hour(60)).branches, ["a"]);
    assert_eq!(expired(&all, &all[3], 1, hour(900)).branches, ["a", "c"]);
    let still_written = [branch("a", 0, None, vec![snapshot(1), snapshot(9)], vec![]), old("c", 5, Some("a"))];
    assert_eq!(expired(&still_written, &still_written[1], 1, hour(900)).branches, [""; 0]);
}

#[test]
fn a_trickle_of_writes_leaves_few_pieces() {
    let mut levels = Vec::new();
    for _ in 0..40_000 {
        let (count, level) = absorbed(&levels, false);
        levels.truncate(levels.len() - count);
        levels.push(level);
        assert!(levels.len() < 100);
    }
    assert_eq!(absorbed(&levels, true).0, levels.len());
}

#[test]
fn only_a_heartbeat_or_later_log_shows_that_the_store_has_a_moment_and_a_heartbeat_makes_no_rival() {
    let old = branch("a", 0, None, vec![base(2, 1, 0..1)], vec![stream(1, None, &[(0..6, 3), (6..6, 8)])]);
    let covers = |all: &[History], time| {
        check_log_covers(all, &try_choose(all, Target::Time(hour(time)), &[]).unwrap().unwrap())
    };
    assert_eq!(covers(std::slice::from_ref(&old), 8), Ok(()));
    let refusal = covers(std::slice::from_ref(&old), 9).unwrap_err().message;
    assert!(refusal.ends_with("any moment from 1970-01-01T02:00:00Z to 1970-01-01T08:00:00Z"), "{refusal}");
    assert_eq!(heads(&[old, branch("b", 5, Some("a"), vec![], vec![])]).len(), 1);
}

#[test]
fn a_time_before_a_major_upgrade_is_found_in_the_branch_of_the_old_version() {
    let mut upgraded = branch("b", 5, None, vec![base(6, 1, 0..1)], vec![stream(1, None, &[(0..2, 7)])]);
    (upgraded.branch.starts_over, upgraded.branch.supersedes) = (true, vec!["a".into()]);
    let old = branch("a", 0, None, vec![base(1, 1, 0..1)], vec![stream(1, None, &[(0..3, 5)])]);
    assert_eq!(chosen(&[old, upgraded], Target::Time(hour(4))), Ok((1, 3)));
}

#[test]
fn a_shard_takes_its_own_backups_only_if_the_store_has_its_keys_under_no_later_range() {
    let stored = |range: &str, created: i64, last: i64| {
        let range: KeyRange = range.parse().unwrap();
        let histories =
            vec![branch(&format!("of{range}"), created, None, vec![snapshot(created), snapshot(last)], vec![])];
        StoredShard { name: api::names::shard("shop", "db", &range), range, histories }
    };
    let check = |shards: &[StoredShard], range: &str, target, branches: &[&str]| {
        let range: KeyRange = range.parse().unwrap();
        let name = api::names::shard("shop", "db", &range);
        assert_eq!(range_of(&name, "shop", "db").as_ref(), Some(&range));
        let branches = branches.iter().map(ToString::to_string).collect();
        let source = RestorePoint { target, branches, ..RestorePoint::latest(&Location::default(), "a", &name) };
        let ranges = |it: Misplaced| it.stored_ranges.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
        check_range(shards, &source, &range).map_err(ranges)
    };
    let split = [stored("-", 0, 4), stored("-80", 5, 9), stored("80-", 5, 9)];
    let (refused, instead) = (Err(String::new()), |ranges: &str| Err(ranges.to_owned()));
    assert_eq!(check(&[], "-80", Target::Latest, &[]), Ok(()));
    assert_eq!(check(&split[..1], "-80", Target::Latest, &[]), instead("-"));
    assert_eq!(check(&split, "-80", Target::Latest, &[]), Ok(()));
    assert_eq!(check(&split, "-40", Target::Latest, &[]), instead("-80 80-"));
    assert_eq!(check(&split, "-80", Target::Time(hour(2)), &[]), instead("-"));
    assert_eq!(check(&split, "-80", Target::Backup("at-4".into()), &[]), instead("-"));
    assert_eq!(check(&split, "-", Target::Time(hour(2)), &[]), Ok(()));
    assert_eq!(check(&split, "-", Target::Latest, &[]), refused, "a manifest from before the split");
    assert_eq!(check(&split, "-", Target::Latest, &["of-"]), Ok(()));
    assert_eq!(check(&split[..2], "80-", Target::Latest, &[]), refused, "only its sibling was backed up");
    let by_hand = [stored("-", 0, 9), stored("-80", 5, 9), stored("80-", 5, 9)];
    assert_eq!(check(&by_hand, "-", Target::Latest, &[]), Ok(()), "it served on beside the new shards");
    assert_eq!(range_of("shop-db-old-x-80", "shop", "db"), None);
}

#[test]
fn a_shard_that_does_not_serve_yet_supersedes_no_earlier_one_of_its_name() {
    let retired = branch("a", 0, None, vec![snapshot(1)], vec![]);
    let mut added = branch("b", 5, None, vec![snapshot(6)], vec![]);
    let new = Branch { identity: "new".into(), starts_over: true, before_cut_over: true, ..added.branch };
    added.branch = link(&new, std::slice::from_ref(&retired.branch));
    assert_eq!(chosen(&[retired, added], Target::Latest), Ok((1, 0)));
}

#[test]
fn a_snapshot_claims_only_the_moment_when_it_was_begun() {
    let mut slow = snapshot(3);
    slow.manifest.started_at = hour(2);
    let all = [branch("a", 0, None, vec![slow], vec![])];
    assert_eq!(try_choose(&all, Target::Time(hour(4)), &[]).unwrap().unwrap().time, hour(2));
}

#[test]
fn retention_keeps_every_moment_of_its_days_and_no_backup_that_none_of_them_needs() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (keep_days, full_every) = (random.u16(1..4), std::time::Duration::from_secs(3600 * random.u64(..100)));
        let (mut whole, mut now) = (branch("a", 0, None, Vec::new(), vec![stream(1, None, &[(0..999, 999)])]), 0);
        let mut kept = whole.clone();
        for _ in 0..20 {
            now += random.i64(1..30);
            let mut backup = base(now, 1, now as u64..now as u64 + 1);
            let manifest = &mut backup.manifest;
            (manifest.started_at, manifest.size_of_files) = (hour(now), Some(1));
            manifest.base =
                kept.bases(None, full_every, hour(now)).and_then(|it| Some(it.last()?.manifest.name.clone()));
            let backup = if random.u8(..8) == 0 { verified(backup, false) } else { backup };
            [&mut whole, &mut kept].into_iter().for_each(|history| history.backups.push(backup.clone()));

            let expired = expired(std::slice::from_ref(&kept), &kept, keep_days, hour(now));
            kept.backups.retain(|backup| !expired.backups.contains(&backup.manifest));
            let (cutoff, mut needed) = (now - 24 * i64::from(keep_days), Vec::new());
            for moment in cutoff - 1..=now {
                let [before, after] = [&whole, &kept].map(|history| {
                    let choice = try_choose(std::slice::from_ref(history), Target::Time(hour(moment)), &[]);
                    choice.ok().flatten().map(|choice| (choice.chain, choice.log.unwrap().range.start))
                });
                assert_eq!(before, after);
                assert!(after.as_ref().is_none_or(|(_, start)| *start >= layout().segment_start(expired.log_before)));
                needed.extend(after.into_iter().flat_map(|(chain, _)| chain));
            }
            let recent = kept.backups.iter().filter(|backup| backup.manifest.finished_at >= hour(cutoff));
            needed.extend(recent.flat_map(|it| kept.chain(it).unwrap()).map(|it| it.manifest.clone()));
            assert!(
                needed.is_empty() || kept.backups.iter().all(|it| needed.contains(&it.manifest) || it.has_failed())
            );
        }
    }
}

#[test]
fn a_splits_parent_expires_only_once_no_kept_moment_is_its_own_and_every_child_is_backed_up() {
    let stored = |name: &str, range: &str, histories| StoredShard {
        name: name.into(),
        range: range.parse().unwrap(),
        histories,
    };
    let backed_up = |name: &str, at| branch(name, at, None, vec![snapshot(at)], Vec::new());
    let parent = protocol::Ancestor {
        shard: "db".into(),
        branch: None,
        range: KeyRange::default(),
        until: hour(10),
        restorable_from: None,
    };
    let expired = |second: Vec<History>, now| {
        let own = stored("db", "-", vec![backed_up("before", 1), backed_up("namesake", 20)]);
        let shards = [own, stored("low", "-80", vec![backed_up("a", 11)]), stored("high", "80-", second)];
        expired_with_split(&parent, &shards, 1, hour(now))
    };
    assert_eq!(expired(vec![backed_up("b", 11)], 35), ["before"]);
    for (second, now) in [(vec![backed_up("b", 11)], 34), (Vec::new(), 35), (vec![backed_up("stale", 5)], 35)] {
        assert!(expired(second, now).is_empty());
    }
}

#[test]
fn a_splits_child_keeps_the_log_before_its_first_backup_for_as_long_as_those_moments() {
    let mut child = branch("a", 10, None, vec![base(12, 1, 8..9)], vec![stream(1, Some((0, 1)), &[(0..12, 13)])]);
    child.branch.inherits = Some(Box::default());
    assert_eq!((child.windows()[0].from, child.inventory(|_| true).restorable_from), (hour(10), Some(hour(10))));
    let log_before = |now| expired(std::slice::from_ref(&child), &child, 1, hour(now)).log_before / QUARTER;
    assert_eq!([13, 35, 37].map(log_before), [0, 0, 8]);
}
