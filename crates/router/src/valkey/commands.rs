//! What the server's `COMMAND` says of each command, and what the router has to do for it.

use std::collections::HashMap;

use bytes::Bytes;

use super::resp::{self, Request, field, items, number, text};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// It runs on the one shard that has all of its keys.
    Keys,
    Eval,
    EvalSha,
    Sort,
    /// It waits for its keys, on a connection of its own.
    Blocking,
    /// Each shard is sent its own keys.
    Get,
    Count,
    /// Every shard runs it.
    Everywhere(Merge),
    Scan,
    /// Every shard would answer alike.
    Any,
    /// It is about channels, which are the first shard's.
    Channels,
    Subscribe,
    Unsubscribe,
    /// The router answers it, from the session's state.
    Session,
    Transaction,
    Refused(&'static str),
}

/// How the shards' replies become one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Merge {
    First,
    /// The reply of any that has no error.
    Any,
    Size,
    Keys,
    RandomKey,
    Scripts,
    Info,
}

pub struct Command {
    /// In lowercase, and `client|id` for a subcommand.
    pub name: String,
    pub kind: Kind,
    /// Whether followers may have to get something.
    pub writes: bool,
    arity: i64,
    keys: Vec<KeySpec>,
    subcommands: Commands,
}

#[derive(Default)]
pub struct Commands(HashMap<Vec<u8>, Command>);

/// As `COMMAND` gives it. A negative place counts from the end.
struct KeySpec {
    begin: Begin,
    find: Find,
}

enum Begin {
    Index(i64),
    Keyword { word: String, from: i64 },
}

enum Find {
    Range { last: i64, step: i64, limit: i64 },
    Counted { count_at: i64, first: i64, step: i64 },
}

const ASK_A_SHARD: &str = "it is about one server or its connection; connect to a shard";

fn kind(name: &str, has_flag: impl Fn(&str) -> bool) -> Kind {
    use Merge::*;
    match name {
        "auth" | "hello" | "select" | "reset" | "quit" | "ping" | "asking" | "readonly" | "readwrite" => Kind::Session,
        "client|id" | "client|info" | "client|getname" | "client|setname" | "client|setinfo" | "client|capa" => {
            Kind::Session
        }
        "cluster|slots" | "cluster|shards" | "cluster|nodes" | "cluster|info" | "cluster|myid" => Kind::Session,
        "multi" | "exec" | "discard" | "watch" | "unwatch" => Kind::Transaction,
        "eval" | "eval_ro" => Kind::Eval,
        "evalsha" | "evalsha_ro" => Kind::EvalSha,
        "sort" | "sort_ro" => Kind::Sort,
        "mget" => Kind::Get,
        "del" | "unlink" | "exists" | "touch" => Kind::Count,
        "scan" => Kind::Scan,
        "flushall" | "flushdb" | "swapdb" | "script|load" | "script|flush" => Kind::Everywhere(First),
        "function|load" | "function|delete" | "function|flush" | "function|restore" => Kind::Everywhere(First),
        "script|show" => Kind::Everywhere(Any),
        "dbsize" => Kind::Everywhere(Size),
        "keys" => Kind::Everywhere(Keys),
        "randomkey" => Kind::Everywhere(RandomKey),
        "script|exists" => Kind::Everywhere(Scripts),
        "info" => Kind::Everywhere(Info),
        "subscribe" | "psubscribe" | "ssubscribe" => Kind::Subscribe,
        "unsubscribe" | "punsubscribe" | "sunsubscribe" => Kind::Unsubscribe,
        "publish" | "spublish" => Kind::Channels,
        _ if name.starts_with("pubsub|") => Kind::Channels,
        "echo" | "time" | "lolwut" | "config|get" | "function|list" | "function|dump" | "acl|whoami" | "acl|cat" => {
            Kind::Any
        }
        _ if name.starts_with("command") || name.ends_with("|help") => Kind::Any,
        "wait" | "waitaof" => {
            Kind::Refused("the router itself waits for followers, unless durability is Async; leave it out")
        }
        "migrate" | "script|debug" | "script|kill" | "function|kill" => Kind::Refused(ASK_A_SHARD),
        _ if has_flag("admin") || name.starts_with("client|") || name.starts_with("cluster|") => {
            Kind::Refused(ASK_A_SHARD)
        }
        _ if has_flag("blocking") => Kind::Blocking,
        _ => Kind::Keys,
    }
}

