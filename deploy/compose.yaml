# The demo's column market: one learner and three sellers, each with a home of its own.
#   docker compose -f deploy/compose.yaml run --build --rm learner
name: peermarket

x-peer: &peer
  image: peermarket:0.3.0
  pull_policy: never
  entrypoint: [sh, -ec]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-seller: &seller
  <<: *peer
  depends_on:
    prepare: {condition: service_completed_successfully}
  healthcheck: {test: [CMD, peer, health], interval: 5s, timeout: 10s, start_period: 60s}
  # --yes suits this made-up data. With real data, run `peer publish` yourself and read it first.
  command:
    - |
      [ -e "$$PEER_HOME/ledger.sqlite" ] || peer init --name "$$NAME" --address "$$ADDRESS"
      peer card -o "$$SHARED/$$NAME.card"
      peer trust "$$SHARED/learner.card"
      peer publish "$$SHARED/$$NAME.csv" --columns "$$COLUMN" --epsilon 4.1 --yes
      exec peer serve

services:
  prepare:
    <<: *peer
    build: {context: .., dockerfile: deploy/Dockerfile}
    healthcheck: {disable: true}
    environment: {SHARED: /shared}
    volumes: ["learner:/var/lib/peermarket", "shared:/shared"]
    command:
      - |
        [ -e "$$PEER_HOME/ledger.sqlite" ] || peer init --name learner
        peer card -o "$$SHARED/learner.card"
        peer demo columns --files "$$SHARED"

  a2:
    <<: *seller
    environment: {NAME: a2, ADDRESS: "a2:7401", COLUMN: x2, SHARED: /shared}
    volumes: ["a2:/var/lib/peermarket", "shared:/shared"]

  a3:
    <<: *seller
    environment: {NAME: a3, ADDRESS: "a3:7401", COLUMN: x3, SHARED: /shared}
    volumes: ["a3:/var/lib/peermarket", "shared:/shared"]

  a4:
    <<: *seller
    environment: {NAME: a4, ADDRESS: "a4:7401", COLUMN: x4, SHARED: /shared}
    volumes: ["a4:/var/lib/peermarket", "shared:/shared"]

  learner:
    <<: *peer
    depends_on:
      a2: {condition: service_healthy}
      a3: {condition: service_healthy}
      a4: {condition: service_healthy}
    healthcheck: {disable: true}
    environment: {SHARED: /shared}
    volumes: ["learner:/var/lib/peermarket", "shared:/shared:ro"]
    command:
      - |
        peer trust "$$SHARED"/a?.card
        peer buy "$$SHARED/a1.csv" --target y --features x1 --value 5000 --budget 2000

volumes:
  learner:
  a2:
  a3:
  a4:
  shared:
