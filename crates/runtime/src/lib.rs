//! What the operator and the agents both need of the world outside: the API server, metrics and randomness.

pub mod client;
pub mod metrics;

/// Bytes from the operating system's random source.
pub fn random(bytes: usize) -> Option<Vec<u8>> {
    let mut buffer = vec![0; bytes];
    getrandom::fill(&mut buffer).ok().map(|()| buffer)
}
