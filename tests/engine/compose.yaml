services:
  registry:
    image: ${REGISTRY_IMAGE}
    pull_policy: never
    network_mode: host
    stop_grace_period: 1s
    environment:
      CONFIG: |
        version: 0.1
        storage: {filesystem: {rootdirectory: /srv/registry}}
        http: {addr: "${REGISTRY_ADDRESS}"}
    command: [sh, -c, 'echo "$$CONFIG" >/registry.yml && exec docker-registry serve /registry.yml']
