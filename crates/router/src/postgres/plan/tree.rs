//! Walks a syntax tree, to read it or to change it.

use pg_query::protobuf as ast;
use pg_query::{Node, NodeEnum};

/// A part of a tree.
pub trait Branch {
    fn collect<'a>(&'a self, nodes: &mut Vec<&'a NodeEnum>);
    fn collect_mut<'a>(&'a mut self, nodes: &mut Vec<&'a mut NodeEnum>);

    /// The outermost nodes within it.
    fn nodes(&self) -> Vec<&NodeEnum> {
        let mut nodes = Vec::new();
        self.collect(&mut nodes);
        nodes
    }

    fn nodes_mut(&mut self) -> Vec<&mut NodeEnum> {
        let mut nodes = Vec::new();
        self.collect_mut(&mut nodes);
        nodes
    }
}

impl Branch for Node {
    fn collect<'a>(&'a self, nodes: &mut Vec<&'a NodeEnum>) {
        nodes.extend(&self.node);
    }

    fn collect_mut<'a>(&'a mut self, nodes: &mut Vec<&'a mut NodeEnum>) {
        nodes.extend(&mut self.node);
    }
}

impl<T: Branch> Branch for Box<T> {
    fn collect<'a>(&'a self, nodes: &mut Vec<&'a NodeEnum>) {
        T::collect(self, nodes);
    }

    fn collect_mut<'a>(&'a mut self, nodes: &mut Vec<&'a mut NodeEnum>) {
        T::collect_mut(self, nodes);
    }
}

macro_rules! containers {
    ($($container:ident),*) => {$(
        impl<T: Branch> Branch for $container<T> {
            fn collect<'a>(&'a self, nodes: &mut Vec<&'a NodeEnum>) {
                self.iter().for_each(|it| it.collect(nodes));
            }

            fn collect_mut<'a>(&'a mut self, nodes: &mut Vec<&'a mut NodeEnum>) {
                self.iter_mut().for_each(|it| it.collect_mut(nodes));
            }
        }
    )*};
}

containers!(Option, Vec);

macro_rules! branches {
    (leaves: $($leaf:ident),*; $($kind:ident { $($field:ident),* })*) => {
        $(impl Branch for ast::$kind {
            fn collect<'a>(&'a self, nodes: &mut Vec<&'a NodeEnum>) {
                $(self.$field.collect(nodes);)*
            }

            fn collect_mut<'a>(&'a mut self, nodes: &mut Vec<&'a mut NodeEnum>) {
                $(self.$field.collect_mut(nodes);)*
            }
        })*

        /// The nodes directly within one. `None` for a kind that is not listed here, which might hide a table.
        pub fn children(node: &NodeEnum) -> Option<Vec<&NodeEnum>> {
            match node {
                $(NodeEnum::$leaf(_))|* => Some(Vec::new()),
                $(NodeEnum::$kind(it) => Some(it.nodes()),)*
                _ => None,
            }
        }

        pub fn children_mut(node: &mut NodeEnum) -> Vec<&mut NodeEnum> {
            match node {
                $(NodeEnum::$kind(it) => it.nodes_mut(),)*
                _ => Vec::new(),
            }
        }
    };
}

branches! {
    leaves: AConst, AStar, ColumnRef, CurrentOfExpr, MergeSupportFunc, ParamRef, RangeVar, SetToDefault,
        SqlvalueFunction, String;

    SelectStmt {
        with_clause, larg, rarg, distinct_clause, target_list, from_clause, where_clause, group_clause, having_clause,
        window_clause, values_lists, sort_clause, limit_offset, limit_count
    }
    InsertStmt { with_clause, select_stmt, on_conflict_clause, returning_clause }
    UpdateStmt { with_clause, target_list, from_clause, where_clause, returning_clause }
    DeleteStmt { with_clause, using_clause, where_clause, returning_clause }
    DeclareCursorStmt { query }
    CommonTableExpr { ctequery }
    JoinExpr { larg, rarg, quals }
    MergeWhenClause { condition, target_list, values }
    OnConflictClause { target_list, where_clause }
    RangeFunction { functions }
    RangeSubselect { subquery }
    RangeTableFunc { docexpr, rowexpr, namespaces, columns }
    RangeTableFuncCol { colexpr, coldefexpr }
    RangeTableSample { relation, args, repeatable }
    ReturningClause { exprs }
    WithClause { ctes }

    AArrayExpr { elements }
    AExpr { lexpr, rexpr }
    AIndices { lidx, uidx }
    AIndirection { arg, indirection }
    BoolExpr { args }
    BooleanTest { arg }
    CaseExpr { arg, args, defresult }
    CaseWhen { expr, result }
    CoalesceExpr { args }
    CollateClause { arg }
    FuncCall { args, agg_order, agg_filter, over }
    GroupingFunc { args }
    GroupingSet { content }
    List { items }
    MinMaxExpr { args }
    MultiAssignRef { source }
    NamedArgExpr { arg }
    NullTest { arg }
    ResTarget { val, indirection }
    RowExpr { args }
    SortBy { node }
    SubLink { testexpr, subselect }
    TypeCast { arg }
    WindowDef { partition_clause, order_clause, start_offset, end_offset }
    XmlExpr { named_args, args }
    XmlSerialize { expr }

    JsonAggConstructor { agg_filter, agg_order, over }
    JsonArgument { val }
    JsonArrayAgg { arg, constructor }
    JsonArrayConstructor { exprs }
    JsonArrayQueryConstructor { query }
    JsonBehavior { expr }
    JsonFuncExpr { context_item, pathspec, passing, on_empty, on_error }
    JsonIsPredicate { expr }
    JsonKeyValue { key, value }
    JsonObjectAgg { arg, constructor }
    JsonObjectConstructor { exprs }
    JsonParseExpr { expr }
    JsonScalarExpr { expr }
    JsonSerializeExpr { expr }
    JsonTable { context_item, passing }
    JsonValueExpr { raw_expr }
}

/// These nodes and all within them, in no particular order.
pub fn descendants(mut open: Vec<&NodeEnum>) -> impl Iterator<Item = &NodeEnum> {
    std::iter::from_fn(move || open.pop().inspect(|node| open.extend(children(node).into_iter().flatten())))
}

/// Calls `change` for each node, after those within it.
pub fn change_all(node: &mut NodeEnum, change: &mut impl FnMut(&mut NodeEnum)) {
    children_mut(node).into_iter().for_each(|child| change_all(child, change));
    change(node);
}
