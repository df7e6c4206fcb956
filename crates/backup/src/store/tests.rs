use std::ops::Range;
use std::sync::Arc;

use age::secrecy::ExposeSecret;
use futures::TryStreamExt;
use jiff::Timestamp;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use protocol::backup::{RestorePoint, Target};
use protocol::{Branch, Cause, Location};

use super::log::Reader;
use super::prune::prune;
use super::{Access, Codec, Result, Store, catalog, stream};
use crate::format::{self, Manifest, NeededLog, PartialSegment, StreamHeader};
use crate::history;
use crate::wal::Layout;

const SEGMENT: u64 = 1 << 20;

fn new_identity() -> String {
    age::pq::Identity::generate().to_string().expose_secret().into()
}

fn store(identities: Option<&str>) -> Store {
    let codec = Codec::new(identities).unwrap();
    Store::new(Arc::new(InMemory::new()), "s3://test".into(), "shard".into(), codec)
}

/// Three parts, no two alike.
fn data() -> Vec<u8> {
    (0..9u32 << 20).map(|index| (index >> 16) as u8).collect()
}

async fn upload(store: &Store, data: &[u8]) -> format::Stream {
    stream::upload(store, "first".into(), data, |_| ()).await.unwrap()
}

async fn download(store: &Store, described: &format::Stream) -> Result<Vec<u8>> {
    Ok(stream::download(store, described).try_collect::<Vec<_>>().await?.concat())
}

async fn overwrite(store: &Store, name: &str, content: Vec<u8>) {
    store.objects.put(&store.path(name), content.into()).await.unwrap();
}

#[tokio::test]
async fn a_stream_comes_back_whole_with_any_of_the_keys_and_with_no_other() {
    let (old, new) = (new_identity(), new_identity());
    let store = store(Some(&format!("# created by age-keygen\n{old}\n")));
    let described = upload(&store, &data()).await;
    let with = |identities: Option<&str>| Store { codec: Codec::new(identities).unwrap(), ..store.clone() };
    assert!(download(&with(Some(&format!("{new}\n{old}"))), &described).await.unwrap() == data());
    for identities in [Some(new.as_str()), None] {
        assert_eq!(download(&with(identities), &described).await.unwrap_err().cause, Cause::WrongKey);
    }
}

#[tokio::test]
async fn a_part_that_is_damaged_swapped_or_missing_is_named() {
    let store = store(None);
    let (described, name) = (upload(&store, &data()).await, "data/first/00000001.zst");
    let failure = async || download(&store, &described).await.unwrap_err().message;
    let mut part = store.get(name).await.unwrap().to_vec();
    *part.last_mut().unwrap() ^= 1;
    overwrite(&store, name, part).await;
    assert!(failure().await.contains("s3://test/shard/data/first/00000001.zst is damaged"));
    overwrite(&store, name, store.get("data/first/00000000.zst").await.unwrap().into()).await;
    assert!(failure().await.contains("data/first does not match the checksum"));
    store.remove(vec![name.into()]).await.unwrap();
    assert!(failure().await.contains("00000001.zst is missing"));
}

#[tokio::test]
async fn an_object_is_never_overwritten() {
    let store = store(None);
    for content in ["the leader's", "a deposed leader's"] {
        store.create("name", content.into()).await.unwrap();
    }
    assert_eq!(store.get("name").await.unwrap(), "the leader's");
}

/// A branch with a stream of log whose every byte says which segment it is in, and a backup for each range.
async fn branch_with(shard: &Store, partials: &[(u64, Range<u64>)], backups: &[Range<u64>]) -> Store {
    let (branch, layout) = (shard.below("1"), Layout { segment_size: SEGMENT, timeline: 1, history: String::new() });
    catalog::add_branch(shard, &Branch { name: "1".into(), ..Branch::default() }).await.unwrap();
    branch
        .create_json("log/stream.json", &StreamHeader { layout: layout.clone(), ..StreamHeader::default() })
        .await
        .unwrap();
    for (number, bytes) in partials.iter().cloned() {
        let content = branch.encode(vec![number as u8 + 1; bytes.clone().count()]).await.unwrap();
        let partial =
            PartialSegment { segment: layout.segment_name(number * SEGMENT), bytes, written_at: Timestamp::UNIX_EPOCH };
        branch.create(&format!("log/stream/{}.zst", partial.name()), content).await.unwrap();
    }
    for (index, range) in backups.iter().cloned().enumerate() {
        let stream = stream::upload(&branch, index.to_string(), &b"data"[..], |_| ()).await.unwrap();
        let (log, finished_at) =
            (Some(NeededLog { stream: "stream".into(), range }), Timestamp::from_second(index as i64).unwrap());
        let manifest = Manifest { name: index.to_string(), stream, log, finished_at, ..Manifest::default() };
        branch.create_json(&format!("backups/{index}.json"), &manifest).await.unwrap();
    }
    branch
}

