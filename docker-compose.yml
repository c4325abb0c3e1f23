# A demo federation on one machine: a server and three sites, over TLS. See docs/guides/deployment.md.
#   docker compose up                                                     # on CPUs
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up     # sites on the GPU
# The services extend those that `fedshift deploy init` puts into each machine's bundle.
name: fedshift-demo

x-site: &site
  extends: { file: fedshift/deploy/templates/site.yaml, service: site }
  user: "1000:1000"
  environment:
    no_proxy: server # Docker may tell its containers of a proxy, which cannot reach this network.
  depends_on:
    server: { condition: service_healthy }

services:
  setup: # builds the image; writes the keys, and deals out the demo's images
    image: ${FEDSHIFT_IMAGE:-fedshift:local}
    pull_policy: build
    build:
      context: .
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim-bookworm}
    command: [fedshift, deploy, demo, /demo, --host, server]
    network_mode: none
    volumes:
      - server-bundle:/demo/server
      - site-a-bundle:/demo/sites/site-a
      - site-b-bundle:/demo/sites/site-b
      - site-c-bundle:/demo/sites/site-c
      - site-a-data:/demo/data/site-a
      - site-b-data:/demo/data/site-b
      - site-c-data:/demo/data/site-c

  server:
    extends: { file: fedshift/deploy/templates/server.yaml, service: server }
    user: "1000:1000"
    ports: !reset []
    volumes: ["server-bundle:/bundle:ro", "server-state:/state"]
    depends_on:
      setup: { condition: service_completed_successfully }

  site-a:
    <<: *site
    volumes: ["site-a-bundle:/bundle:ro", "site-a-data:/data:ro", "site-a-state:/state"]
  site-b:
    <<: *site
    volumes: ["site-b-bundle:/bundle:ro", "site-b-data:/data:ro", "site-b-state:/state"]
  site-c:
    <<: *site
    volumes: ["site-c-bundle:/bundle:ro", "site-c-data:/data:ro", "site-c-state:/state"]

  first-run: # the operator, who shares the server's loopback
    image: ${FEDSHIFT_IMAGE:-fedshift:local}
    pull_policy: never
    command: [fedshift, deploy, run, --bundle, /bundle, --dataset, demo, --method, fedridge]
    working_dir: /state
    network_mode: service:server
    volumes: ["server-bundle:/bundle:ro", "server-state:/state"]
    depends_on:
      server: { condition: service_healthy }

volumes:
  server-bundle:
  server-state:
  site-a-bundle:
  site-a-data:
  site-a-state:
  site-b-bundle:
  site-b-data:
  site-b-state:
  site-c-bundle:
  site-c-data:
  site-c-state:
