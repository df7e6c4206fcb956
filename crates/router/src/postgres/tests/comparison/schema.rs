//! A schema and its rows, from a seed. Equal values always look alike, so that no answer depends on which one is kept.

use super::choices::Choices;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Integer,
    Decimal,
    Float,
    Text,
    Mood,
    Time,
    Flag,
}

pub const KINDS: [Kind; 7] =
    [Kind::Integer, Kind::Decimal, Kind::Float, Kind::Text, Kind::Mood, Kind::Time, Kind::Flag];
pub const TEXTS: [&str; 8] = ["a", "B", "b", "", "Ä", "it's", "a b", "z\\"];
pub const SPLIT: [&str; 3] = ["one", "two", "three"];

#[derive(Clone)]
pub struct Relation {
    pub name: String,
    pub columns: Vec<(String, Kind)>,
}

pub struct Schema {
    /// It makes the relations, and fills them.
    pub script: String,
    /// The split tables come first, and then the whole one.
    pub relations: Vec<Relation>,
    /// It hides rows, so it is added last.
    pub policy: &'static str,
}

pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

impl Kind {
    pub fn literal(self, choices: &mut Choices) -> String {
        match self {
            Self::Integer => (1 + choices.below(5)).to_string(),
            Self::Decimal => choices.pick(&["0.00", "1.50", "2.25", "(-7.10)", "99999.99"]).into(),
            // Sums of these are exact, in any order.
            Self::Float => format!("{}::float8", choices.pick(&["1", "0.5", "2.25", "(-3)"])),
            Self::Text => format!("{}::text", quoted(choices.pick(&TEXTS))),
            Self::Mood => format!("'{}'::mood", choices.pick(&["sad", "calm", "glad"])),
            Self::Time => format!("'2020-0{}-01 12:00+02'::timestamptz", 1 + choices.below(4)),
            Self::Flag => choices.pick(&["true", "false"]).into(),
        }
    }

    fn sql_type(self, choices: &mut Choices, collation: &str) -> String {
        match self {
            Self::Integer => choices.pick(&["int", "smallint", "bigint", "amount"]).into(),
            Self::Decimal => choices.pick(&["numeric", "numeric(8, 2)"]).into(),
            Self::Float => choices.pick(&["float8", "real"]).into(),
            Self::Text => {
                format!("{} {}", choices.pick(&["text", "varchar(8)"]), choices.pick(&["", collation, collation]))
            }
            Self::Mood => "mood".into(),
            Self::Time => choices.pick(&["timestamptz", "timestamptz(0)"]).into(),
            Self::Flag => "bool".into(),
        }
    }
}

impl Schema {
    pub fn new(seed: u64, collations: &[&str]) -> Self {
        let choices = &mut Choices::seeded(seed);
        // With few tenants, some shards are empty.
        let (tenants, collation) = (choices.pick(&[2, 4, 6]), &format!("COLLATE \"{}\"", choices.pick(collations)));
        let mut script = "CREATE TYPE mood AS ENUM ('sad', 'calm', 'glad'); CREATE DOMAIN amount AS int CHECK (VALUE > -99);
            CREATE FUNCTION add_square(numeric, numeric) RETURNS numeric IMMUTABLE STRICT LANGUAGE sql AS 'SELECT $1 + $2 * $2';
            CREATE AGGREGATE squares(numeric) (sfunc = add_square, stype = numeric, initcond = 0);"
            .to_owned();
        let (mut relations, mut parents) = (Vec::new(), Vec::<String>::new());
        for name in SPLIT.into_iter().chain(["whole"]) {
            let key = if name == "whole" { "code" } else { "tenant_id" };
            let kinds: Vec<Kind> = KINDS.into_iter().filter(|_| !choices.one_in(3)).collect();
            let own = kinds.iter().map(|kind| (format!("{}_{}", &name[..2], *kind as u8), *kind));
            let columns: Vec<_> =
                [key, "id", "parent"].map(|it| (it.into(), Kind::Integer)).into_iter().chain(own).collect();
            let types =
                columns[3..].iter().map(|(name, kind)| format!(", {name} {}", kind.sql_type(choices, collation)));
            let types = String::from_iter(types);
            let (key_type, reference) =
                (choices.pick(&["int", "bigint"]), if name == "two" { "REFERENCES one" } else { "" });
            script += &format!(
                "CREATE TABLE {name} ({key} {key_type}, id bigserial PRIMARY KEY, parent bigint {reference}{types});"
            );
            for id in 1..=choices.pick(&[3, 8, 10, 12]) {
                let mut value = |value: &dyn Fn(&mut Choices) -> String| {
                    if choices.one_in(6) { "NULL".into() } else { value(choices) }
                };
                let (mut key, mut parent) =
                    (value(&|it| (1 + it.below(tenants)).to_string()), value(&|it| (1 + it.below(3)).to_string()));
                match (name, parent.parse::<usize>()) {
                    ("one", _) => parents.push(key.clone()),
                    ("two", Ok(place)) => key.clone_from(&parents[place - 1]),
                    _ => {}
                }
                parent.extend(kinds.iter().map(|kind| format!(", {}", value(&|it| kind.literal(it)))));
                script += &format!("INSERT INTO {name} VALUES ({key}, {id}, {parent});");
            }
            relations.push(Relation { name: name.into(), columns });
        }
        for (name, definition) in [
            ("totals", "SELECT tenant_id, count(*), max(parent) FROM two GROUP BY 1"),
            (
                "pairs",
                "SELECT one.tenant_id, three.id, three.tenant_id FROM one LEFT JOIN three ON three.parent = one.id",
            ),
            ("latest", "SELECT tenant_id, id, parent FROM one ORDER BY id DESC LIMIT 4"),
        ] {
            script += &format!("CREATE VIEW {name} (tenant_id, id, parent) AS {definition};");
            relations.push(Relation { name: name.into(), columns: relations[0].columns[..3].into() });
        }
        let policy = "ALTER TABLE three ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
            CREATE POLICY most ON three USING (id % 5 <> 0) WITH CHECK (true)";
        Self { script, relations, policy }
    }
}
