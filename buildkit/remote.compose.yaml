# A buildkitd for a build machine: docker compose -f remote.compose.yaml up --detach
# Whoever can build here is root here, so it takes only clients whose certificate ./certificates/ca.pem signed.
services:
  buildkitd:
    image: moby/buildkit:buildx-stable-1
    privileged: true
    restart: unless-stopped
    ports: ["1234:1234"]
    volumes:
      - state:/var/lib/buildkit
      - ./buildkitd.toml:/etc/buildkit/buildkitd.toml:ro
      - ./certificates:/certificates:ro
    command:
      - --addr=tcp://0.0.0.0:1234
      - --tlscacert=/certificates/ca.pem
      - --tlscert=/certificates/cert.pem
      - --tlskey=/certificates/key.pem
volumes:
  state:
