"""`gpt2run deploy` in a new project, and what it says when Google refuses."""

import json

import pytest
import requests
from click.testing import CliRunner

from gpt2run.cli import main
from gpt2run.cloud.deploy import gcloud
from gpt2run.models.bundle.reader import read_manifest
from tests.deploy.fakes import Tools
from tests.support.google_cloud import BUILD_ID, DEFAULT_ACCOUNT, PROJECT, SERVE_ACCOUNT
from tests.support.models import tiny_shape, write_transformers

KEY = "a-key-that-is-secret"
BUILDER = f"gpt2run-build@{PROJECT}.iam.gserviceaccount.com"
NO_TOKEN = {"impersonate": "PERMISSION_DENIED: iam.serviceAccounts.getOpenIdToken"}

pytestmark = pytest.mark.slow


def test_a_new_service_is_private_billed_by_request_and_checked(google, bundle):
    output = google.deploy(bundle, input="y\n")
    assert output.index("At worst") < output.index("Deploy it?")
    assert (google.is_open, google.revision["is_throttled"]) == (False, True)
    assert (google.revision["--service-account"], google.revision["--memory"]) == (
        SERVE_ACCOUNT,
        "1Gi",
    )
    assert google.roles == {(BUILDER, "roles/run.builder", PROJECT)}
    assert google.server.get("/v1/models/int8").json()["max_length"] is None
    for words in ("and wrote: ", f"{google.url}  (private", "curl ", "update-traffic", "delete"):
        assert words in output


@pytest.mark.parametrize("input", ["n\n", "", "y\n"])
def test_nothing_is_spent_without_a_yes_and_an_answer_on_the_cap(google, bundle, input):
    assert "nothing was deployed" in google.deploy(bundle, "--public", input=input, code=1)
    assert [call[0] for call in google.calls] == ["version", "config", "run"]


def test_a_first_run_outlasts_slow_permissions(google, bundle, tmp_path):
    google.lag = 2
    (keys := tmp_path / "keys.txt").write_text(KEY)
    output = google.deploy(bundle, "--public", "--api-keys-file", keys, "--spend-cap", 20)
    assert "Trying again" in output and "open to anyone with a key" in output
    assert (len(google.budgets), requests.get(f"{google.url}/generate").status_code) == (1, 401)


def test_a_refusal_that_is_not_about_a_new_change_is_not_waited_for(google, bundle):
    google.deploy(bundle)
    google.refusals = {"run deploy": "PERMISSION_DENIED: Permission 'run.services.update' denied"}
    google.deploy(bundle, code=1)
    assert len(google.called("run", "deploy")) == 1
    assert not [call for call in google.calls if {"enable", "create"} & set(call)]


@pytest.mark.parametrize("requires_invoker_check", [False, True])
def test_a_public_service_opens_last_and_as_its_organisation_allows(
    google, bundle, requires_invoker_check
):
    google.requires_invoker_check = requires_invoker_check
    assert "--spend-cap USD" in google.deploy(bundle, "--public")
    assert (google.is_open, google.admits_all_users) == (True, requires_invoker_check)
    assert {"--no-invoker-iam-check", "--member=allUsers"} & set(google.calls[-1])
    assert google.revision["--max-instances"] == "1"


def test_an_image_with_another_model_fails_and_is_not_opened(google, bundle, tmp_path):
    google.images["an-image"] = {"GPT2RUN_MODEL": str(bundle)}
    other = write_transformers(tmp_path / "other", tiny_shape(n_ctx=64))
    assert "expected the fingerprint" in google.deploy(
        other, "--image=an-image", "--public", code=1
    )
    assert not google.is_open


def test_an_image_needs_no_build_and_no_source(google, bundle):
    google.images["an-image"] = {"GPT2RUN_MODEL": str(bundle)}
    assert "and wrote: " in google.deploy("--image=an-image", "--memory=2")
    assert google.revision["--memory"] == "2Gi"
    assert [resource for *_, resource in google.roles] == ["gpt2run-link-key"]
    assert "cloudbuild.googleapis.com" not in google.apis