impl KeySpec {
    fn read(spec: &[u8]) -> Option<Self> {
        let [begin, find] = ["begin_search", "find_keys"].map(|name| field(field(spec, name), "spec"));
        let get = |map, name| number(text(field(map, name)));
        let keyword = || {
            Some(Begin::Keyword {
                word: String::from_utf8_lossy(text(field(begin, "keyword"))).into(),
                from: get(begin, "startfrom")?,
            })
        };
        let step = get(find, "keystep").filter(|step| *step > 0)?;
        let find = match get(find, "lastkey") {
            Some(last) => Find::Range { last, step, limit: get(find, "limit")? },
            None => Find::Counted { count_at: get(find, "keynumidx")?, first: get(find, "firstkey")?, step },
        };
        Some(Self { begin: get(begin, "index").map(Begin::Index).or_else(keyword)?, find })
    }

    /// `None` if the request has no such keys, or is one that the server will refuse.
    fn places(&self, request: &Request) -> Option<impl Iterator<Item = usize> + use<>> {
        let (length, word) = (request.len() as i64, |place: i64| request.word(place as usize));
        let start = match &self.begin {
            Begin::Index(index) => *index,
            Begin::Keyword { word, from: from @ 0.. } => (*from..length).find(|it| request.is(*it as usize, word))? + 1,
            Begin::Keyword { word, from } => (1..=length + from).rfind(|it| request.is(*it as usize, word))? + 1,
        };
        let (first, last, step) = match self.find {
            Find::Range { last: last @ 0.., step, .. } => (start, start + last, step),
            Find::Range { last, step, limit: ..=1 } => (start, length + last, step),
            Find::Range { last, step, limit } => (start, start + (length - start) / limit + last, step),
            Find::Counted { count_at, first, step } => {
                let count = number(word(start + count_at)).filter(|count| (0..length).contains(count))?;
                (start + first, start + first + (count - 1) * step, step)
            }
        };
        (last < length).then(|| (first..=last).step_by(step as usize).map(|place| place as usize))
    }
}

impl Command {
    fn read(entry: &[u8]) -> Option<Self> {
        let [name, arity, flags, _, _, _, _, _, keys, subcommands, ..] = items(entry)[..] else { return None };
        let (name, flags) = (String::from_utf8_lossy(text(name)).to_lowercase(), items(flags));
        let has_flag = |wanted: &str| flags.iter().any(|flag| text(flag) == wanted.as_bytes());
        let keys: Vec<KeySpec> = items(keys).into_iter().filter_map(KeySpec::read).collect();
        // A script has no flag that says whether it writes.
        let writes = has_flag("write") || ["eval", "evalsha", "fcall"].contains(&name.as_str());
        let (kind, subcommands) = (kind(&name, has_flag), Commands::read(subcommands));
        Some(Self { kind, writes, arity: number(text(arity))?, keys, subcommands, name })
    }

    /// Where its keys stand in a request.
    pub fn keys(&self, request: &Request) -> impl Iterator<Item = usize> {
        self.keys.iter().filter_map(|spec| spec.places(request)).flatten()
    }

    pub fn takes_keys(&self) -> bool {
        !self.keys.is_empty()
    }
}

fn quote(word: &[u8]) -> String {
    String::from_utf8_lossy(&word[..word.len().min(128)]).into()
}

impl Commands {
    pub fn read(reply: &[u8]) -> Self {
        let named = |command: Command| (command.name.rsplit('|').next().unwrap_or_default().into(), command);
        Self(items(reply).into_iter().filter_map(Command::read).map(named).collect())
    }

    fn named(&self, name: &[u8]) -> Option<&Command> {
        let mut buffer = [0; 64];
        let lowercase = buffer.get_mut(..name.len())?;
        lowercase.copy_from_slice(name);
        lowercase.make_ascii_lowercase();
        self.0.get(&*lowercase)
    }

    /// The error is a server's. Some unknown commands would make a server close the connection, so none is sent.
    pub fn find(&self, request: &Request) -> Result<&Command, Bytes> {
        let mut command = self.named(request.word(0)).ok_or_else(|| {
            let arguments = (1..request.len().min(9)).map(|place| format!("'{}' ", quote(request.word(place))));
            let (name, arguments) = (quote(request.word(0)), String::from_iter(arguments));
            resp::error(format!("ERR unknown command '{name}', with args beginning with: {arguments}"))
        })?;
        if request.len() > 1 && !command.subcommands.0.is_empty() {
            let unknown = || {
                format!(
                    "ERR unknown subcommand '{}'. Try {} HELP.",
                    quote(request.word(1)),
                    command.name.to_uppercase()
                )
            };
            command = command.subcommands.named(request.word(1)).ok_or_else(|| resp::error(unknown()))?;
        }
        let length = request.len() as i64;
        match command.arity {
            arity if length == arity || (arity < 0 && length >= -arity) => Ok(command),
            _ => Err(wrong_arity(&command.name)),
        }
    }
}

pub fn wrong_arity(name: &str) -> Bytes {
    resp::error(format!("ERR wrong number of arguments for '{name}' command"))
}
