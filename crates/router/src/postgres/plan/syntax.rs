//! Parsing, within limits, and the parts of a syntax tree.

use pg_query::protobuf::{self as ast, Token};
use pg_query::{Node, NodeEnum, ParserOptions};

use crate::postgres::error::{Report, sqlstate};

/// The longest statement that is parsed.
pub const LENGTH_LIMIT: usize = 16 << 20;
/// Decoding and planning recurse, so threads that parse need [`STACK_SIZE`] for a tree this deep.
pub const DEPTH_LIMIT: usize = 2000;
pub const STACK_SIZE: usize = 512 << 20;

pub fn parse(sql: &str) -> Result<Vec<ast::RawStmt>, Report> {
    if sql.len() > LENGTH_LIMIT {
        let message = format!("a statement of {} bytes is over the router's limit of {LENGTH_LIMIT}", sql.len());
        return Err(Report::new(sqlstate::LIMIT_EXCEEDED, message).with_hint("Send values as parameters, or use COPY."));
    }
    if sql.len() > DEPTH_LIMIT && depth(&pg_query::scan_tokens(sql).map_err(unreadable)?) > DEPTH_LIMIT {
        let message = format!("the statement is nested deeper than the router's limit of {DEPTH_LIMIT}");
        return Err(Report::new(sqlstate::TOO_COMPLEX, message));
    }
    Ok(pg_query::parse(sql, ParserOptions::DEFAULT).map_err(unreadable)?.protobuf.stmts)
}

fn unreadable(error: pg_query::Error) -> Report {
    Report::new(sqlstate::NOT_SUPPORTED, format!("the router cannot read the statement: {error}"))
}

/// One pair of brackets, or a `CASE`.
#[derive(Default)]
struct Level {
    /// The tokens of the present item of a list, each of which may nest the ones before it.
    run: usize,
    /// The depth of the deepest brackets in that item.
    inner: usize,
    /// The depth of the deepest item so far.
    deepest: usize,
    /// The keywords that nest whole lists.
    chain: usize,
}

impl Level {
    fn end_item(&mut self) {
        self.deepest = self.deepest.max(std::mem::take(&mut self.run) + std::mem::take(&mut self.inner));
    }

    fn depth(mut self) -> usize {
        self.end_item();
        self.deepest + self.chain + 1
    }
}

/// An upper bound on the depth of the tree that the tokens make, give or take a small factor.
fn depth(tokens: &[ast::ScanToken]) -> usize {
    let (mut outer, mut level, mut after_end) = (Vec::new(), Level::default(), 0);
    for token in tokens {
        match token.token() {
            _ if outer.len() > DEPTH_LIMIT => return outer.len(),
            Token::Ascii40 | Token::Ascii91 | Token::Case => outer.push(std::mem::take(&mut level)),
            Token::Ascii41 | Token::Ascii93 | Token::EndP => {
                let inner = std::mem::replace(&mut level, outer.pop().unwrap_or_default()).depth();
                (level.inner, level.run) = (level.inner.max(inner), level.run + 1);
            }
            Token::Ascii59 if outer.is_empty() => after_end = std::mem::take(&mut level).depth().max(after_end),
            Token::Ascii44 | Token::And | Token::Or | Token::When | Token::Then => level.end_item(),
            Token::Union | Token::Intersect | Token::Except | Token::Join | Token::Between => {
                level.chain += 1;
                level.end_item();
            }
            _ => level.run += 1,
        }
    }
    after_end.max(outer.into_iter().chain([level]).map(Level::depth).sum())
}

pub fn deparse(statement: NodeEnum) -> Result<String, Report> {
    statement.deparse(pg_query::DeparseOptions::default()).map_err(unreadable)
}

/// The one statement in a text.
pub fn statement(sql: &str) -> Result<NodeEnum, Report> {
    let statement = parse(sql)?.pop().and_then(|raw| raw.stmt?.node);
    statement.ok_or_else(|| Report::new(sqlstate::NOT_SUPPORTED, "the statement is empty"))
}

pub fn node(inner: NodeEnum) -> Node {
    Node { node: Some(inner) }
}

pub fn inner(node: &Option<Box<Node>>) -> Option<&NodeEnum> {
    node.as_ref()?.node.as_ref()
}

pub fn each(nodes: &[Node]) -> impl DoubleEndedIterator<Item = &NodeEnum> {
    nodes.iter().filter_map(|node| node.node.as_ref())
}

/// The parts of a name.
pub fn words(nodes: &[Node]) -> Vec<&str> {
    each(nodes)
        .filter_map(|node| if let NodeEnum::String(word) = node { Some(word.sval.as_str()) } else { None })
        .collect()
}

pub fn targets(nodes: &[Node]) -> impl Iterator<Item = &ast::ResTarget> {
    each(nodes).filter_map(|node| if let NodeEnum::ResTarget(target) = node { Some(&**target) } else { None })
}

/// Whether it is `*`, `table.*` or `(row).*`, which stand for any number of columns.
pub fn is_star(target: &ast::ResTarget) -> bool {
    let last = match inner(&target.val) {
        Some(NodeEnum::ColumnRef(it)) => each(&it.fields).next_back(),
        Some(NodeEnum::AIndirection(it)) => each(&it.indirection).next_back(),
        _ => None,
    };
    matches!(last, Some(NodeEnum::AStar(_)))
}

