//! Another server's roles. `pg_dumpall` cannot read a managed service.

use std::collections::BTreeMap;

use agent::{During, Result};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::source::OldServer;
use crate::postgres::sql::Session;

const SHOWS_PASSWORDS: &str = "SELECT has_table_privilege('pg_authid', 'SELECT')";
const MEMBERSHIPS: &str = "SELECT pg_get_userbyid(roleid) AS role, pg_get_userbyid(member) AS grantee, *
    FROM pg_auth_members WHERE pg_get_userbyid(member) !~ '^pg_'";
const PARAMETER_GRANTS: &str =
    "SELECT parname, pg_get_userbyid(nullif(grantee, 0)) AS grantee, privilege_type, is_grantable
    FROM pg_parameter_acl, aclexplode(paracl)";

/// A row of `pg_authid`, or of `pg_roles`, which hides the password.
#[derive(Deserialize)]
struct Role {
    rolname: String,
    rolsuper: bool,
    rolcanlogin: bool,
    rolinherit: bool,
    rolcreatedb: bool,
    rolcreaterole: bool,
    rolreplication: bool,
    #[serde(default)]
    rolbypassrls: bool,
    rolconnlimit: i32,
    rolvaliduntil: Option<String>,
    verifier: Option<String>,
    comment: Option<String>,
}

#[derive(Deserialize)]
struct Membership {
    role: String,
    grantee: String,
    #[serde(flatten)]
    options: Options,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Options {
    admin_option: bool,
    /// These two exist from version 16.
    inherit_option: Option<bool>,
    set_option: Option<bool>,
}

/// A row of `aclexplode`.
#[derive(Deserialize)]
pub struct Grant {
    /// `None` for `PUBLIC`.
    grantee: Option<String>,
    privilege_type: Privilege,
    is_grantable: bool,
}

#[derive(Deserialize)]
struct ParameterGrant {
    parname: String,
    #[serde(flatten)]
    grant: Grant,
}

#[derive(Deserialize, strum::Display)]
#[serde(rename_all = "UPPERCASE")]
enum Privilege {
    Connect,
    Create,
    Temporary,
    Set,
    #[serde(rename = "ALTER SYSTEM")]
    #[strum(to_string = "ALTER SYSTEM")]
    AlterSystem,
}

/// Creates every role as the old server has it, except `admin`, which exists already.
pub async fn copy(source: &OldServer, version: u32, server: &Session, admin: &str) -> Result {
    let (verifier, table) = if source.text(SHOWS_PASSWORDS).await? == "t" {
        ("rolpassword", "pg_authid")
    } else {
        ("NULL::text", "pg_roles")
    };
    let roles = format!(
        "SELECT *, {verifier} AS verifier, shobj_description(oid, 'pg_authid') AS comment FROM {table} WHERE rolname !~ '^pg_'"
    );
    for role in source.rows::<Role>(&roles).await?.iter().filter(|role| role.rolname != admin) {
        server.row(&role.statements()).await.during(&role.rolname)?;
    }
    for ((role, grantee), options) in merged(source.rows(MEMBERSHIPS).await?) {
        // A predefined role may not exist in this version.
        let grant = "SELECT format('GRANT %I TO %I%s', rolname, $2::name, ' WITH ' || nullif($3, '')) FROM pg_roles WHERE rolname = $1";
        server.run_generated(grant, &[&role, &grantee, &options.clause()]).await.during(&grantee)?;
    }
    if version >= 150_000 {
        for ParameterGrant { parname, grant } in source.rows(PARAMETER_GRANTS).await? {
            server.row(&grant.statement(&format!("PARAMETER {}", escape_identifier(&parname)))).await?;
        }
    }
    Ok(())
}

/// Several grantors may have granted one membership, and then it has the options of them all.
fn merged(memberships: Vec<Membership>) -> BTreeMap<(String, String), Options> {
    let mut merged = BTreeMap::<_, Options>::new();
    for Membership { role, grantee, options } in memberships {
        let all = merged.entry((role, grantee)).or_default();
        all.admin_option |= options.admin_option;
        all.inherit_option = all.inherit_option.max(options.inherit_option);
        all.set_option = all.set_option.max(options.set_option);
    }
    merged
}

impl Role {
    fn statements(&self) -> String {
        let attributes = [
            ("SUPERUSER", self.rolsuper),
            ("LOGIN", self.rolcanlogin),
            ("INHERIT", self.rolinherit),
            ("CREATEDB", self.rolcreatedb),
            ("CREATEROLE", self.rolcreaterole),
            ("REPLICATION", self.rolreplication),
            ("BYPASSRLS", self.rolbypassrls),
        ];
        let attributes =
            attributes.map(|(name, has)| if has { name.to_owned() } else { format!("NO{name}") }).join(" ");
        let [verifier, comment] =
            [&self.verifier, &self.comment].map(|text| text.as_deref().map_or("NULL".into(), escape_literal));
        let (name, limit) = (escape_identifier(&self.rolname), self.rolconnlimit);
        let until = escape_literal(self.rolvaliduntil.as_deref().unwrap_or("infinity"));
        format!(
            "CREATE ROLE {name} {attributes} CONNECTION LIMIT {limit} PASSWORD {verifier} VALID UNTIL {until};
             COMMENT ON ROLE {name} IS {comment}"
        )
    }
}

impl Options {
    fn clause(self) -> String {
        let options = [
            self.admin_option.then(|| "ADMIN OPTION".to_owned()),
            self.inherit_option.map(|inherit| format!("INHERIT {inherit}")),
            self.set_option.map(|set| format!("SET {set}")),
        ];
        options.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

impl Grant {
    pub fn statement(&self, object: &str) -> String {
        let grantee = self.grantee.as_deref().map_or("PUBLIC".into(), escape_identifier);
        let option = if self.is_grantable { " WITH GRANT OPTION" } else { "" };
        format!("GRANT {} ON {object} TO {grantee}{option}", self.privilege_type)
    }
}
