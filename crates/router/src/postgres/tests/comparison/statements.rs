//! Statements whose answer depends on nothing but the data. Many of their conditions look as if they confined a table
//! to a shard, and do not.

use super::choices::Choices;
use super::schema::{KINDS, Kind, Relation, SPLIT, Schema, TEXTS};

#[derive(Debug)]
pub enum Value {
    Integer(i32),
    Text(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Simple,
    Text,
    Binary,
}

#[derive(Debug)]
pub struct Statement {
    pub sql: String,
    pub values: Vec<Value>,
    pub protocol: Protocol,
    pub is_ordered: bool,
    /// The table that it writes.
    pub writes: Option<String>,
}

pub struct Generator<'a> {
    choices: &'a mut Choices,
    /// With the common table expressions that are in scope.
    relations: Vec<Relation>,
    protocol: Protocol,
    values: Vec<Value>,
    aliases: u32,
}

/// The columns that an expression can use.
type Scope = Vec<(String, Kind)>;

fn columns(relation: &Relation, alias: &str) -> Scope {
    relation.columns.iter().map(|(name, kind)| (format!("{alias}.{name}"), *kind)).collect()
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

fn result(name: String, kinds: &[Kind]) -> Relation {
    Relation { name, columns: kinds.iter().enumerate().map(|(place, kind)| (format!("c{place}"), *kind)).collect() }
}

impl Generator<'_> {
    pub fn statement(schema: &Schema, choices: &mut Choices) -> Statement {
        let protocol = choices.pick(&[Protocol::Simple, Protocol::Text, Protocol::Binary]);
        let mut this =
            Generator { choices, relations: schema.relations.clone(), protocol, values: Vec::new(), aliases: 0 };
        let (sql, writes, is_ordered) = if this.choices.one_in(10) {
            let table = this.choices.pick(&schema.relations[..=SPLIT.len()]);
            (this.write(&table), Some(table.name), false)
        } else {
            let (kinds, depth, is_ordered) = (this.kinds(), this.choices.pick(&[0, 1, 1, 2]), this.choices.one_in(2));
            (this.query(&kinds, &Scope::new(), depth, is_ordered), None, is_ordered)
        };
        Statement { sql, values: this.values, protocol, is_ordered, writes }
    }

    fn kind(&mut self) -> Kind {
        if self.choices.one_in(2) { self.choices.pick(&KINDS) } else { Kind::Integer }
    }

    fn kinds(&mut self) -> Vec<Kind> {
        (0..=self.choices.below(3)).map(|_| self.kind()).collect()
    }

    fn alias(&mut self) -> String {
        self.aliases += 1;
        format!("t{}", self.aliases)
    }

    fn constant(&mut self, kind: Kind) -> String {
        let (value, cast) = match kind {
            _ if self.protocol == Protocol::Simple || !self.choices.one_in(2) => return kind.literal(self.choices),
            Kind::Integer => (Value::Integer(self.choices.below(6) as i32), "int"),
            Kind::Text => (Value::Text(self.choices.pick(&TEXTS)), "text"),
            _ => return kind.literal(self.choices),
        };
        self.values.push(value);
        format!("${}::{cast}", self.values.len())
    }

    fn column(&mut self, kind: Kind, scope: &Scope) -> String {
        let fitting = scope.iter().filter(|(_, it)| *it == kind).map(|(name, _)| name);
        let fitting: Vec<&String> = fitting.clone().chain(fitting.filter(|name| name.ends_with("tenant_id"))).collect();
        // A bare number would count off a column in `GROUP BY` or `ORDER BY`.
        if fitting.is_empty() {
            format!("COALESCE({})", kind.literal(self.choices))
        } else {
            self.choices.pick(&fitting).clone()
        }
    }

    fn expression(&mut self, kind: Kind, scope: &Scope, depth: u32) -> String {
        let column = self.column(kind, scope);
        match (self.choices.below(12), kind) {
            (6, _) => format!("COALESCE({column}, {})", self.constant(kind)),
            (7, _) => {
                format!("CASE WHEN {} THEN {column} ELSE {} END", self.condition(scope, 0), self.column(kind, scope))
            }
            (8, Kind::Integer | Kind::Decimal | Kind::Float) => format!("({column} + {})", self.column(kind, scope)),
            (8, Kind::Text) => format!("upper({column} || {})", self.constant(kind)),
            (8, Kind::Time) => format!("({column} + interval '1 month')"),
            (9, Kind::Integer) => format!("length({})", self.column(Kind::Text, scope)),
            (9, Kind::Text) => {
                format!("concat({}, {})", self.column(Kind::Mood, scope), self.column(Kind::Decimal, scope))
            }
            (10, _) => format!("GREATEST({column}, {})", self.column(kind, scope)),
            (11, _) if depth > 0 => {
                format!("(SELECT * FROM ({}) s ORDER BY 1 LIMIT 1)", self.query(&[kind], scope, depth - 1, false))
            }
            _ => column,
        }
    }

    fn condition(&mut self, scope: &Scope, depth: u32) -> String {
        let kind = self.kind();
        let column = self.column(kind, scope);
        match self.choices.below(if depth == 0 { 9 } else { 18 }) {
            0 => format!("{column} IS {}NULL", self.choices.pick(&["NOT ", "NOT ", ""])),
            1 | 2 => format!("{column} = {}", self.constant(kind)),
            3 | 4 => format!("{column} = {}", self.column(kind, scope)),
            5 => format!("{column} IN ({}, {})", self.constant(kind), self.constant(kind)),
            6 | 7 => format!(
                "{column} {} {}",
                self.choices.pick(&["<", ">=", "<>", "IS DISTINCT FROM"]),
                self.constant(kind)
            ),
            8 => format!("{column} <= {}", self.column(kind, scope)),
            9..12 => {
                let (first, operator) = (self.condition(scope, depth - 1), self.choices.pick(&["AND", "OR"]));
                format!("({first} {operator} {})", self.condition(scope, depth - 1))
            }
            12 => format!("NOT ({})", self.condition(scope, depth - 1)),
            13..16 => {
                let operator = self.choices.pick(&["IN", "IN", "NOT IN", "> ALL", "<= ANY"]);
                format!("{column} {operator} ({})", self.query(&[kind], scope, depth - 1, false))
            }
            _ => {
                format!("{}EXISTS ({})", self.choices.pick(&["", "NOT "]), self.query(&[kind], scope, depth - 1, false))
            }
        }
    }

    /// `ordered` admits aggregates that a window cannot have.
    fn aggregate(&mut self, kind: Kind, scope: &Scope, ordered: bool) -> String {
        let (argument, any) = (self.expression(kind, scope, 0), self.kind());
        let distinct = if ordered && self.choices.one_in(4) { "DISTINCT " } else { "" };
        let call = match (self.choices.below(if ordered { 6 } else { 4 }), kind) {
            (0, Kind::Integer) => format!("count({distinct}COALESCE({argument}, 0))"),
            (1, Kind::Integer) => format!("count({distinct}{}) + 0 * count({argument})", self.column(any, scope)),
            (0..2, Kind::Decimal | Kind::Float) => format!("sum({distinct}{argument})"),
            (4, Kind::Integer) => format!("sum({distinct}{argument})::bigint"),
            (4, Kind::Decimal) => format!("round({}({argument}), 2)", self.choices.pick(&["avg", "squares", "stddev"])),
            (4, Kind::Text) => format!("string_agg({argument}, ',' ORDER BY {argument})"),
            (5, _) => format!("percentile_disc(0.5) WITHIN GROUP (ORDER BY {argument})"),
            (_, Kind::Flag) => format!("{}({argument})", self.choices.pick(&["bool_or", "every"])),
            _ => format!("{}({argument})", self.choices.pick(&["min", "max"])),
        };
        let takes_filter = call.ends_with(')') && !call.starts_with("round");
        if takes_filter && self.choices.one_in(5) {
            format!("{call} FILTER (WHERE {})", self.condition(scope, 0))
        } else {
            call
        }
    }

    fn window(&mut self, kind: Kind, scope: &Scope) -> String {
        let call = match (self.choices.below(3), kind) {
            (0, Kind::Integer) => self.choices.pick(&["count(*)", "rank()", "dense_rank()"]).into(),
            (_, Kind::Integer) => format!("max({})", self.column(kind, scope)),
            _ => self.aggregate(kind, scope, false),
        };
        let mut clause = |words: &str| {
            let kind = self.kind();
            if self.choices.one_in(2) { format!("{words} {} ", self.column(kind, scope)) } else { String::new() }
        };
        format!("{call} OVER ({}{})", clause("PARTITION BY"), clause("ORDER BY"))
    }

    fn source(&mut self, lateral: &Scope, depth: u32) -> (String, Scope) {
        let alias = self.alias();
        let relation = match self.choices.below(if depth == 0 { 2 } else { 3 }) {
            0 => self.choices.pick(&self.relations[..SPLIT.len()]),
            1 => self.choices.pick(&self.relations),
            _ => {
                let (kinds, word) =
                    ([vec![Kind::Integer], self.kinds()].concat(), if lateral.is_empty() { "" } else { "LATERAL " });
                result(format!("{word}({})", self.query(&kinds, lateral, depth - 1, false)), &kinds)
            }
        };
        (format!("{} {alias}", relation.name), columns(&relation, &alias))
    }

    fn from(&mut self, depth: u32) -> (String, Scope) {
        let (mut sql, mut scope) = self.source(&Scope::new(), depth);
        for _ in 0..self.choices.pick(&[0, 0, 1, 1, 2]) {
            let kind = self.choices.pick(&["INNER", "INNER", "LEFT", "LEFT", "RIGHT", "FULL"]);
            let lateral =
                if ["INNER", "LEFT"].contains(&kind) && self.choices.one_in(2) { scope.clone() } else { Scope::new() };
            let (source, own) = self.source(&lateral, depth);
            sql += &format!(
                " {kind} JOIN {source} ON {} = {}",
                self.column(Kind::Integer, &scope),
                self.column(Kind::Integer, &own)
            );
            scope.extend(own);
            if self.choices.one_in(3) {
                sql += &format!(" AND {}", self.condition(&scope, 0));
            }
        }
        (sql, scope)
    }

    /// Its columns are `c0`, `c1` and so on.
    fn select(&mut self, kinds: &[Kind], outer: &Scope, depth: u32, distinct: &str) -> String {
        let (mut sql, own) = self.from(depth);
        let scope = [&own[..], outer].concat();
        if !self.choices.one_in(3) {
            sql += &format!(" WHERE {}", self.condition(&scope, depth));
        }
        let mut groups = Vec::new();
        let form = self.choices.below(6);
        let values = kinds.iter().map(|kind| match form {
            // An aggregate of constants alone would still be this query's.
            2..4 if self.choices.one_in(2) => self.aggregate(*kind, &own, true),
            2..4 => groups.push_mut(self.column(*kind, &own)).clone(),
            4 if self.choices.one_in(2) => self.window(*kind, &own),
            _ => self.expression(*kind, &scope, depth),
        });
        let values = list(values.enumerate().map(|(place, value)| format!("{value} AS c{place}")));
        if !groups.is_empty() {
            groups.extend(self.choices.one_in(3).then(|| self.column(Kind::Integer, &own)));
            let (start, end) = self.choices.pick(&[("", ""), ("", ""), ("", ""), ("ROLLUP (", ")"), ("CUBE (", ")")]);
            sql += &format!(" GROUP BY {start}{}{end}", list(groups));
            if self.choices.one_in(3) {
                sql += &format!(
                    " HAVING {} > {}",
                    self.aggregate(Kind::Integer, &own, true),
                    self.constant(Kind::Integer)
                );
            }
        }
        format!("SELECT {distinct}{values} FROM {sql}")
    }

    fn query(&mut self, kinds: &[Kind], outer: &Scope, depth: u32, mut is_ordered: bool) -> String {
        let mut sql = match self.choices.below(if depth == 0 { 8 } else { 12 }) {
            0..6 => self.select(kinds, outer, depth, ""),
            6 => self.select(kinds, outer, depth, "DISTINCT "),
            7 => {
                is_ordered = true;
                self.select(kinds, outer, depth, "DISTINCT ON (c0) ")
            }
            8 | 9 => {
                let operator = self.choices.pick(&["UNION ALL", "UNION", "INTERSECT", "EXCEPT", "EXCEPT ALL"]);
                let [left, right] = [(); 2].map(|()| self.query(kinds, outer, depth - 1, false));
                format!("({left}) {operator} ({right})")
            }
            _ => self.with(kinds, outer, depth),
        };
        let has_limit = self.choices.one_in(4);
        if is_ordered || has_limit {
            let directions = ["", " DESC", " NULLS FIRST", " DESC NULLS LAST"];
            sql += &format!(
                " ORDER BY {}",
                list((1..=kinds.len()).map(|it| format!("{it}{}", self.choices.pick(&directions))))
            );
        }
        if has_limit {
            let count = self.constant(Kind::Integer);
            sql += &match self.choices.below(3) {
                0 => format!(" LIMIT {count}"),
                1 => format!(" LIMIT {count} OFFSET {}", self.constant(Kind::Integer)),
                _ => format!(" FETCH FIRST ({count}) ROWS WITH TIES"),
            };
        }
        sql
    }

    fn with(&mut self, kinds: &[Kind], outer: &Scope, depth: u32) -> String {
        let (name, own) = (self.alias(), [Kind::Integer; 2]);
        let mut definition = format!("({})", self.query(&own, outer, depth - 1, false));
        if self.choices.one_in(3) {
            let step = format!("SELECT two.id, c1 FROM {name} JOIN two ON two.parent = c0");
            definition = format!("(SELECT c0::bigint, c1 FROM {definition} s UNION {step})");
        }
        self.relations.extend([(); 4].map(|()| result(name.clone(), &own)));
        let select = self.select(kinds, outer, depth - 1, "");
        self.relations.retain(|relation| relation.name != name);
        format!("WITH RECURSIVE {name} AS {}{definition} {select}", self.choices.pick(&["", "MATERIALIZED "]))
    }

    fn write(&mut self, table: &Relation) -> String {
        let (name, scope, (column, kind)) = (&table.name, columns(table, "w"), table.columns.last().unwrap().clone());
        match self.choices.below(3) {
            // The others have a foreign key, or rows that it refers to.
            0 if name != "one" => format!("DELETE FROM {name} w WHERE {} RETURNING *", self.condition(&scope, 1)),
            1 if name != "two" => {
                let rows = self.query(&[Kind::Integer, Kind::Integer], &Scope::new(), 1, false);
                let id = "100 + row_number() OVER (ORDER BY c0, c1)";
                format!("INSERT INTO {name} SELECT c0, {id}, c1 FROM ({rows}) s RETURNING *")
            }
            _ => {
                let value = self.expression(kind, &scope, 1);
                format!("UPDATE {name} w SET {column} = {value} WHERE {} RETURNING *", self.condition(&scope, 1))
            }
        }
    }
}
