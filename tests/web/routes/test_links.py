"""An item's link, through real servers."""

import json
import shutil

import pytest

from gpt2run.client.links import Links
from gpt2run.text.items.item import Item, Part
from tests.support.server import Server, wait_until
from tests.support.sites import LINK_KEY, Html, write_site

MARKUP = '"><script>alert(1)</script>'

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    template = write_site(tmp_path_factory.mktemp("site"))
    with Server(model=tiny_model, template=template, link_key=LINK_KEY) as server:
        yield server


def test_a_link_is_a_whole_page_with_a_preview_and_no_script(site):
    made = site.generate(colour="Blue")
    reply = site.get(made["link"] + ".", headers={"Sec-Fetch-Site": "cross-site"})
    page, (name, price, effect) = Html(reply), made["fields"].values()
    assert (page.meta["og:title"], page.meta["og:site_name"]) == (name, "The <b>Potion</b> Shop")
    assert page.meta["og:description"] == f"Blue · {price} · {effect}"
    assert f"{name} Colour Blue Price {price} Side effect {effect}" in page.text
    assert not {"script", "b", "i"} & set(page.tags)
    assert (reply.status_code, reply.headers["Cache-Control"]) == (200, "no-store")


def test_a_link_outlives_its_template_its_model_and_its_instance(site, slow_model, tmp_path):
    made = site.generate(owner="Ada")
    shown = Html(site.get(made["link"])).text.partition("wait.")[2].partition("Brew")[0]
    assert "Made for Ada" in shown
    (edited := tmp_path / "t.toml").write_text('length = 5\npage.title = "Renamed"')
    for settings in ({"template": edited, "rate_limit": "6/day"}, {"api_keys": "k" * 20}):
        with Server(model=slow_model, link_key=LINK_KEY, **settings) as other:
            assert all(shown in Html(other.get(made["link"])).text for _ in range(10))
            assert "Made item" not in other.log


def test_one_machine_keeps_its_key_outside_the_cache(tiny_model, tmp_path):
    settings = {"model": tiny_model, "template": write_site(tmp_path / "site")}
    home = {"XDG_DATA_HOME": str(tmp_path / "data")}
    with Server(env=home, workers=2, **settings) as first:
        made = first.generate()
    assert (tmp_path / "data/gpt2run/link-key").stat().st_mode & 0o777 == 0o600
    with Server(env=home, **settings) as restarted:
        assert made["fields"]["name"] in restarted.get(made["link"]).text


@pytest.mark.parametrize("env", [{"K_SERVICE": "a"}, {"XDG_DATA_HOME": "/dev/null"}])
def test_with_no_lasting_key_there_are_no_links_and_the_log_says_why(tiny_model, tmp_path, env):
    with Server(model=tiny_model, template=write_site(tmp_path), env=env) as server:
        assert "link" not in server.generate()
        assert server.log.count("Set GPT2RUN_LINK_KEY") == 1


def test_a_link_that_is_not_ours_gets_a_plain_page(site):
    made = site.generate()
    link, forged = made["link"], Item("tiny", [Part("model", made["fields"]["name"])])
    altered = link[:10] + ("A" if link[10] != "A" else "B") + link[11:]
    for wrong in (
        altered,
        link[:-1],
        link[:40],
        "/i/",
        link + "A" * 50_000,
        Links("another" * 5).to(forged),
        f"/i/a/b/{MARKUP}",
    ):
        page = Html(reply := site.get(wrong))
        assert (reply.status_code, "This link does not open" in page.text) == (404, True)
        assert made["fields"]["name"] not in reply.text and "script" not in page.tags


