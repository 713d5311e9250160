# Copy to .gitlab-ci.yml, and gitlab-jobs.yml beside it. imgtool writes a child pipeline with three jobs for each cell.
# Set the CI variable IMGTOOL_SOURCE to a git+https:// address of imgtool, with a commit.
stages: [plan, images]

plan:
  stage: plan
  image: python:3.13
  script:
    - pip install "$IMGTOOL_SOURCE"
    - imgtool matrix --format gitlab --gitlab-include gitlab-jobs.yml >cells.yml
  artifacts:
    paths: [cells.yml]

images:
  stage: images
  trigger:
    strategy: depend
    include:
      - artifact: cells.yml
        job: plan
