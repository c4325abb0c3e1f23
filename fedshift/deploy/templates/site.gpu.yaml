# Needs NVIDIA's container toolkit.
services:
  site:
    environment:
      FEDSHIFT_NEEDS_GPU: "1"
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
