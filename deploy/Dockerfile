# From the repository's root: docker build --file deploy/Dockerfile --tag pdproxy:0.2.0 .
# Add `--target sidecar` for the image that stands in for llm-d's routing sidecar.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN rustup component add llvm-tools && cargo xtask pgo

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libcap2-bin \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/pgo/pdproxy /usr/local/bin/
# A process that is not root gets the capabilities for eBPF only if they are set on its binary. Such
# a binary cannot run in a container that lacks them, so they are set on a second copy.
RUN cp /usr/local/bin/pdproxy /usr/local/bin/pdproxy-ebpf \
    && setcap cap_bpf,cap_net_admin+ep /usr/local/bin/pdproxy-ebpf
RUN mkdir /app && ln --symbolic /usr/local/bin/pdproxy /app/pd-sidecar
USER 65532:65532

# Under this name the binary acts as `pdproxy sidecar`.
FROM base AS sidecar
ENTRYPOINT ["/app/pd-sidecar"]

# The last stage is the default one.
FROM base AS proxy
ENTRYPOINT ["pdproxy"]
