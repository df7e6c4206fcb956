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

/// Whether it is `*` or `table.*`, which stand for any number of columns.
pub fn is_star(target: &ast::ResTarget) -> bool {
    matches!(inner(&target.val), Some(NodeEnum::ColumnRef(it)) if words(&it.fields).len() < it.fields.len())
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

/// Collects the expressions directly within one.
#[derive(Default)]
struct Operands<'a>(Vec<&'a NodeEnum>);

impl<'a> Operands<'a> {
    fn one(mut self, node: &'a Option<Box<Node>>) -> Self {
        self.0.extend(inner(node));
        self
    }

    fn all(mut self, nodes: &'a [Node]) -> Self {
        self.0.extend(each(nodes));
        self
    }

    fn window(self, window: Option<&'a ast::WindowDef>) -> Self {
        let Some(it) = window else { return self };
        self.all(&it.partition_clause).all(&it.order_clause).one(&it.start_offset).one(&it.end_offset)
    }

    fn json(self, value: &'a Option<Box<ast::JsonValueExpr>>) -> Self {
        value.iter().fold(self, |all, value| all.one(&value.raw_expr))
    }

    fn json_aggregate(self, aggregate: &'a Option<Box<ast::JsonAggConstructor>>) -> Self {
        aggregate.iter().fold(self, |all, it| all.one(&it.agg_filter).all(&it.agg_order).window(it.over.as_deref()))
    }

    fn behaviour(self, behaviour: &'a Option<Box<ast::JsonBehavior>>) -> Self {
        behaviour.iter().fold(self, |all, it| all.one(&it.expr))
    }
}

/// The expressions directly within one, without its subqueries. `None` for a kind of node that is not listed here,
/// which might hide a table.
pub fn operands(node: &NodeEnum) -> Option<Vec<&NodeEnum>> {
    use NodeEnum::*;
    let none = Operands::default();
    let operands = match node {
        ColumnRef(_)
        | ParamRef(_)
        | AConst(_)
        | AStar(_)
        | String(_)
        | SetToDefault(_)
        | SqlvalueFunction(_)
        | CurrentOfExpr(_)
        | MergeSupportFunc(_)
        | JsonArrayQueryConstructor(_) => none,
        AArrayExpr(it) => none.all(&it.elements),
        AExpr(it) => none.one(&it.lexpr).one(&it.rexpr),
        AIndices(it) => none.one(&it.lidx).one(&it.uidx),
        AIndirection(it) => none.one(&it.arg).all(&it.indirection),
        BoolExpr(it) => none.all(&it.args),
        BooleanTest(it) => none.one(&it.arg),
        CaseExpr(it) => none.one(&it.arg).all(&it.args).one(&it.defresult),
        CaseWhen(it) => none.one(&it.expr).one(&it.result),
        CoalesceExpr(it) => none.all(&it.args),
        CollateClause(it) => none.one(&it.arg),
        FuncCall(it) => none.all(&it.args).all(&it.agg_order).one(&it.agg_filter).window(it.over.as_deref()),
        GroupingFunc(it) => none.all(&it.args),
        GroupingSet(it) => none.all(&it.content),
        List(it) => none.all(&it.items),
        MinMaxExpr(it) => none.all(&it.args),
        MultiAssignRef(it) => none.one(&it.source),
        NamedArgExpr(it) => none.one(&it.arg),
        NullTest(it) => none.one(&it.arg),
        ResTarget(it) => none.one(&it.val).all(&it.indirection),
        RowExpr(it) => none.all(&it.args),
        SortBy(it) => none.one(&it.node),
        SubLink(it) => none.one(&it.testexpr),
        TypeCast(it) => none.one(&it.arg),
        WindowDef(it) => none.window(Some(it)),
        MergeWhenClause(it) => none.one(&it.condition).all(&it.target_list).all(&it.values),
        RangeFunction(it) => none.all(&it.functions),
        RangeTableFunc(it) => none.one(&it.docexpr).one(&it.rowexpr).all(&it.namespaces).all(&it.columns),
        RangeTableFuncCol(it) => none.one(&it.colexpr).one(&it.coldefexpr),
        XmlExpr(it) => none.all(&it.named_args).all(&it.args),
        XmlSerialize(it) => none.one(&it.expr),
        JsonArgument(it) => none.json(&it.val),
        JsonArrayAgg(it) => none.json(&it.arg).json_aggregate(&it.constructor),
        JsonArrayConstructor(it) => none.all(&it.exprs),
        JsonFuncExpr(it) => none
            .json(&it.context_item)
            .one(&it.pathspec)
            .all(&it.passing)
            .behaviour(&it.on_empty)
            .behaviour(&it.on_error),
        JsonIsPredicate(it) => none.one(&it.expr),
        JsonKeyValue(it) => none.one(&it.key).json(&it.value),
        JsonObjectAgg(it) => {
            it.arg.iter().fold(none, |all, pair| all.one(&pair.key).json(&pair.value)).json_aggregate(&it.constructor)
        }
        JsonObjectConstructor(it) => none.all(&it.exprs),
        JsonParseExpr(it) => none.json(&it.expr),
        JsonScalarExpr(it) => none.one(&it.expr),
        JsonSerializeExpr(it) => none.json(&it.expr),
        JsonTable(it) => none.json(&it.context_item).all(&it.passing),
        JsonValueExpr(it) => none.one(&it.raw_expr),
        _ => return None,
    };
    Some(operands.0)
}
