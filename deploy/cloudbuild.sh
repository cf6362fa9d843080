#!/usr/bin/env bash
# The steps of cloudbuild.yaml, which sets the variables in capitals: cloudbuild.sh STEP
# shellcheck disable=SC2153
set -euo pipefail

image=$REGION-docker.pkg.dev/$PROJECT/gpt2run/$SERVICE:$BUILD
# The folder whose Dockerfile bakes in the service's limits and template, if it has any.
overlay=deploy/${SETTINGS:-$SERVICE}
smoke_test=src/gpt2run/cloud/deploy/smoke.py
variant=gpu
if [[ $TARGET == cloud-run ]]; then variant=cpu; fi
export CLOUDSDK_CORE_PROJECT=$PROJECT CLOUDSDK_CORE_DISABLE_PROMPTS=1

fail() {
  echo "Error: $*" >&2
  exit 1
}

step_check() {
  case $MODEL in
    gs://?* | stock) ;;
    model | model/)
      [[ $(find model -type f ! -name README.md ! -name '.*' -print -quit) ]] ||
        fail "model/ holds no checkpoint. gcloud does not follow links, so copy the files there." \
          "Git ignores weights, so a build from a repository needs _MODEL=gs://BUCKET/PATH."
      ;;
    *) fail "_MODEL must be model/, gs://BUCKET/PATH or stock; got '$MODEL'" ;;
  esac
  case $TARGET in
    cloud-run | cloud-run-gpu) ;;
    gke) [[ -f $MANIFEST ]] || fail "_MANIFEST names no file: '$MANIFEST'" ;;
    *) fail "_TARGET must be cloud-run, cloud-run-gpu or gke; got '$TARGET'" ;;
  esac
  [[ $SERVICE =~ ^[a-z][a-z0-9-]*$ ]] ||
    fail "_SERVICE must be lower-case letters, digits and hyphens; got '$SERVICE'"
  [[ -z $SETTINGS || -f $overlay/Dockerfile ]] || fail "_SETTINGS names no $overlay/Dockerfile"
  say_if_unlimited
}

say_if_unlimited() {
  [[ -f $overlay/Dockerfile ]] && return
  local file
  for file in deploy/*/Dockerfile; do
    [[ -f $file ]] || continue
    echo "Warning: $SERVICE gets none of the limits or the template in $file." \
      "To use them, add _SETTINGS=$(basename "$(dirname "$file")")."
  done
}

# A service whose image has had limits or a template is labelled, and may not lose them unnoticed.
keep_what_was_baked() {
  local baked forget
  [[ -f $overlay/Dockerfile ]] && return
  if [[ $TARGET == gke ]]; then
    baked=$(kubectl get "ksvc/$SERVICE" --namespace default --ignore-not-found \
      --output 'jsonpath={.metadata.labels.gpt2run-baked}')
    forget="kubectl label ksvc/$SERVICE gpt2run-baked-"
  else
    baked=$(gcloud run services list --region="$REGION" --filter="metadata.name~^$SERVICE\$" \
      --format='value(metadata.labels.gpt2run-baked)')
    forget="gcloud run services update $SERVICE --region=$REGION --remove-labels=gpt2run-baked"
  fi
  [[ -z $baked ]] || fail "$SERVICE has its $baked in its image, and this build has no" \
    "$overlay/Dockerfile. Name the folder with _SETTINGS, or to go on without, run: $forget"
}

step_tools() {
  docker build --target build --tag gpt2run-tools .
}

# Here rather than in `docker build`, which has no credentials for a bucket.
step_model() {
  local source=$MODEL precision=auto
  if [[ $MODEL == stock ]]; then source=124M; fi
  if [[ $variant == gpu ]]; then precision=float16; fi
  mkdir -p build
  gpt2run prepare --precision "$precision" --out build/bundle -- "$source"
  python deploy/configure.py build "$image"
}

# Only tests that need no browser and no hub, which limits callers by address.
step_test() {
  pip install --quiet --no-deps -r requirements-dev.txt
  PYTHONPATH=src HF_HUB_OFFLINE=1 pytest -q -m 'not slow and not downloads' \
    tests/engine tests/text tests/models tests/deploy/test_manifests.py
}

step_build() {
  docker build --build-arg "VARIANT=$variant" --build-arg MODEL_FOLDER=build/bundle \
    --tag gpt2run-plain .
  if [[ -f $overlay/Dockerfile ]]; then
    docker build --build-arg IMAGE=gpt2run-plain --tag "$image" "$overlay"
  else
    docker tag gpt2run-plain "$image"
  fi
}

smoke() {
  local limits=(--env GPT2RUN_MAX_BATCH=1) container status=0
  if [[ $variant == cpu ]]; then limits=(--memory "$(< build/memory-gib)g"); fi
  container=$(docker run --detach --network none --env GPT2RUN_DEVICE=cpu "${limits[@]}" "$1")
  docker exec --interactive "$container" python - http://127.0.0.1:8080 --device cpu \
    --fingerprint "$(< build/fingerprint)" "${@:2}" < "$smoke_test" || status=$?
  docker logs "$container"
  docker rm --force "$container"
  return "$status"
}

step_smoke() {
  smoke gpt2run-plain
  # An overlay's template may want fields that only its author knows.
  if [[ -f $overlay/Dockerfile ]]; then smoke "$image" --ready-only; fi
}

step_push() {
  docker push "$image"
}

connect_to_cluster() {
  gcloud container clusters get-credentials "$CLUSTER" --location="$ZONE"
}

step_deploy() {
  if [[ $TARGET == gke ]]; then
    connect_to_cluster
    keep_what_was_baked
    kubectl apply --namespace default --filename build/service.yaml
    kubectl wait --namespace default --for=condition=Ready --timeout=1800s "ksvc/$SERVICE"
  else
    keep_what_was_baked
    bash build/deploy.sh
  fi
}

# The live service must hold this build's model, on the device that was paid for.
step_verify() {
  local check=(python3 "$smoke_test" --ready-only --device "$variant" --wait-s "${WAIT_S:-900}"
    --fingerprint "$(< build/fingerprint)") url token port=${GATEWAY_PORT:-8080}
  if [[ $TARGET == gke ]]; then
    connect_to_cluster
    kubectl port-forward --namespace kourier-system service/kourier-internal "$port:80" &
    forwarder=$!
    trap 'kill "$forwarder" 2> /dev/null || true' EXIT
    url=http://$SERVICE.default.svc.cluster.local
    "${check[@]}" --host "${url#http://}" "http://127.0.0.1:$port"
  else
    url=$(gcloud run services describe "$SERVICE" --region="$REGION" --format='value(status.url)')
    token=$(gcloud auth print-identity-token --audiences="$url" --include-email \
      --impersonate-service-account="gpt2run-build@$PROJECT.iam.gserviceaccount.com")
    IDENTITY_TOKEN=$token "${check[@]}" "$url"
  fi
  echo "Serving $image at $url"
  say_if_unlimited
}

"step_$1"
