//! A shard's first data, taken from a server outside.

use protocol::{OBJECT_NAME, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const URI_KEY: &str = "uri";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImportFrom {
    /// A Secret with the `uri` of the database to copy, and if need be the `ca.crt` of its server.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub secret_name: String,
    /// `Dump` copies the database and its server's roles once. `Stream` copies the whole server, and follows it.
    pub method: Method,
    /// For `Stream`: ends the following and takes writes, once the server takes none any more.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cut_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Method {
    Dump,
    Stream,
}
