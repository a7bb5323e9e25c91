# To run it, see docs/install.md: the daemon needs --privileged --cgroupns=private.

# Needs Rust, a C compiler and Python 3.
ARG BUILD_IMAGE=rust:1.95-trixie
# What jobs see as their system. Its glibc must be no older than the build image's.
ARG RUNTIME_IMAGE=debian:trixie-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release \
 && install -D target/release/jobfence /out/usr/bin/jobfence \
 && install -D -t /out/usr/share/jobfence/hooks prolog/* \
 && install -D -m 644 -t /out/usr/share/jobfence/policy policy/*.lua \
 && mkdir -p /out/etc/jobfence /out/usr/share/doc/jobfence \
 && packaging/default-config > /out/etc/jobfence/config.toml \
 && packaging/licences.py notices > /out/usr/share/doc/jobfence/copyright

FROM ${RUNTIME_IMAGE}
LABEL org.opencontainers.image.title=jobfence org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /out/ /
VOLUME /var/lib/jobfence
ENTRYPOINT ["/usr/bin/jobfence"]
CMD ["daemon"]
