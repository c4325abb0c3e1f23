# One site. In this folder:
#   FEDSHIFT_DATA=/path/to/images FEDSHIFT_USER=$(id -u):$(id -g) docker compose up -d
# For a GPU, add: -f compose.yaml -f compose.gpu.yaml
name: fedshift-project # Keep it: it names the volume with the site's key and its privacy budget.

services:
  site:
    image: ${FEDSHIFT_IMAGE:-fedshift:local}
    pull_policy: never
    command: [fedshift, deploy, site, /bundle, --data, /data, --state, /state]
    user: ${FEDSHIFT_USER:-1000:1000}
    volumes:
      - .:/bundle:ro
      - ${FEDSHIFT_DATA:-./data}:/data:ro
      - state:/state
    healthcheck:
      test: [CMD, fedshift, deploy, health, /state]
      interval: 30s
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
