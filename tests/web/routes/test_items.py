"""The owner's chosen items, for programs and as a gallery, and the site's previews."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.web.accent import contrast, style_sheet
from tests.support.server import Server, gpt2run
from tests.support.sites import LINK_KEY, PNG, Html, write_site

COUNT = 10_000

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    """Its files have come through a bundle."""
    model = shutil.copytree(tiny_model, tmp_path_factory.mktemp("site") / "model")
    write_site(model, items=COUNT)
    bundle = model.with_name("bundle")
    assert gpt2run("prepare", model, "--out", bundle).returncode == 0
    shutil.rmtree(model)
    with Server(model=bundle, link_key=LINK_KEY) as server:
        yield server


def test_ten_thousand_items_are_paged_without_the_banned_one(site):
    first, last = (site.get(f"/items?page={page}").json() for page in (1, 334))
    assert (first["total"], first["pages"], len(first["items"]), len(last["items"])) == (
        COUNT,
        334,
        30,
        10,
    )
    item = last["items"][-1]
    assert item["fields"] == {
        "colour": "Blue",
        "name": "Potion 9999",
        "price": "9999",
        "side_effect": "It fizzes.",
    }
    assert Html(site.get(item["link"])).meta["og:title"] == item["title"] == "Potion 9999"
    gallery = Html(site.get("/gallery?page=334"))
    assert (gallery.tags.count("li"), "Page 334 of 334" in gallery.text) == (10, True)
    assert {item["link"][1:], "gallery?page=333"} <= set(gallery.links)


@pytest.mark.parametrize(
    ("page", "status"), [("335", 404), ("0", 404), ("x", 400), ("9" * 5000, 400)], ids=list("abcd")
)
def test_a_page_that_is_not_there_is_explained(site, page, status):
    reply = site.get(f"/items?page={page}")
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, "page")
    assert "There is no such page" in Html(site.get(f"/gallery?page={page}")).text


def test_random_items_differ_and_follow_a_fields_value(site):
    found = [site.get("/items/random?colour=blue").json() for _ in range(10)]
    assert {item["fields"]["colour"] for item in found} == {"Blue"}
    assert len({item["link"] for item in found}) > 1
    assert site.get("/items/random?colour=green").status_code == 404
    assert "gallery?page=2&colour=Red" in Html(site.get("/gallery?colour=Red")).links


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/ui", {}),
        ("/", {"User-Agent": "Slackbot-LinkExpanding 1.0 (+https://api.slack.com/robots)"}),
        ("/?fbclid=1", {"User-Agent": "facebookexternalhit/1.1"}),
        ("/", {"User-Agent": "Mozilla/5.0 (compatible; Discordbot/2.0)"}),
        ("/", {"User-Agent": "Mozilla/5.0 (an unknown fetcher)", "Accept": "text/html"}),
        ("/?utm_source=a", {"Upgrade-Insecure-Requests": "1"}),
    ],
)
def test_previews_have_the_owners_words_and_picture(site, path, headers):
    page = Html(site.get(path, headers=headers))
    assert page.meta["og:title"] == "The <b>Potion</b> Shop"
    assert page.meta["og:description"] == "Brewed <i>while</i> you wait."
    assert page.meta["og:image"] == f"{site.url}/ui/image"
    assert not {"b", "i", "u"} & set(page.tags)


def test_a_program_still_gets_json_and_the_picture_is_served(site):
    for agent in ("Java/21", "DiscordBot (https://example.com, 1)"):
        assert "link" in site.get("/", headers={"User-Agent": agent, "Accept": "text/html"}).json()
    picture = site.get("/ui/image")
    assert (picture.content, picture.headers["Content-Type"]) == (PNG, "image/png")
    page = Html(site.get(site.generate()["link"], headers={"X-Forwarded-Proto": "https"}))
    assert page.meta["og:image"] == f"https://127.0.0.1:{site.port}/ui/image"
    assert 'Thanks to "<u>all</u>" who helped.' in page.text


def test_a_site_that_is_not_live_serves_nothing_else(site, tiny_model, tmp_path):
    live, kept, pruned = site.generate(), *site.get("/items").json()["items"][1:3]
    template = write_site(tmp_path, "live = false", items=2)
    with Server(model=tiny_model, template=template, link_key=LINK_KEY) as server:
        for path in (
            "/",
            "/generate",
            "/ui/generate",
            "/generate_stream",
            "/models/a",
            "/v1/completions",
            "/v1/chat/completions",
        ):
            reply = server.post(path, json={"inputs": "a"} if "/v1" not in path else {})
            assert (reply.status_code, "not_live" in reply.text) == (403, True), path
        assert [server.get(each["link"]).status_code for each in (kept, pruned, live)] == [
            200,
            410,
            410,
        ]
    more = gpt2run(
        "generate",
        "--model",
        tiny_model,
        "--template",
        template,
        "--count=2",
        "--out",
        tmp_path / "best.csv",
    )
    assert "has 5" in more.stderr


def test_keys_guard_the_items_and_the_owners_words(tiny_model, tmp_path):
    with Server(
        model=tiny_model, template=write_site(tmp_path, items=2), api_keys="k" * 20
    ) as server:
        item = server.get("/items/random", headers={"Authorization": f"Bearer {'k' * 20}"}).json()
        for path in ("/items", "/items/random", "/ui/random", "/gallery", "/ui/image"):
            assert server.get(path).status_code in (401, 404)
        assert "Potion" not in server.get("/ui").text + server.get("/gallery").text
        page = server.get(item["link"]).text
        assert item["title"] in page and "Shop" not in page


def test_a_server_without_items_says_so(tiny_server):
    assert "names no [page] items" in tiny_server.get("/items").json()["error"]["message"]
    assert "link" not in tiny_server.generate(length=2)


@given(st.binary(min_size=3, max_size=3))
def test_any_accent_can_be_read_in_light_and_dark(colour):
    light, dark = (
        {
            name.strip("{- "): bytes.fromhex(value.strip(" #"))
            for name, _, value in (each.partition(":") for each in part.split(";")[:-1])
        }
        for part in style_sheet(colour.hex()).split(":root")[1:]
    )
    for named, grounds in ((light, ["f6f5f1", "ffffff"]), (dark, ["111514", "1a1f1e"])):
        for ground in (named["on-accent"], named["tint"], *map(bytes.fromhex, grounds)):
            assert contrast(named["accent"], ground) >= 4.5