async fn latest(shard: &Store) -> Result<history::Choice> {
    let (location, name) = (Location::default(), String::new);
    let source =
        RestorePoint { location, namespace: name(), shard: name(), branches: Vec::new(), target: Target::Latest };
    Ok(history::choose(&catalog::histories(shard).await?, &source, Timestamp::now())?.unwrap())
}

#[tokio::test]
async fn a_segment_is_put_together_from_pieces_that_overlap_and_filled_up_with_zeros() {
    let shard = store(None);
    let branch =
        branch_with(&shard, &[(0, 0..SEGMENT), (1, 0..10), (1, 10..20), (1, 0..30), (1, 30..40)], &[0..1, 1..2]).await;
    let mut reader = Reader::new(branch, latest(&shard).await.unwrap().log.unwrap());
    let segment = reader.file("000000010000000000000001").await.unwrap().unwrap();
    assert_eq!((segment.len() as u64, segment.iter().position(|byte| *byte != 2)), (SEGMENT, Some(40)));
    for name in ["000000010000000000000002", "000000020000000000000001", "00000002.history"] {
        assert_eq!(reader.file(name).await.unwrap(), None);
    }
}

#[tokio::test]
async fn pruning_leaves_the_newest_backup_with_its_log_and_nothing_else() {
    let shard = store(None);
    let partials = [0, 1, 2].map(|number| (number, 0..SEGMENT));
    let branch = branch_with(&shard, &partials, &[0..1, SEGMENT + 5..2 * SEGMENT + 5]).await;
    upload(&branch, b"given up").await;
    let (all, later) =
        (catalog::histories(&shard).await.unwrap(), Timestamp::now() + jiff::SignedDuration::from_hours(2));
    prune(&shard, &all[0], &history::expired(&all, &all[0], 1, later), later).await.unwrap();

    let left: Vec<String> = branch.list().map_ok(|entry| entry.name).try_collect().await.unwrap();
    let partial = |number| format!("log/stream/00000001000000000000000{number}/0000000000-0001048576-0.zst");
    assert_eq!(left, ["backups/1.json", "data/1/00000000.zst", "log/stream.json", &partial(1), &partial(2)]);
    assert_eq!(latest(&shard).await.unwrap().log.unwrap().range, SEGMENT..3 * SEGMENT);
}

#[tokio::test]
async fn a_shard_whose_descriptions_are_damaged_is_not_taken_for_empty() {
    let shard = store(None);
    let branch = branch_with(&shard, &[(0, 0..SEGMENT)], &[0..1, 1..2]).await;
    shard.remove(vec!["branches/1.json".into()]).await.unwrap();
    overwrite(&branch, "backups/1.json", "{".into()).await;
    assert_eq!(latest(&shard).await.unwrap().backup.name, "0", "the log makes up for the newer backup");
    overwrite(&branch, "log/stream.json", r#"{"segmentSize": 0}"#.into()).await;
    assert_eq!(latest(&shard).await.unwrap_err().cause, Cause::BackupDamaged);
}

#[test]
fn a_secret_that_cannot_work_is_refused_before_any_request() {
    let location = Location { url: "s3://backups".into(), ..Location::default() };
    let login = |id: &str| {
        Some([("aws_access_key_id".to_owned(), id.to_owned()), ("aws_secret_access_key".into(), "b".into())].into())
    };
    let good = Access { credentials: login("a"), ..Access::default() };
    assert!(Store::open(&location, &good).is_ok());
    for (access, field) in [
        (Access { credentials: Some([("user".into(), "a".into())].into()), ..good.clone() }, "credentialsSecret"),
        (Access { credentials: login("a\nb"), ..good.clone() }, "credentialsSecret"),
        (Access { identities: Some("hunter2".into()), ..good.clone() }, "encryptionSecret"),
        (Access { authority: Some("none".into()), ..good.clone() }, "caSecret"),
    ] {
        let refusal = Store::open(&location, &access).err().unwrap().message;
        assert!(refusal.starts_with(field) && !refusal.contains("hunter2"), "{refusal}");
    }
}
