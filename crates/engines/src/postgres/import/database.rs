//! What a dump leaves out of a database: its encoding, collation, owner, grants and comment.

use agent::Result;
use agent::inputs::Account;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::obstacles::Obstacles;
use super::roles::Grant;
use super::source::OldServer;
use crate::postgres::sql::{self, Session};

/// C libraries differ on what a locale's name means, and musl takes any name to mean byte order.
const SORT_ORDER: &str = "array_to_string(ARRAY(SELECT word FROM unnest('{a,B,b,Z,_c,a b,ab,a-c,a10,a9,ch,d}'::text[]) word ORDER BY 1), ',')";

/// A row of `pg_database`, and more. Columns that an older version lacks are `None`.
#[derive(Deserialize)]
pub struct Database {
    owner: String,
    encoding_name: String,
    datcollate: String,
    datctype: String,
    datlocprovider: Option<char>,
    #[serde(alias = "daticulocale")]
    datlocale: Option<String>,
    daticurules: Option<String>,
    datconnlimit: i32,
    comment: Option<String>,
    grants: Vec<Grant>,
    sort_order: String,
    extensions: Vec<String>,
    /// The server's own collations that some object uses.
    collations: Vec<String>,
}

impl Database {
    pub async fn read(source: &OldServer) -> Result<Self> {
        source.json(&include_str!("database.sql").replace("$sort_order", SORT_ORDER)).await
    }

    /// The options of `CREATE DATABASE` that give this encoding and collation.
    fn locale(&self) -> String {
        let provider = match self.datlocprovider {
            Some('i') => Some(("icu", "ICU_LOCALE")),
            Some('b') => Some(("builtin", "BUILTIN_LOCALE")),
            _ => None,
        };
        let mut options =
            vec![("ENCODING", &*self.encoding_name), ("LC_COLLATE", &self.datcollate), ("LC_CTYPE", &self.datctype)];
        if let Some(((provider, option), locale)) = provider.zip(self.datlocale.as_deref()) {
            options.extend([("LOCALE_PROVIDER", provider), (option, locale)]);
        }
        options.extend(self.daticurules.as_deref().map(|rules| ("ICU_RULES", rules)));
        options.iter().map(|(name, value)| format!("{name} {}", escape_literal(value))).collect::<Vec<_>>().join(" ")
    }

    /// Creates it empty, with the old server's locale unless the spec has chosen one for the whole server.
    pub async fn create(
        &self,
        server: &Session,
        admin: &Account,
        name: &str,
        has_chosen_locale: bool,
        obstacles: &mut Obstacles,
    ) -> Result {
        let database = escape_identifier(name);
        // The application's database may be called postgres.
        server.row(&format!("DROP DATABASE IF EXISTS {database} (FORCE)")).await?;
        let create = format!("CREATE DATABASE {database} TEMPLATE template0");
        if has_chosen_locale {
            return server.row(&create).await.map(drop);
        }
        let fault = match server.row(&format!("{create} {}", self.locale())).await {
            Err(refusal) => refusal.to_string(),
            Ok(_) => {
                let session = Session::open_database(admin, name).await.map_err(sql::explain)?;
                if session.row(&format!("SELECT {SORT_ORDER}")).await?.concat() == self.sort_order {
                    return Ok(());
                }
                "it sorts differently here".into()
            }
        };
        let locale = self.datlocale.as_ref().unwrap_or(&self.datcollate);
        obstacles.add(format!(
            "the database's locale {locale} cannot be kept ({fault}): use an image that has it, or set locale to choose another"
        ));
        Ok(())
    }

    pub async fn check_image(&self, server: &Session, obstacles: &mut Obstacles) -> Result {
        for (kind, used, available) in [
            ("extensions", &self.extensions, "SELECT name FROM pg_available_extensions"),
            ("collations", &self.collations, "SELECT collname FROM pg_collation"),
        ] {
            let used = escape_literal(&protocol::json(used).to_string());
            let missing = format!("SELECT to_json(ARRAY(SELECT json_array_elements_text({used}) EXCEPT {available}))");
            let message = format!("the image lacks the {kind} {{}}: use one that has them, or drop them there");
            obstacles.add_objects(&message, server.json(&missing).await?);
        }
        Ok(())
    }

    /// Comes after the roles, and before the objects, since the owner has rights in schema `public`.
    pub async fn grant(&self, server: &Session, name: &str) -> Result {
        let (database, owner) = (format!("DATABASE {}", escape_identifier(name)), escape_identifier(&self.owner));
        let mut statements = vec![
            format!("ALTER {database} OWNER TO {owner}"),
            format!("ALTER {database} CONNECTION LIMIT {}", self.datconnlimit),
            format!("COMMENT ON {database} IS {}", escape_literal(self.comment.as_deref().unwrap_or_default())),
            format!("REVOKE ALL ON {database} FROM PUBLIC, {owner}"),
        ];
        statements.extend(self.grants.iter().map(|grant| grant.statement(&database)));
        server.row(&statements.join("; ")).await.map(drop)
    }
}
