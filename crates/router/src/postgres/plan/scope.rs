//! Which table's column a name in a query stands for.

use pg_query::protobuf as ast;

use super::catalog::quoted;
use super::syntax::words;

/// Counts a statement's scans of split tables, in the order in which they are met.
pub type ScanId = usize;

/// The column of a split table that a value comes from, unchanged.
#[derive(Clone, Copy, PartialEq)]
pub struct Origin {
    pub scan: ScanId,
    pub column: usize,
    /// Whether a condition on the value may be applied to the scan. Past a `LIMIT`, for one, it may not.
    pub takes_conditions: bool,
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    pub origin: Option<Origin>,
    /// Whether a join's `USING` has given its name to a column of the other side.
    pub is_merged: bool,
}

/// The columns of a table, a subquery or the like.
#[derive(Clone, Default)]
pub struct Item {
    pub alias: String,
    pub columns: Vec<Column>,
    /// Whether `columns` has all of them, in order.
    pub is_complete: bool,
}

impl Column {
    pub fn new(name: &str, origin: Option<Origin>) -> Self {
        Self { name: name.into(), origin, is_merged: false }
    }
}

impl Item {
    pub fn rename_columns(&mut self, names: &[impl AsRef<str>]) {
        if !self.is_complete && !names.is_empty() {
            self.columns.clear();
        }
        self.columns.iter_mut().zip(names).for_each(|(column, name)| column.name = name.as_ref().into());
    }

    pub fn named(mut self, name: &str, alias: Option<&ast::Alias>) -> Self {
        self.alias = alias.map_or(name, |alias| &alias.aliasname).into();
        self.rename_columns(&alias.map(|alias| words(&alias.colnames)).unwrap_or_default());
        self
    }

    pub fn visible(&mut self, name: &str) -> Option<&mut Column> {
        self.columns.iter_mut().find(|column| column.name == name && !column.is_merged)
    }
}

/// How the query that has `items` in its `FROM` can name a column.
pub fn reference_to(items: &[Item], scan: ScanId, column: usize) -> Option<String> {
    let origin = Some(Origin { scan, column, takes_conditions: true });
    items
        .iter()
        .find_map(|item| Some(quoted(&[&item.alias, &item.columns.iter().find(|it| it.origin == origin)?.name])))
}

#[derive(Clone, Copy, Default)]
pub struct Scope<'a> {
    pub items: &'a [Item],
    /// Each may refer to those before it.
    pub ctes: &'a [&'a ast::CommonTableExpr],
    /// Whether `ctes` may also refer to themselves and to later ones.
    pub is_recursive: bool,
    pub outer: Option<&'a Scope<'a>>,
}

impl<'a> Scope<'a> {
    pub fn with(&'a self, items: &'a [Item]) -> Self {
        Self { items, outer: Some(self), ..Self::default() }
    }

    fn levels(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }

    /// A common table expression, and the scope in which it was written.
    pub fn cte(&self, name: &str) -> Option<(&'a ast::CommonTableExpr, Self)> {
        self.levels().find_map(|level| {
            let place = level.ctes.iter().position(|cte| cte.ctename == name)?;
            Some((level.ctes[place], level.of_cte(place)))
        })
    }

    pub fn of_cte(&self, place: usize) -> Self {
        Self { ctes: if self.is_recursive { self.ctes } else { &self.ctes[..place] }, ..*self }
    }

    /// Whether a name is certain to stand for something in the scope.
    pub fn has(&self, reference: &ast::ColumnRef) -> bool {
        let (names, mut items) = (words(&reference.fields), self.levels().flat_map(|level| level.items));
        match (&names[..], names.len() < reference.fields.len()) {
            ([], _) => true,
            ([name], false) => items.flat_map(|item| &item.columns).any(|column| column.name == *name),
            ([alias], true) | ([alias, _], false) => items.any(|item| item.alias == *alias),
            _ => false,
        }
    }

    /// `None` also if the name might be a column that is not known.
    pub fn resolve(&self, reference: &ast::ColumnRef) -> Option<Origin> {
        let names = Some(words(&reference.fields)).filter(|names| names.len() == reference.fields.len())?;
        for Self { items, .. } in self.levels() {
            let (name, items): (&str, Vec<&Item>) = match names[..] {
                [name] => (name, items.iter().collect()),
                [.., alias, name] => (name, items.iter().filter(|item| item.alias == alias).collect()),
                [] => return None,
            };
            let columns = items.iter().flat_map(|item| &item.columns);
            let found: Vec<&Column> =
                columns.filter(|it| it.name == name && (names.len() > 1 || !it.is_merged)).collect();
            match found[..] {
                [only] => return only.origin,
                [] if items.iter().all(|item| item.is_complete && names.len() == 1) => {}
                _ => return None,
            }
        }
        None
    }
}
