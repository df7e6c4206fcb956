name: CI
on:
  push: {branches: [main], tags: ["v*"]}
  pull_request:
permissions: {contents: read}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none, micromamba-binary-path: /usr/local/bin/micromamba}
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            ~/.cache/shardwright/target
          key: test-${{ hashFiles('Cargo.lock') }}
      - run: make test

  build:
    if: github.ref_type == 'tag'
    needs: test
    strategy:
      matrix:
        include: [{runner: ubuntu-24.04, arch: amd64}, {runner: ubuntu-24.04-arm, arch: arm64}]
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    env: {ARCH: "${{ matrix.arch }}", GH_TOKEN: "${{ github.token }}"}
    steps:
      - uses: actions/checkout@v4
      - name: Build the image, and take the binary out of it
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH
          docker build --tag "$image" .
          test "$(docker run "$image" --version)" = "shardwright ${GITHUB_REF_NAME#v}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker push "$image"
          docker cp "$(docker create "$image"):/shardwright" .
          ln -s shardwright kubectl-shardwright
          tar -czf "shardwright-linux-$ARCH.tar.gz" shardwright kubectl-shardwright
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.arch }}", path: shardwright-*.tar.gz}

  release:
    needs: build
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env: {GH_TOKEN: "${{ github.token }}"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {merge-multiple: true}
      - name: Publish the image, the chart and the binaries
        run: |
          repository=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx imagetools create --tag "$repository:$version" "$repository:$version"-{amd64,arm64}
          sed -i "s|localhost/shardwright|$repository|" charts/shardwright/values.yaml
          helm package charts/shardwright --version "$version" --app-version "$version"
          sha256sum shardwright-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --generate-notes shardwright-* SHA256SUMS
