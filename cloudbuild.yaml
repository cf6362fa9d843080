# Tests, builds, smoke-tests and pushes, and then calls `gpt2run deploy`. See docs/reference/cloud-run.md.
#   gcloud beta builds submit --substitutions=_MODEL=model/
substitutions:
  _MODEL: ""  # required: model/, gs://BUCKET/PATH or stock
  _TARGET: cloud-run  # or cloud-run-gpu, or gke
  _SERVICE: gpt2run
  _FLAGS: ""  # more for `gpt2run deploy`, with spaces between
  _REGION: us-central1
  _MAX_INSTANCES: ""  # on Cloud Run; by default the service keeps what it has
  _MANIFEST: service.yaml  # on GKE
  _CLUSTER: gpt2run
  _ZONE: us-central1-a

steps:
  - id: check
    name: &docker gcr.io/cloud-builders/docker
    entrypoint: bash
    args: [deploy/cloudbuild.sh, check]
    # Values travel as variables, so no shell ever reads them as code.
    env: &variables
      - PROJECT=$PROJECT_ID
      - BUILD=$BUILD_ID
      - MODEL=$_MODEL
      - TARGET=$_TARGET
      - SERVICE=$_SERVICE
      - FLAGS=$_FLAGS
      - REGION=$_REGION
      - MAX_INSTANCES=$_MAX_INSTANCES
      - MANIFEST=$_MANIFEST
      - CLUSTER=$_CLUSTER
      - ZONE=$_ZONE
  - id: tools
    name: *docker
    entrypoint: bash
    args:
      - deploy/cloudbuild.sh
      - tools
      - &gcloud gcr.io/google.com/cloudsdktool/google-cloud-cli:588.0.0
    env: *variables
  - {id: model, name: gpt2run-tools, entrypoint: bash, args: [deploy/cloudbuild.sh, model], env: *variables}
  - {id: test, name: gpt2run-tools, entrypoint: bash, args: [deploy/cloudbuild.sh, test], env: *variables}
  - {id: build, name: *docker, entrypoint: bash, args: [deploy/cloudbuild.sh, build], env: *variables}
  - {id: smoke, name: *docker, entrypoint: bash, args: [deploy/cloudbuild.sh, smoke], env: *variables}
  - {id: push, name: *docker, entrypoint: bash, args: [deploy/cloudbuild.sh, push], env: *variables}
  # Only one of these does anything, as _TARGET decides.
  - {id: deploy, name: gpt2run-tools, entrypoint: bash, args: [deploy/cloudbuild.sh, deploy], env: *variables}
  - {id: apply, name: *gcloud, entrypoint: bash, args: [deploy/cloudbuild.sh, apply], env: *variables}

serviceAccount: projects/$PROJECT_ID/serviceAccounts/gpt2run-build@$PROJECT_ID.iam.gserviceaccount.com
timeout: 5400s
options:
  logging: CLOUD_LOGGING_ONLY
