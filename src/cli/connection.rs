//! kubectl's flags for choosing a cluster.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use runtime::client::Client;

use super::Result;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Connection {
    /// The namespace [default: the context's]
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, global = true)]
    kubeconfig: Option<PathBuf>,
}

impl Connection {
    pub fn given_namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// kubectl, pointed at the same cluster.
    pub fn kubectl(&self, namespace: &str) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(["--namespace", namespace]);
        if let Some(context) = &self.context {
            kubectl.args(["--context", context]);
        }
        if let Some(file) = &self.kubeconfig {
            kubectl.arg("--kubeconfig").arg(file);
        }
        kubectl
    }

    /// A client, and the namespace to use.
    pub async fn open(&self) -> Result<(Client, String)> {
        let choice = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let config = match (&self.kubeconfig, &self.context) {
            (Some(file), _) => kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &choice).await?,
            (None, Some(_)) => kube::Config::from_kubeconfig(&choice).await?,
            (None, None) => {
                kube::Config::infer().await.map_err(|_| "found no usable kubeconfig; set KUBECONFIG or --kubeconfig")?
            }
        };
        let namespace = self.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        Ok((Client::new(config, Duration::from_secs(30))?.with_manager("kubectl-shardwright"), namespace))
    }
}
