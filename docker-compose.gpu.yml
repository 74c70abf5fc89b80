# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  demur:
    image: demur-gpu # so that an image built for the CPU is not taken for this one
    pull_policy: build
    build:
      args:
        EXTRAS: "[gpu]"
    environment:
      DEMUR_DEVICE: cuda # stops at start-up rather than run on the CPU unnoticed
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
