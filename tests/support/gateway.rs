//! Runs etcd 3.4.23 behind a gateway that answers as 3.4.42, 3.5.28, 3.6 and 3.7 do: once authentication is on, even a
//! member's status takes a login. A learner refuses logins in every version.

use std::process::exit;
use std::{env, io};

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

const BEHIND: &str = "127.0.0.1:2381";
const REFUSAL: &str = r#"{"code":3,"message":"etcdserver: user name is empty"}"#;

/// Whether a read without a login fails, as it does on a learner too.
async fn wants_login() -> io::Result<bool> {
    let (mut etcd, mut answer) = (TcpStream::connect(BEHIND).await?, String::new());
    let body = r#"{"key":"AA==","serializable":true}"#;
    etcd.write_all(format!("POST /v3/kv/range HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await?;
    etcd.read_to_string(&mut answer).await?;
    Ok(answer.contains("user name is empty") || answer.contains("not supported for learner"))
}

/// Looks at a connection's first request only, which is all that the agent sends on one.
async fn serve(mut client: TcpStream) -> io::Result<()> {
    let mut start = vec![0; 8192];
    let length = client.read(&mut start).await?;
    let head = String::from_utf8_lossy(&start[..length]).to_lowercase();
    let guarded = ["maintenance/status", "maintenance/alarm", "cluster/member/list"]
        .iter()
        .any(|path| head.starts_with(&format!("post /v3/{path}")));
    if guarded && !head.contains("\r\nauthorization:") && wants_login().await? {
        let refusal = format!("HTTP/1.1 400 Bad Request\r\nContent-Length: {}\r\n\r\n{REFUSAL}", REFUSAL.len());
        return client.write_all(refusal.as_bytes()).await;
    }
    let mut etcd = TcpStream::connect(BEHIND).await?;
    etcd.write_all(&start[..length]).await?;
    copy_bidirectional(&mut client, &mut etcd).await.map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let mut etcd = Command::new("etcd-unguarded");
    etcd.args(env::args().skip(1));
    if env::args().any(|argument| argument == "--version") {
        exit(etcd.status().await?.code().unwrap_or(1));
    }
    let mut etcd = etcd.arg(format!("--listen-client-urls=http://{BEHIND}")).spawn()?;
    let (listener, mut stop) = (TcpListener::bind("0.0.0.0:2379").await?, signal(SignalKind::terminate())?);
    loop {
        tokio::select! {
            client = listener.accept() => drop(tokio::spawn(serve(client?.0))),
            status = etcd.wait() => exit(status?.code().unwrap_or(1)),
            _ = stop.recv() => {
                if let Some(pid) = etcd.id().and_then(|id| rustix::process::Pid::from_raw(id.cast_signed())) {
                    rustix::process::kill_process(pid, rustix::process::Signal::TERM)?;
                }
            }
        }
    }
}
