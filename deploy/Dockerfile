# From the checkout: docker build -f deploy/Dockerfile -t peermarket:0.3.0 .
# BASE is any image with Python 3.11 or later, its venv module, and useradd.
ARG BASE=python:3.12-slim

FROM $BASE AS build
COPY . /source
RUN python3 -m venv /opt/peermarket && /opt/peermarket/bin/pip install --no-cache-dir /source

FROM $BASE
COPY --from=build /opt/peermarket /opt/peermarket
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin peer \
    && install -d -o peer -g peer -m 0700 /var/lib/peermarket /shared
USER 10001
ENV PATH=/opt/peermarket/bin:$PATH PEER_HOME=/var/lib/peermarket/home MPLCONFIGDIR=/tmp/matplotlib
VOLUME /var/lib/peermarket
EXPOSE 7401
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s CMD ["peer", "health"]
ENTRYPOINT ["peer"]
CMD ["serve", "--json-logs"]
