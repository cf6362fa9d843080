"""A tiny run that release 0.1 fine-tuned on "jumpy-fox.", and what its server then answered."""

import json
import tarfile
from pathlib import Path

import pytest
import requests

from tests.support.server import Server, gpt2run

RELEASED = Path(__file__).with_name("fixtures") / "v0.1"
EXCHANGES = list(map(json.loads, (RELEASED / "replies.jsonl").read_text().splitlines()))
FINGERPRINT = "6aebbaa0a2c7fbd1e805f688838b8d5b91c0e22427d6a67f079e239a24a5168e"
VARYING = ("id", "created", "seed", "message")  # only their types are promised

pytestmark = pytest.mark.slow


def unpack_run(folder):
    with tarfile.open(RELEASED / "run.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "run"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(model=unpack_run(tmp_path_factory.mktemp("old")), precision="float32") as server:
        yield server


def parsed(text):
    """A stream becomes its text and its last event, since it may be cut up in any way."""
    if not text.startswith("data: "):
        return json.loads(text)
    *events, done = (line.removeprefix("data: ") for line in text.split("\n\n") if line)
    events = list(map(json.loads, events))
    pieces = [piece["text"] for event in events for piece in event.get("choices", [event])]
    return {"text": "".join(pieces), "last": events[-1], "done": done}


def assert_keeps(new, old):
    """Keys may be added."""
    assert type(new) is type(old)
    if isinstance(old, dict):
        for key, value in old.items():
            if key in VARYING:
                assert type(new[key]) is type(value)
            else:
                assert_keeps(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_keeps(*pair)
    else:
        assert new == pytest.approx(old, abs=1e-4)


@pytest.mark.parametrize("old", EXCHANGES, ids=lambda each: f"{each['method']} {each['path']}")
def test_its_client_gets_the_same_reply(server, old):
    new = requests.request(old["method"], server.url + old["path"], json=old["body"], timeout=120)
    assert new.status_code == old["status"], new.text
    assert new.headers["Content-Type"].partition(";")[0] == old["type"]
    assert_keeps(parsed(new.text), parsed(old["reply"]))


def test_its_run_opens_with_every_weight_as_it_was(server):
    ready = server.get("/ready").json()
    assert (ready["source"], ready["fingerprint"]) == ("run (model-150)", FINGERPRINT)


def test_its_run_resumes_and_keeps_what_it_had_learnt(tmp_path):
    run = unpack_run(tmp_path)
    (text := tmp_path / "text.txt").write_text("jumpy-fox." * 140)
    resumed = gpt2run("finetune", text, "--out", run, "--steps", 152)
    assert "from step 150" in resumed.stderr and "holds step 152." in resumed.stdout, resumed.stderr
    served = gpt2run("generate", "jumpy", "--model", run, "--top-k=1", "--length=15")
    assert "(model-152)" in served.stderr and served.stdout == "jumpy-fox." * 2 + "\n"
