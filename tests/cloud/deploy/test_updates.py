"""No update loosens a service's keys, limits or templates unless it is told to."""

import pytest
import requests

from tests.support.google_cloud import DEFAULT_ACCOUNT, PROJECT, SERVE_ACCOUNT, Refusal

KEY = "a-key-that-is-secret"
BANS = 'length = 9\nbanned = ["darn", "heck"]\n'

pytestmark = pytest.mark.slow


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys.txt").write_text(KEY)
    return tmp_path / "keys.txt"


def is_banned(google, word, **fields):
    return google.server.post("/generate", json={"prefix": word} | fields).status_code == 400


def deploy_plainly(google, model, *flags):
    google.apis.add("run.googleapis.com")
    google.images["plain"] = {"GPT2RUN_MODEL": str(model)}
    google.gcloud(["run", "deploy", "gpt2run", "--image=plain", *flags])


@pytest.mark.parametrize("update", ["source", "image", "settings"])
def test_an_update_keeps_all_that_it_does_not_name(google, with_template, keys, update):
    bundle = with_template("length = 30")
    flags = [
        "--public",
        "--rate-limit=900/hour",
        "--max-length=30",
        "--deadline-ms=9000",
        "--cpu=4",
    ]
    flags += ["--allowed-origins=https://a.example,https://b.example", "--max-instances=2"]
    flags += [
        "--billing=instance",
        "--memory=3",
        "--max-batch=4",
        "--scale-at=2",
        "--trusted-proxies=2",
    ]
    google.deploy(bundle, "--api-keys-file", keys, *flags)
    before = dict(google.revision)
    words = {"source": [bundle], "image": ["--image", before["--image"]], "settings": []}[update]
    output = google.deploy(*words)
    assert "open to anyone with a key" in output and "gpt2run-0=100" in output
    same = [key for key in before if not any(w in key for w in ("image", "source", "update"))]
    assert {key: google.revision[key] for key in same} == {key: before[key] for key in same}
    assert "RATE_LIMIT" not in str(google.calls)


def test_a_setting_that_is_named_changes_and_the_queue_follows_the_batch(google, bundle):
    google.deploy(bundle, "--public", "--max-batch=2")
    google.deploy("--rate-limit=99999/hour", "--max-batch=16")
    env = google.revision["env"]
    assert (env["GPT2RUN_RATE_LIMIT"], env["GPT2RUN_MAX_QUEUE"]) == ("99999/hour", "64")


def test_a_given_template_is_never_dropped_for_the_models_own(google, with_template, tmp_path):
    own = with_template("length = 9")
    (strict := tmp_path / "strict.toml").write_text(BANS)
    assert "the given template and 2 bans" in " ".join(
        google.deploy(own, "--template", strict).split()
    )
    assert "would lose the template that --template gave it" in google.deploy(own, code=1)
    assert not google.called("run", "deploy") and is_banned(google, "darn")
    google.deploy(own, "--drop-rules")
    assert not is_banned(google, "darn")


def test_a_models_own_template_may_only_get_stricter(google, with_template, bundle):
    own = with_template(BANS)
    google.deploy(own)
    google.deploy(with_template(BANS.replace('"heck"', '"heck", "drat"')))
    for text, loss in (
        (BANS.replace('"heck"', '"drat", "gosh", "golly"'), "banned"),
        (BANS.replace('"heck"', '"heck", "drat"').replace("9", "10"), "length"),
    ):
        assert f"looser rules than it had: {loss}." in google.deploy(with_template(text), code=1)
    assert "left without its template" in google.deploy(f"own={bundle}", code=1)
    assert "left without its template" in google.deploy(f"renamed={bundle}", code=1)
    assert is_banned(google, "drat")


def test_each_of_several_models_keeps_its_own_template(google, with_template, bundle, tmp_path):
    first, second = with_template(BANS, "first"), with_template('banned = ["drat"]', "second")
    google.deploy(first, second)
    assert "the model second would be left" in google.deploy(first, f"second={bundle}", code=1)
    (told := tmp_path / "templates").mkdir()
    (told / "first.toml").write_text("length = 20")
    assert "the model second" in google.deploy(
        first, f"second={bundle}", "--template", told, code=1
    )
    google.deploy(first, second, f"third={bundle}", "--template", told)
    assert is_banned(google, "drat", model="second") and not is_banned(
        google, "darn", model="first"
    )


def test_the_server_itself_refuses_an_image_that_has_lost_its_template(
    google, with_template, bundle
):
    google.images = {
        "a": {"GPT2RUN_MODEL": str(with_template(BANS))},
        "b": {"GPT2RUN_MODEL": str(bundle)},
    }
    google.deploy("--image=a")
    assert "did not start" in google.deploy("--image=b", code=1)
    assert "left without its template" in google.start_log
    with pytest.raises(Refusal, match="container failed"):
        deploy_plainly(google, bundle)
    assert is_banned(google, "darn")
    google.deploy("--image=b", "--drop-rules")
    assert not is_banned(google, "darn")


