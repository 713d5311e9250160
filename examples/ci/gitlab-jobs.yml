# Each cell's jobs extend these, with CELL, CELL_TAG, CELL_ARCH and CELL_PLATFORMS set.
# The runners are shell executors that have uv, jq and Docker, set up as in imgtool's buildkit/daemon.json.
default:
  before_script:
    - uv tool install "$IMGTOOL_SOURCE"
    - export PATH="$(uv tool dir --bin):$PATH"
    - echo "$CI_REGISTRY_PASSWORD" | docker login --username "$CI_REGISTRY_USER" --password-stdin "$CI_REGISTRY"

.build:
  # Tag each CPU runner with its platform, such as linux/arm64.
  tags: [$CELL_PLATFORMS]
  script:
    # A shell executor keeps the files of its last job.
    - rm -rf reference sboms
    - out=$(mktemp -d)
    - >-
      imgtool build --only "$CELL" --tag "$CELL_TAG-$CI_COMMIT_SHORT_SHA" --push --sbom sboms
      --cache-from "$CI_REGISTRY_IMAGE/cache" --cache-to "$CI_REGISTRY_IMAGE/cache" --json >"$out/build.json"
    - jq -er '.findings[] | select(.id == "check.push") | .evidence.reference' "$out/build.json" >reference
  artifacts:
    paths: [reference, sboms]

.verify:
  # Tag each GPU runner with the names of the cells that it can run.
  tags: [$CELL]
  script:
    - rm -f report.json
    - imgtool verify "$(cat reference)" --require-gpu --recipe all --json >report.json
  artifacts:
    when: always
    paths: [report.json]

.promote:
  tags: [linux/amd64]
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  script:
    # This requires the cell's newest GPU. Leave out --arch to require a report from each.
    - imgtool promote "$(cat reference)" --tag "$CELL_TAG" --report report.json --arch "${CELL_ARCH##*,}"