def test_a_gpu_fits_a_young_accounts_quota_and_must_be_in_use(google, bundle, tiny_model):
    output = google.deploy(tiny_model, "--gpu", code=1)
    assert (google.revision["--gpu"], google.revision["--max-instances"]) == ("1", "1")
    assert "expected the device gpu, but the server reports cpu" in output


def test_a_quota_that_is_too_small_names_the_maximum_that_fits(google, tiny_model):
    output = google.deploy(tiny_model, "--gpu", "--max-instances=3", code=1)
    assert "--max-instances 2, or" in output
    assert f"--quota-id=MemAllocPerProjectRegion --preferred-value={48 * 2**30}" in output


def test_the_services_own_cap_on_instances_follows_the_revisions(google, bundle):
    google.deploy(bundle, "--max-instances=30")
    assert (google.service_max, google.revision["--max-instances"]) == (30, "30")


def test_federated_credentials_impersonate_their_own_account(google, bundle):
    google.is_federated = True
    assert "and wrote: " in google.deploy(bundle)


def test_without_any_token_a_public_service_is_checked_once_it_is_open(google, bundle):
    google.is_federated, google.refusals = True, NO_TOKEN
    assert "as gcloud's credentials give no identity token" in google.deploy(bundle)
    assert "and wrote: " in google.deploy(bundle, "--public")
    assert google.is_open


def test_one_that_then_fails_its_check_is_closed_again(google, bundle, tmp_path):
    google.is_federated, google.refusals = True, NO_TOKEN
    google.images["an-image"] = {"GPT2RUN_MODEL": str(bundle)}
    other = write_transformers(tmp_path / "other", tiny_shape(n_ctx=64))
    assert "closed again" in google.deploy(other, "--image=an-image", "--public", code=1)
    assert not google.is_open


def test_a_user_who_may_not_give_roles_builds_as_the_default_account(google, bundle):
    google.refusals = {"projects add-iam": "PERMISSION_DENIED: Policy update access denied."}
    output = google.deploy(bundle, code=1)
    assert f"serviceAccount:{DEFAULT_ACCOUNT} --role=roles/run.builder" in output
    google.roles.add((DEFAULT_ACCOUNT, "roles/run.builder", PROJECT))
    assert "and wrote: " in google.deploy(bundle)


def test_a_failed_build_shows_gclouds_words_and_the_end_of_its_log(google, bundle):
    google.refusals = {"run deploy": "Build failed; check build logs for details"}
    output = google.deploy(bundle, code=1)
    assert "| ERROR: (gcloud) Build failed; check build logs" in output
    assert "| Step 7: RUN pip install\n  | No space left on device" in output
    assert f"builds log {BUILD_ID}" in output


def test_a_build_that_prints_only_dots_is_shown_to_be_alive(tmp_path, monkeypatch, capsys):
    tools = Tools(tmp_path / "bin")
    dots = "echo Uploading >&2; for n in 1 2 3 4 5; do printf . >&2; sleep 0.1; done; echo {}"
    tools.answer({"*": dots})
    monkeypatch.setenv("PATH", f"{tools.folder}:/usr/bin:/bin")
    monkeypatch.setattr(gcloud, "HEARTBEAT_S", 0.1)
    assert json.loads(gcloud.Gcloud("a", "b").run("run", "deploy", doing="building")) == {}
    shown = capsys.readouterr().err
    assert "Uploading\n" in shown and "Still building, after 0:0" in shown