def test_a_plain_service_keeps_its_template_and_keys_and_gets_a_safe_account(
    google, with_template, bundle
):
    google.apis.add("secretmanager.googleapis.com")
    google.secrets["mine"] = [KEY]
    google.roles.add((DEFAULT_ACCOUNT, "roles/secretmanager.secretAccessor", "mine"))
    deploy_plainly(
        google, own := with_template(BANS), "--update-secrets=GPT2RUN_API_KEYS=mine:latest"
    )
    assert "left without its template" in google.deploy(bundle, code=1)
    google.deploy(own)
    assert google.revision["--service-account"] == SERVE_ACCOUNT
    assert google.server.get("/generate").status_code == 401


def test_an_account_that_the_owner_chose_is_kept(google, bundle):
    google.accounts.add(mine := f"mine@{PROJECT}.iam.gserviceaccount.com")
    google.deploy(bundle, "--account", mine)
    google.deploy(bundle)
    assert (google.revision["--service-account"], SERVE_ACCOUNT in google.accounts) == (mine, False)


@pytest.mark.parametrize(
    ("label", "message"),
    [("template", "that --template gave it"), ("settings", "limits built into")],
)
def test_what_an_earlier_release_built_into_its_image_is_not_lost(
    google, with_template, label, message
):
    deploy_plainly(google, own := with_template(BANS))
    google.labels["gpt2run-baked"] = label
    assert message in google.deploy(own, code=1)
    google.deploy(own, "--drop-rules")
    google.deploy(own)
    assert google.labels == {}


def test_a_service_that_cannot_be_asked_for_its_rules_is_not_replaced(google, bundle):
    deploy_plainly(google, bundle)
    google.refusals = {"identity-token": "No identity token can be obtained"}
    assert "cannot tell whether gpt2run has a template" in google.deploy(bundle, code=1)


def test_after_a_rollback_an_update_starts_from_the_revision_that_serves(
    google, with_template, bundle, keys
):
    own = with_template(BANS)
    google.deploy(own, "--api-keys-file", keys, "--rate-limit=900/hour")
    keys.write_text("a-key-that-leaked")
    google.deploy(
        bundle, "--drop-rules", "--api-keys-file", keys, "--rate-limit=99999/hour", "--log-prompts"
    )
    google.gcloud("run services update-traffic gpt2run --to-revisions=gpt2run-0=100")
    assert "left without its template" in google.deploy(bundle, code=1)
    google.deploy(own)
    assert (google.serving, google.is_pinned) == (2, False)
    for part in ("env", "secrets"):
        assert google.revision[part] == google.revisions[0][part]


@pytest.mark.parametrize("opened", [{"checks_invokers": False}, {"admits_all_users": True}])
def test_a_service_that_was_opened_elsewhere_gets_limits_and_can_be_closed(google, bundle, opened):
    google.deploy(bundle)
    vars(google).update(opened)
    assert "Access    public" in google.deploy(bundle)
    assert google.revision["env"]["GPT2RUN_RATE_LIMIT"] == "20000/hour"
    google.lag = 2
    assert "(private" in google.deploy("--private")
    assert requests.get(f"{google.url}/ready").status_code == 403
    assert google.revision["env"]["GPT2RUN_RATE_LIMIT"] == "20000/hour"


def test_a_service_that_stays_open_is_not_called_private(google, bundle):
    google.deploy(bundle, "--public")
    google.lag = 1000
    assert "still answers anyone" in google.deploy("--private", code=1)


def test_a_public_service_allows_its_templates_length_and_shows_its_fields(google, with_template):
    own = with_template(
        'prompt = "{kind}"\nlength = 300\n[fields.kind]\nrequired = true\nallowed = ["ale"]'
    )
    output = google.deploy(own, "--public")
    assert "--max-length=300" in output and '"kind": "ale"' in output


def test_a_public_services_length_follows_a_longer_template(google, with_template):
    google.deploy(with_template("length = 30"), "--public")
    google.deploy(with_template("length = 300"), "--drop-rules")
    assert google.server.get("/v1/models/any").json()["max_length"] == 300


def test_a_private_service_with_a_rate_limit_has_one_instance_once_it_is_public(google, bundle):
    google.deploy(bundle, "--rate-limit=5000/hour")
    assert google.revision["--max-instances"] == "3"
    google.deploy("--public")
    assert google.revision["--max-instances"] == "1"


def test_a_precision_is_honoured_or_refused(google, tiny_model, storage):
    storage.put_folder("poet", tiny_model)
    google.images["no-model"] = {}
    google.deploy("gs://models/poet", "--image=no-model", "--precision=float32")
    assert google.server.get("/ready").json()["precision"] == "float32"
    assert "give its SOURCE" in google.deploy("--precision=float16", code=1)
