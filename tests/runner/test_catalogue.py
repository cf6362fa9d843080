"""Many models in one server, with their own tokenizers and templates."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from gpt2run.errors import UserError
from gpt2run.models.memory import TENSORFLOW_BYTES, limit_needed, resident_bytes
from gpt2run.models.sources.resolve import named_sources
from gpt2run.prepare import prepare
from gpt2run.runner.catalogue import Catalogue
from gpt2run.settings import load_settings
from tests.support.backends import fetched
from tests.support.checkpoints import SHAPE, edit_json
from tests.support.events import metric
from tests.support.models import tiny_shape, write_transformers
from tests.support.server import Server, wait_until

NAMES = list("abcdef")
FIELDS = {"prefix": "in the", "length": 60, "seed": 5}
FOR_TWO = 2 * resident_bytes(SHAPE, "int8") + 1

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    top = tmp_path_factory.mktemp("many")
    for seed, name in enumerate(NAMES):
        source = write_transformers(top / "sources" / name, seed=seed)
        prepare(str(source), top / "models" / name, load_settings())
    os.truncate(shutil.copytree(top / "models" / "a", top / "models" / "cut") / "weights.bin", 9)
    write_transformers(top / "models" / "large", tiny_shape(n_layer=9))
    spaced = write_transformers(top / "models" / "spaced")
    (spaced / "tokenizer_config.json").write_text("{}")
    edit_json(spaced / "tokenizer_config.json", add_prefix_space=True)
    shutil.copytree(top / "models" / "a", top / "models" / "templated")
    (top / "templates").mkdir()
    (top / "templates" / "templated.toml").write_text(
        'prompt = "in {word}{prefix}"\nreply = "{word}:"\nlength = 60\n'
        '[fields.word]\ndefault = "the"\nrefused = ["no"]\n'
    )
    return top


@pytest.fixture(scope="module")
def server(folder):
    settings = {"models_dir": folder / "models", "template": folder / "templates"}
    with Server(**settings, weights_cache=FOR_TWO, workers=2, max_batch=4) as running:
        yield running


def test_each_reply_is_that_of_the_model_served_alone(server, tiny_server, folder):
    def ask(name):
        return server.generate(**FIELDS, model=name)

    in_turn = [ask(name) for name in NAMES]
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, NAMES * 4)) == in_turn * 4
    assert len({reply["text"] for reply in in_turn}) == 6
    assert in_turn[0] == server.generate(**FIELDS) == tiny_server.generate(**FIELDS)
    with Server(model=folder / "models" / "f") as alone:
        assert in_turn[-1] == alone.generate(**FIELDS)

    assert 0 < metric(server, "model_resident_bytes") <= FOR_TWO
    assert metric(server, "model_loads_total") - metric(server, "model_evictions_total") == 2
    assert metric(server, "tokens_total", model="f", kind="generated") == 5 * 60
    assert metric(server, "busy_seconds_total", model="f") > 0
    mapped = [m.path for m in server.runner.memory_maps() if m.path.endswith("weights.bin")]
    assert len(mapped) <= 3  # those that are loaded, and the last that was fetched


def test_a_name_is_never_a_path(server, folder):
    for name in ("nope", "../sources/a", str(folder / "sources" / "a"), "gs://b/a", "distilgpt2"):
        for path in ("/generate", "/v1/completions", "/tokenize"):
            error = server.post(path, json={"model": name}).json()["error"]
            assert (error["code"], error["param"]) == ("model_not_found", "model")


@pytest.mark.parametrize(("name", "words"), [("cut", "weights.bin"), ("large", "--weights-cache")])
def test_a_model_that_cannot_load_fails_alone(server, name, words):
    reply = server.post("/", json={"model": name})
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (503, True)
    assert server.generate(**FIELDS)["finish_reason"] == "length"


def test_a_model_that_breaks_after_its_first_use_fails_alone(server, folder):
    server.post("/tokenize", json={"model": "e"})
    for name in "bcd":
        server.generate(model=name, length=1)
    server.post("/tokenize", json={"model": "spaced"})
    weights = folder / "models" / "e" / "weights.bin"
    weights.rename(weights.with_suffix(".away"))
    assert "weights.bin" in server.post("/", json={"model": "e"}).json()["error"]["message"]
    weights.with_suffix(".away").rename(weights)
    assert server.post("/", json={"model": "e"}).status_code == 503  # not tried again at once
    wait_until(lambda: server.post("/", json={"model": "e", "length": 1}).ok)


def test_the_wait_for_a_first_use_is_bounded_in_time_and_number_and_drains(folder, tmp_path):
    never_ends = tmp_path / "slow"
    shutil.copytree(folder / "models" / "b", never_ends)
    (never_ends / "vocabulary.json").unlink()
    os.mkfifo(never_ends / "vocabulary.json")
    models = f"a={folder / 'models' / 'a'},slow={never_ends}"
    with Server(model=models, max_batch=1, max_queue=1) as server, ThreadPoolExecutor(3) as pool:
        late = server.post("/", json={"model": "slow", "deadline_ms": 100})
        assert (late.status_code, "still being fetched" in late.text) == (429, True)
        asked = as_completed(pool.submit(server.get, "/?model=slow") for _ in range(3))
        assert next(asked).result().status_code == 429
        assert server.generate(length=1)["finish_reason"] == "length"
        server.process.terminate()
        assert [each.result().json()["error"]["code"] for each in asked] == ["shutting_down"] * 2
        assert server.process.wait(30) == 0


def test_a_conversion_must_fit_beside_the_models_that_are_loaded(folder, tmp_path):
    other = write_transformers(tmp_path / "other")
    limit = limit_needed(SHAPE, "int8", 16) + 10**6
    catalogue = fetched(model=(f"a={folder / 'models' / 'a'}", f"b={other}"), memory_limit=limit)
    catalogue.open("a").close()
    with pytest.raises(UserError, match=r"converting the model needs.*lower --weights-cache"):
        catalogue.fetch("b")


def test_a_float_model_must_leave_room_for_tensorflows_package(tiny_bundles):
    models = tuple(f"{name}={path}" for name, path in tiny_bundles.items())
    with pytest.raises(UserError, match="a model in float32 beside the others needs"):
        fetched(model=models, memory_limit="512MiB").fetch("float32")
    catalogue = fetched(model=models, memory_limit="1GiB")
    before = catalogue.plan.weights_bytes
    catalogue.fetch("float32")
    assert before - catalogue.plan.weights_bytes == TENSORFLOW_BYTES


def test_each_model_has_its_own_tokenizer(server):
    def tokens(model, prompt):
        return server.post("/tokenize", json={"model": model, "prompt": prompt}).json()["tokens"]

    assert tokens("spaced", "the") == tokens("a", " the") != tokens("a", "the")


def test_a_template_applies_in_both_dialects_and_stays_hidden(server):
    plain = server.generate(**FIELDS, include_prefix=False)["text"]
    assert server.generate(model="templated", seed=5)["text"] == f"the:{plain}"
    same = {"model": "templated", "seed": 5, "temperature": 0.7}
    endless = same | {"ignore_eos": True}
    assert server.post("/v1/completions", json=endless).json()["choices"][0]["text"] == plain
    for path, fields, param in (
        ("/generate", {"word": "NO"}, "word"),
        ("/generate", {"word": ["a"]}, "word"),
        ("/v1/completions", {"word": "no"}, "word"),
        ("/v1/completions", {"prompt": [1]}, "prompt"),
        ("/v1/completions", {"echo": True, "logprobs": 0}, "echo"),
    ):
        assert server.post(path, json=same | fields).json()["error"]["param"] == param
    listed = {model["id"]: model for model in server.get("/v1/models").json()["data"]}
    assert list(listed)[:2] == ["a", "b"]
    assert listed["templated"]["template"]["fields"][0]["default"] == "the"
    assert "in {word}" not in str(listed)


def test_a_template_named_after_no_model_stops_the_start(folder, tiny_model):
    with Server(model=tiny_model, template=folder / "templates", wait=False) as failing:
        assert failing.process.wait(120) == 1
        assert "templated.toml is named after no model" in failing.log


def test_the_portable_path_evicts_too(folder):
    models = ",".join(f"{name}={folder / 'sources' / name}" for name in "ab")
    settings = {"precision": "float16", "xla": True, "max_batch": 1, "weights_cache": "500kB"}
    with Server(model=models, **settings) as server:
        first, other, again = (server.generate(**FIELDS, model=name) for name in "aba")
        assert first == again != other
        assert metric(server, "model_evictions_total") == 2


def test_names(monkeypatch):
    monkeypatch.setenv("GPT2RUN_MODEL", "gs://b/my run, v2.tar.gz, poems=x=y,z")
    assert named_sources(load_settings().model) == {
        "my-run-v2": "gs://b/my run, v2.tar.gz",
        "poems": "x=y,z",
    }
    with pytest.raises(UserError, match="two models are named run1"):
        named_sources(("a/run1", "b/run1/"))


def test_one_model_is_looked_up_by_its_name(server, tiny_server):
    assert server.get("/v1/models/b").json()["id"] == "b"
    assert server.get("/v1/models/nope").json()["error"]["code"] == "model_not_found"
    assert tiny_server.get("/v1/models/any").json()["id"] == "tiny"


def test_a_model_that_changes_after_its_first_use_is_refused(tmp_path):
    catalogue = fetched(model=str(write_transformers(tmp_path / "model")))
    catalogue.open("model").close()
    write_transformers(tmp_path / "model", seed=1)
    with pytest.raises(UserError, match="has changed since it was first read"):
        catalogue.open("model")


def test_only_a_sound_bundles_vocabulary_is_given_early(tiny_bundles, tiny_model, tmp_path):
    bundle = shutil.copytree(tiny_bundles["int8"], tmp_path / "bundle")
    catalogue = Catalogue(load_settings(model=(f"bundle={bundle}", f"export={tiny_model}")))
    sound = (file := bundle / "vocabulary.json").read_bytes()
    assert catalogue.peek_vocabulary("bundle") == sound
    assert catalogue.peek_vocabulary("export") is None
    file.write_bytes(sound[::-1])
    assert catalogue.peek_vocabulary("bundle") is None
    file.unlink()
    assert catalogue.peek_vocabulary("bundle") is None
