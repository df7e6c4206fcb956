//! The scripts that clients have sent. A client expects each to stay known, but another shard or a new leader lacks it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Mutex;

use bytes::Bytes;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::commands::{Command, Kind};
use super::connection::Connection;
use super::resp::Request;
use crate::lock;

/// Past these, all are forgotten. Clients then get `NOSCRIPT`, and send theirs again.
const SIZE_LIMIT: usize = 16 << 20;
const COUNT_LIMIT: usize = 4096;

pub type Digest = [u8; 20];

/// With their size.
#[derive(Default)]
pub struct Scripts(Mutex<(HashMap<Digest, Bytes>, usize)>);

impl Scripts {
    /// The request to send in the place of a client's.
    pub fn prepare<'a>(&self, command: &Command, request: &'a Request, connection: &Connection) -> Cow<'a, Request> {
        let is_new = |digest| {
            let mut sent = lock(&connection.scripts);
            if sent.len() > COUNT_LIMIT {
                sent.clear();
            }
            sent.insert(digest)
        };
        match (command.kind, command.name.as_str()) {
            (Kind::Eval, _) => _ = is_new(self.keep(request.word(1))),
            (Kind::Everywhere(_), "script|load") => _ = is_new(self.keep(request.word(2))),
            (Kind::Everywhere(_), "script|flush") => *lock(&self.0) = Default::default(),
            (Kind::EvalSha, name) => {
                let mut digest = Digest::default();
                let script = hex::decode_to_slice(request.word(1), &mut digest)
                    .ok()
                    .and_then(|()| lock(&self.0).0.get(&digest).cloned());
                if let Some(script) = script.filter(|_| is_new(digest)) {
                    return Cow::Owned(Request::of(
                        &[&[name.replace("sha", "").as_bytes(), &script], &request.words()[2..]].concat(),
                    ));
                }
            }
            _ => {}
        }
        Cow::Borrowed(request)
    }

    fn keep(&self, script: &[u8]) -> Digest {
        let digest = digest(&SHA1_FOR_LEGACY_USE_ONLY, script).as_ref().try_into().unwrap_or_default();
        let (known, size) = &mut *lock(&self.0);
        if !known.contains_key(&digest) && script.len() < SIZE_LIMIT {
            if *size + script.len() > SIZE_LIMIT || known.len() >= COUNT_LIMIT {
                (*known, *size) = Default::default();
            }
            *size += script.len();
            known.insert(digest, Bytes::copy_from_slice(script));
        }
        digest
    }
}