pub fn options(nodes: &[Node]) -> impl Iterator<Item = &ast::DefElem> {
    each(nodes).filter_map(|node| if let NodeEnum::DefElem(option) = node { Some(&**option) } else { None })
}

pub fn items(list: &NodeEnum) -> &[Node] {
    if let NodeEnum::List(list) = list { &list.items } else { &[] }
}

/// The text of a constant, or of an option's value.
pub fn constant(node: &NodeEnum) -> Option<String> {
    use ast::a_const::Val;
    Some(match node {
        NodeEnum::String(it) | NodeEnum::AConst(ast::AConst { val: Some(Val::Sval(it)), .. }) => it.sval.clone(),
        NodeEnum::Integer(it) | NodeEnum::AConst(ast::AConst { val: Some(Val::Ival(it)), .. }) => it.ival.to_string(),
        NodeEnum::Float(it) | NodeEnum::AConst(ast::AConst { val: Some(Val::Fval(it)), .. }) => it.fval.clone(),
        NodeEnum::Boolean(it) | NodeEnum::AConst(ast::AConst { val: Some(Val::Boolval(it)), .. }) => {
            it.boolval.to_string()
        }
        NodeEnum::TypeCast(cast) => constant(inner(&cast.arg)?)?,
        _ => return None,
    })
}

/// An option's value. One that is only named is on.
pub fn option(nodes: &[Node], name: &str) -> Option<String> {
    let option = options(nodes).filter(|option| option.defname == name).last()?;
    Some(inner(&option.arg).and_then(constant).unwrap_or_else(|| "true".into()))
}

pub fn is_on(nodes: &[Node], name: &str) -> bool {
    option(nodes, name).is_some_and(|value| !["false", "off", "0"].contains(&value.to_lowercase().as_str()))
}

pub fn select(sql: &str) -> Result<ast::SelectStmt, Report> {
    let NodeEnum::SelectStmt(select) = statement(sql)? else { return Err(unexpected()) };
    Ok(*select)
}

pub fn expression(sql: &str) -> Result<NodeEnum, Report> {
    select(&format!("SELECT WHERE {sql}"))?.where_clause.and_then(|it| it.node).ok_or_else(unexpected)
}

pub fn sql_of_select(select: &ast::SelectStmt) -> Result<String, Report> {
    deparse(NodeEnum::SelectStmt(select.clone().into()))
}

/// The text of an expression.
pub fn sql_of(expression: &NodeEnum) -> Result<String, Report> {
    let only = ast::SelectStmt { where_clause: Some(node(expression.clone()).into()), ..empty_select() };
    Ok(deparse(NodeEnum::SelectStmt(only.into()))?.trim_start_matches("SELECT WHERE ").into())
}

pub fn unexpected() -> Report {
    Report::new(sqlstate::NOT_SUPPORTED, "the router cannot divide this statement among shards")
}

pub fn empty_select() -> ast::SelectStmt {
    let (op, limit_option) = (ast::SetOperation::SetopNone.into(), ast::LimitOption::Default.into());
    ast::SelectStmt { op, limit_option, ..Default::default() }
}

pub fn word(sval: &str) -> Node {
    node(NodeEnum::String(ast::String { sval: sval.into() }))
}

pub fn column(name: &[&str]) -> NodeEnum {
    NodeEnum::ColumnRef(ast::ColumnRef { fields: name.iter().map(|it| word(it)).collect(), location: -1 })
}

pub fn integer(value: usize) -> NodeEnum {
    let val = Some(ast::a_const::Val::Ival(ast::Integer { ival: value.try_into().unwrap_or(i32::MAX) }));
    NodeEnum::AConst(ast::AConst { val, isnull: false, location: -1 })
}

/// An item of a select list. An empty name is none.
pub fn target(value: NodeEnum, name: &str) -> Node {
    let target = ast::ResTarget { name: name.into(), val: Some(node(value).into()), ..Default::default() };
    node(NodeEnum::ResTarget(target.into()))
}

pub fn add_condition(clause: &mut Option<Box<Node>>, condition: NodeEnum) {
    let all = match clause.take() {
        None => condition,
        Some(given) => {
            let (boolop, args) = (ast::BoolExprType::AndExpr.into(), vec![*given, node(condition)]);
            NodeEnum::BoolExpr(ast::BoolExpr { boolop, args, ..Default::default() }.into())
        }
    };
    *clause = Some(node(all).into());
}

/// The conditions that `AND` joins.
pub fn conjuncts(condition: Option<&NodeEnum>) -> Vec<&NodeEnum> {
    match condition {
        Some(NodeEnum::BoolExpr(all)) if all.boolop() == ast::BoolExprType::AndExpr => {
            each(&all.args).flat_map(|part| conjuncts(Some(part))).collect()
        }
        other => Vec::from_iter(other),
    }
}

/// The name by which a query refers to a table in its `FROM`.
pub fn alias_of(relation: &ast::RangeVar) -> &str {
    relation.alias.as_ref().map_or(&relation.relname, |alias| &alias.aliasname)
}

/// The name that an item of `ORDER BY`, `GROUP BY` or `DISTINCT ON` consists of.
pub fn bare_name(item: &NodeEnum) -> Option<&String> {
    match item {
        NodeEnum::SortBy(it) => bare_name(inner(&it.node)?),
        NodeEnum::ColumnRef(it) => match &it.fields[..] {
            [Node { node: Some(NodeEnum::String(name)) }] => Some(&name.sval),
            _ => None,
        },
        _ => None,
    }
}
