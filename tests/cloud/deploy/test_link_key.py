"""`deploy` makes the key that signs links, once."""

import pytest
import requests

from tests.support.sites import POTIONS, Html, write_site

pytestmark = pytest.mark.slow


def test_a_link_outlives_updates_and_the_key_is_in_no_command_or_image(
    google, with_template, bundle
):
    google.deploy(bundle, "--public")
    google.deploy("--max-length=90")
    assert google.secrets == {}
    output = google.deploy(with_template(POTIONS))
    [key] = google.secrets["gpt2run-link-key"]
    assert key not in output + str(google.calls)
    assert not [
        f
        for f in google.folder.glob("app-*/**/*")
        if f.is_file() and key.encode() in f.read_bytes()
    ]
    made = requests.get(f"{google.url}/generate").json()
    google.deploy(with_template(POTIONS.replace("hidden", "edited")))
    assert not google.called("secrets")
    google.revisions.clear()  # The service is deleted, and its secret stays.
    google.deploy(with_template(POTIONS), "--public")
    assert google.secrets["gpt2run-link-key"] == [key]
    assert Html(google.server.get(made["link"])).meta["og:title"] == made["fields"]["name"]


def test_a_user_who_may_not_make_secrets_gets_a_site_without_links(google, with_template):
    google.refusals = {"secrets create": "PERMISSION_DENIED: secretmanager.secrets.create"}
    assert "Items get no links until" in google.deploy(with_template(POTIONS))
    assert "link" not in google.server.generate()


def test_a_curated_site_travels_with_its_files_and_is_checked_by_an_item(google, bundle, tmp_path):
    output = google.deploy(bundle, "--template", write_site(tmp_path / "site", "live = false", 1))
    assert "and showed: 'Colour: Red" in output and "/items/random" in output
    assert google.server.get("/ui/image").ok


def test_a_rate_limit_below_one_item_is_refused_before_the_build(google, with_template):
    assert "no visitor could" in google.deploy(
        with_template(POTIONS), "--rate-limit=50/day", code=1
    )
    assert not google.called("run", "deploy")
