# Gives the sites of docker-compose.yml a GPU, which they may share. Needs NVIDIA's container toolkit.
x-gpu: &gpu
  environment:
    FEDSHIFT_NEEDS_GPU: "1"
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: 1, capabilities: [gpu] }

services:
  site-a: *gpu
  site-b: *gpu
  site-c: *gpu