def test_withdrawn_and_the_bans_take_an_item_back(site, tiny_model, tmp_path):
    first, second, third = (site.generate(seed=seed) for seed in range(3))
    template = write_site(tmp_path, f'withdrawn = ["{site.url}{first["link"]}"]')
    template.write_text(template.read_text().replace("hemlock", second["fields"]["name"]))
    with Server(model=f"renamed={tiny_model}", template=template, link_key=LINK_KEY) as later:
        for made in (first, second):
            reply = later.get(made["link"])
            assert (reply.status_code, "has been withdrawn" in reply.text) == (410, True)
            assert made["fields"]["name"] not in reply.text
        assert later.get(third["link"]).status_code == 200
        assert "link" not in later.generate(seed=0)


def test_every_dialect_gives_the_same_link_streamed_or_not(site):
    link, asked = site.generate(seed=3, temperature=1)["link"], {"seed": 3, "temperature": 1}
    calls = {"/generate": {}, "/v1/completions": {}, "/": {"inputs": " ", "do_sample": True}}
    for path, fields in calls.items():
        for stream in (False, True):
            reply = site.post(path, json=asked | fields | {"stream": stream})
            assert f'"link":"{link}"' in reply.text, (path, stream)
    several = site.generate(**asked, nsamples=3)
    assert (several["links"][0], len(set(several["links"]))) == (link, 3)


@pytest.mark.parametrize("fields", [{"length": 0}, {"length": 9}, {"logit_bias": {"97": 100}}])
def test_only_a_whole_item_that_the_model_chose_has_a_link(site, fields):
    assert "link" not in site.generate(**fields)


def test_a_visitors_words_are_marked_and_stay_out_of_previews_and_the_log(tiny_model, tmp_path):
    (template := tmp_path / "t.toml").write_text('reply = "Dear {prefix}"\nlength = 12')
    for log_prompts in (False, True):
        with Server(
            model=tiny_model, template=template, log_prompts=log_prompts, log_format="json"
        ) as server:
            assert "link" not in server.generate(prefix="Any words", length=0)
            link = server.generate(prefix=f"secret {MARKUP}", seed=1)["link"]
            page = Html(reply := server.get(link))
            assert f"Dear secret {MARKUP}" in page.text and "A visitor typed" in page.text
            assert '<span class="visitors">secret' in reply.text and "script" not in page.tags
            assert page.meta["og:title"].startswith("Dear …") and "secret" not in str(page.meta)
            assert (link in server.log, "secret" in server.log) == (log_prompts, log_prompts)
            plain = server.generate(seed=1)["link"]
            wait_until(lambda: server.log.count("Made item") == 2)
            lines = [json.loads(line) for line in server.log.splitlines() if "Made item" in line]
            assert (len(lines[0]["item"]), lines[1]["link"]) == (12, plain)


def test_a_text_that_the_caller_cut_is_not_the_templates_item(tiny_model, tmp_path):
    (template := tmp_path / "t.toml").write_text('end = "e"')
    with Server(model=tiny_model, template=template) as server:
        wholes = (server.generate(seed=seed) for seed in range(200))
        whole = next(each for each in wholes if "link" in each and "a" in each["text"][3:])
        cut = server.generate(seed=whole["seed"], stop="a")
        assert (cut["finish_reason"], "link" in cut) == ("stop", False)


def test_a_rate_limit_below_one_item_is_refused_at_the_start(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    write_site(model)
    with pytest.raises(
        AssertionError, match=r"one item may take 9\d tokens, and --rate-limit is 90"
    ):
        Server(model=model, rate_limit="1000/day;90/hour").__enter__()


def test_an_item_from_words_that_it_omits_counts_as_a_visitors_too(tiny_model, tmp_path):
    (template := tmp_path / "t.toml").write_text('prompt = "{topic}:"\nlength = 12\n[fields.topic]')
    with Server(model=tiny_model, template=template) as server:
        steered, plain = (server.generate(topic=topic, seed=1)["link"] for topic in ("secret", ""))
        wait_until(lambda: server.log.count("Made item") == 2)
        assert (steered in server.log, plain in server.log) == (False, True)
        page = Html(server.get(steered))
        assert "from words that a visitor typed" in page.text and "secret" not in page.text
        assert page.meta["robots"] == "noindex" and "robots" not in Html(server.get(plain)).meta
