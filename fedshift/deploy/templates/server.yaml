# The server. In this folder:
#   FEDSHIFT_USER=$(id -u):$(id -g) docker compose up -d
#   docker compose exec server fedshift deploy run --out runs/first
name: fedshift-project # Keep it: it names the volume with the runs and the sites' public keys.

services:
  server:
    image: ${FEDSHIFT_IMAGE:-fedshift:local}
    pull_policy: never
    command: [fedshift, deploy, server, /bundle, --state, /state]
    user: ${FEDSHIFT_USER:-1000:1000}
    working_dir: /state
    environment:
      FEDSHIFT_BUNDLE: /bundle
    ports: ["8443:8443"] # the gateway; the SuperLink itself listens on the container's loopback only
    volumes:
      - .:/bundle:ro
      - state:/state
    healthcheck:
      test: [CMD, fedshift, deploy, health, /state]
      interval: 10s
      start_period: 90s
    restart: unless-stopped
    logging: { driver: local } # It rotates.
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  state:
