#!/usr/bin/env bash
# Prepares a Google Cloud project for cloudbuild.yaml, or removes what that made. Safe to repeat.
#
#   deploy/project.sh up|down --project ID [--region us-central1] [--bucket NAME] [--dry-run]
#
#   --bucket   a bucket of models, which builds and the service may then read
#   --dry-run  prints the commands and runs none
set -euo pipefail
# shellcheck source=deploy/common.sh
source "$(dirname "$0")/common.sh"

BUILD_ROLES=(logging.logWriter run.developer run.invoker)

read_bucket() {
  retry gcloud storage buckets add-iam-policy-binding "gs://$1" --format=none \
    --member="serviceAccount:$(account "$2")" --role=roles/storage.objectViewer
}

# act_as ACCOUNT ROLE: what builds may do with that account.
act_as() {
  retry gcloud iam service-accounts add-iam-policy-binding "$(account "$1")" --format=none \
    --member="serviceAccount:$(account build)" --role="roles/$2"
}

up() {
  run gcloud services enable artifactregistry.googleapis.com cloudbuild.googleapis.com \
    iam.googleapis.com iamcredentials.googleapis.com run.googleapis.com storage.googleapis.com
  exists gcloud artifacts repositories describe gpt2run --location="$region" ||
    run gcloud artifacts repositories create gpt2run --location="$region" --repository-format=docker
  create_account build
  create_account serve
  grant add build "${BUILD_ROLES[@]}"
  retry gcloud artifacts repositories add-iam-policy-binding gpt2run --location="$region" \
    --member="serviceAccount:$(account build)" --role=roles/artifactregistry.writer --format=none
  act_as serve iam.serviceAccountUser
  act_as build iam.serviceAccountTokenCreator # to call the private service after deploying it
  # Sources are uploaded to this bucket.
  exists gcloud storage buckets describe "gs://${project}_cloudbuild" ||
    run gcloud storage buckets create "gs://${project}_cloudbuild" --uniform-bucket-level-access
  read_bucket "${project}_cloudbuild" build
  if [[ $bucket ]]; then
    read_bucket "$bucket" build
    read_bucket "$bucket" serve
  fi
}

# gcloud asks before each deletion. Buckets stay, since other work may use them.
down() {
  local name
  ASSUME=present
  if exists gcloud artifacts repositories describe gpt2run --location="$region"; then
    run gcloud artifacts repositories delete gpt2run --location="$region"
  fi
  grant remove build "${BUILD_ROLES[@]}" || true
  for name in build serve; do
    if exists gcloud iam service-accounts describe "$(account $name)"; then
      run gcloud iam service-accounts delete "$(account $name)"
    fi
  done
  name_services
}

# They are not ours to delete, and they go on being billed.
name_services() {
  local list=(gcloud run services list --quiet --format='value(name,region)') services name place
  show "${list[@]}"
  [[ $dry_run ]] && return
  services=$("${list[@]}") || fail "could not list the services, so some may still be running"
  while read -r name place; do
    [[ $name ]] || continue
    echo "# $name is still running in $place. To remove it, run:"
    echo "#   gcloud run services delete $name --region=$place --project=$project"
  done <<< "$services"
}

action=${1:-} project='' region=us-central1 bucket=''
[[ $action =~ ^(up|down)$ ]] || { usage; [[ $action == --help ]]; exit; }
parse "project region bucket" "${@:2}"
bucket=${bucket#gs://}
require region '[a-z]+-[a-z]+[0-9]+' "a region, as us-central1"
require bucket '([a-z0-9][a-z0-9._-]+)?' "a bucket's name, without a path"
use_project
"$action"