@pytest.mark.parametrize(
    ("command", "said", "sentence", "mend"),
    [
        ("describe", "You do not currently have an active account.", "not logged in", "auth login"),
        (
            "enable",
            "Billing account for project '42' is not found.",
            "no billing",
            "link my-project",
        ),
        (
            "describe",
            "PERMISSION_DENIED: Permission 'run.services.get' denied. "
            "This command is authenticated as ada@example.com",
            "lacks a role",
            "user:ada@example.com --role=roles/run.sourceDeveloper",
        ),
        ("create", "Permission 'iam.serviceAccounts.create' denied", "--account", "AccountCreator"),
        ("run deploy", "Permission 'iam.serviceaccounts.actAs' denied", "act as", "AccountUser"),
        ("run deploy", "You do not have quota for using GPUs", "no quota", "quotas preferences"),
        ("run deploy", "MemAllocPerProjectRegion requested: 51 allowed: 42", "memory", "value=51"),
        ("run deploy", "The user-provided container failed to start", "not start", "logs read"),
        ("run deploy", "unrecognized arguments: --max=1", "too old", "components update"),
    ],
)
def test_a_failure_has_gclouds_words_one_sentence_and_its_mend(
    google, bundle, command, said, sentence, mend
):
    google.refusals = {command: said}
    quote, first, second = google.deploy(bundle, code=1).splitlines()[-3:]
    assert (said in quote, sentence in first, mend in second) == (True, True, True)


def test_an_old_gcloud_is_refused_before_anything_is_done(google, bundle):
    google.version = 586
    assert "gcloud 587 or later is needed, and this is 586" in google.deploy(bundle, code=1)
    assert len(google.calls) == 1


def test_without_a_project_or_gcloud_it_says_what_to_run(bundle, tmp_path):
    for path, words in ((Tools(tmp_path / "bin").folder, "config set project"), ("-", "installed")):
        done = CliRunner().invoke(main, ["deploy", str(bundle)], env={"PATH": str(path)})
        assert (done.exit_code, words in done.output) == (1, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give a SOURCE or an --image"),
        (["--image=a", "--template=t.toml"], "put template.toml in the model's folder"),
        (["--image=a", "--out=out"], "needs a SOURCE and no --image"),
        (["--image=a b"], "expected an image's address"),
        (["--image=a", "--spend-cap=nan"], "not a number"),
    ],
)
def test_flags_that_cannot_work_are_refused(google, words, message):
    assert message in google.deploy(*words, code=2)


def test_keys_are_in_no_command_no_output_and_no_image(google, bundle, tmp_path):
    (keys := tmp_path / "keys.txt").write_bytes(f"\ufeff{KEY}\r\nanother-long-key\r\n".encode())
    output = google.deploy(bundle, "--api-keys-file", keys)
    assert google.secrets == {"gpt2run-api-keys": [f"{KEY},another-long-key"]}
    assert google.revision["secrets"] == {"GPT2RUN_API_KEYS": "gpt2run-api-keys:1"}
    assert KEY not in output + str(google.calls)
    google.deploy(bundle, "--api-keys-file", keys, "--out", tmp_path / "out")
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert files and not [file for file in files if KEY.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        (f"{KEY}  # prod", 1, "a comment"),
        ("\n", 1, "is empty"),
        (f"{KEY}\nother", 0, "with 2 keys"),
    ],
)
def test_a_file_of_keys_is_counted_or_refused(google, bundle, tmp_path, text, code, message):
    (keys := tmp_path / "keys.txt").write_text(text, "utf-16")
    output = google.deploy(bundle, "--dry-run", "--api-keys-file", keys, code=code)
    assert message in output and KEY not in output


def test_a_model_in_a_bucket_is_downloaded_by_an_account_that_may_read_only_it(
    google, bundle, storage
):
    storage.put_folder("poet-1", bundle)
    source = "gs://models/poet-1"
    google.images["no-model"] = {}
    assert read_manifest(bundle).source in google.deploy(source, "--image=no-model")
    assert google.revision["env"]["GPT2RUN_MODEL"] == f"poet-1={source}"
    assert google.roles == {(SERVE_ACCOUNT, "roles/storage.objectViewer", "gs://models")}
