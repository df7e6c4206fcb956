ARG BUILDER=docker.io/library/rust:1.95-bookworm
ARG BASE=scratch

FROM ${BUILDER} AS build
# The bindings to PostgreSQL's parser are generated with it.
RUN test -d /usr/share/doc/libclang-dev || (apt-get update && apt-get install -y --no-install-recommends libclang-dev)
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY crates crates
COPY tests tests
COPY benches benches
# The agent runs inside other projects' images, so the binary has to be static.
RUN target="$(uname -m)-unknown-linux-gnu" \
 && RUSTFLAGS="-C target-feature=+crt-static" cargo build --locked --release --target "$target" --target-dir /build \
 && cp "/build/$target/release/shardwright" /shardwright

FROM ${BASE}
COPY --from=build /shardwright /shardwright
USER 65532:65532
ENTRYPOINT ["/shardwright"]
