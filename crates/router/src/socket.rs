//! A connection, plain or with TLS, and its two buffers.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

/// What a connection keeps of each buffer while it is idle.
const SMALL: usize = 1024;
/// How much is read at once from a peer that has much to send, and how much output is gathered before it is written.
pub const CHUNK: usize = 128 << 10;
/// From this size on, a message is cheaper to keep apart than to copy.
pub const LARGE: usize = 16 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Stream for T {}

pub struct Socket {
    stream: Box<dyn Stream>,
    pub input: BytesMut,
    pub output: BytesMut,
    /// What is to be written before `output`, and its size.
    queued: (VecDeque<Bytes>, usize),
    /// How much a message still lacks, if that is known. A large one is then read into place.
    pub lacking: usize,
    /// Whether the last read filled its buffer.
    is_streaming: bool,
    /// Whether the stream may hold back some of what was written, as TLS does.
    is_unflushed: bool,
}

/// Sends small messages at once, and notices a peer whose node is lost.
pub fn tune(stream: &TcpStream) -> io::Result<()> {
    use rustix::net::sockopt;
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, std::time::Duration::from_secs(30))?;
    Ok(sockopt::set_tcp_keepintvl(stream, std::time::Duration::from_secs(5))?)
}

/// With the connection comes a second handle on its socket, with which it can be cut off.
pub async fn connect(address: SocketAddr) -> io::Result<(TcpStream, Arc<std::net::TcpStream>)> {
    let stream = TcpStream::connect(address).await?;
    tune(&stream)?;
    let handle = stream.into_std()?;
    Ok((TcpStream::from_std(handle.try_clone()?)?, handle.into()))
}

impl Socket {
    pub fn new(stream: impl Stream + 'static) -> Self {
        let (input, output, queued, lacking, is_streaming, is_unflushed) = Default::default();
        Self { stream: Box::new(stream), input, output, queued, lacking, is_streaming, is_unflushed }
    }

    /// Adds to the output, and copies only what is small.
    pub fn put(&mut self, bytes: &Bytes) {
        if bytes.len() < LARGE {
            return self.output.extend_from_slice(bytes);
        }
        self.queued.1 += self.output.len() + bytes.len();
        self.queued.0.extend([self.output.split().freeze(), bytes.clone()].into_iter().filter(|it| !it.is_empty()));
    }

    pub fn unwritten(&self) -> usize {
        self.queued.1 + self.output.len()
    }

    /// Reads more into `input`. The end of the stream is an error.
    pub fn poll_fill(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        let (lacking, usual) = (self.lacking, if self.is_streaming { CHUNK } else { SMALL });
        self.input.reserve(if lacking > 0 { lacking + SMALL } else { usual });
        let room = self.input.capacity() - self.input.len();
        let read = ready!(tokio_util::io::poll_read_buf(Pin::new(&mut self.stream), context, &mut self.input))?;
        self.lacking = lacking.saturating_sub(read);
        self.is_streaming = lacking == 0 && (read == room || read > 4 * SMALL);
        Poll::Ready(if read == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) })
    }

    pub fn poll_flush(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while let (parts, size @ 1..) = &mut self.queued {
            let slices = Vec::from_iter(parts.iter().take(16).map(|part| IoSlice::new(part)));
            let mut written = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, &slices))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            (*size, self.is_unflushed) = (*size - written, true);
            while let Some(part) = parts.pop_front_if(|part| part.len() <= written) {
                written -= part.len();
            }
            parts.front_mut().into_iter().for_each(|part| part.advance(written));
        }
        while !self.output.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.output))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.output.advance(written),
            }
            self.is_unflushed = true;
        }
        if self.is_unflushed {
            ready!(Pin::new(&mut self.stream).poll_flush(context))?;
            self.is_unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|context| self.poll_flush(context)).await
    }

    /// Writes while it waits to read, since the peer may not read on until it has been able to write.
    pub async fn exchange(&mut self) -> io::Result<()> {
        poll_fn(|context| match (self.poll_flush(context), self.poll_fill(context)) {
            (Poll::Ready(Err(error)), Poll::Pending) => Poll::Ready(Err(error)),
            (_, filled) => filled,
        })
        .await
    }

    /// Gives up the room that a large message took.
    pub fn shrink(&mut self) {
        for buffer in [&mut self.input, &mut self.output] {
            if buffer.is_empty() && buffer.try_reclaim(4 * SMALL) {
                *buffer = BytesMut::new();
            }
        }
        self.is_streaming &= !self.input.is_empty();
    }
}
