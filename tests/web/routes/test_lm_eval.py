"""lm-evaluation-harness, unchanged, gives the same scores through the server as by itself."""

import json

import numpy as np
import pytest

from tests.support.reference import run_reference
from tests.support.server import Server

EVALUATE = """
import json, os, sys
os.environ.update(HF_DATASETS_OFFLINE="1", HF_DATASETS_CACHE=sys.argv[3] + "/cache")
import lm_eval
from lm_eval.tasks import TaskManager
folder, url, tasks = sys.argv[1:]
backends = {
    "hf": dict(pretrained=folder, dtype="float32", device="cpu"),
    "local-completions": dict(model="gpt2", base_url=url, tokenizer=folder, max_length=1024),
}
scores = []
for name, arguments in backends.items():
    result = lm_eval.simple_evaluate(
        name, arguments, tasks=["last_word"], batch_size=4, bootstrap_iters=0,
        task_manager=TaskManager(include_path=tasks, include_defaults=False),
    )
    samples = sorted(result["samples"]["last_word"], key=lambda sample: sample["doc_id"])
    scores.append([sample["filtered_resps"][0] for sample in samples])
print(json.dumps(scores))
"""

pytestmark = pytest.mark.slow


def test_log_likelihoods_equal_those_of_the_transformers_backend(real_model, test_data, tmp_path):
    lines = (test_data / "wikitext-2-excerpt.txt").read_text("utf-8").splitlines()
    passages = [line.split()[:50] for line in lines if len(line.split()) > 60][:32]
    rows = [{"context": " ".join(words[:-1]), "word": " " + words[-1]} for words in passages]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "last_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{context}}",
        "doc_to_target": "{{word}}",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "last_word.yaml").write_text(json.dumps(task))
    with Server(model=real_model, precision="float32", max_batch=4) as server:
        printed = run_reference(EVALUATE, real_model, f"{server.url}/v1/completions", tmp_path)
    theirs, ours = np.array(json.loads(printed.splitlines()[-1]), float)  # [rows, (score, greedy)]
    print(f"largest difference: {np.abs(ours - theirs).max():.2g}")
    assert ours.shape == (32, 2)
    assert 0 < theirs[:, 1].sum() < 32
    assert np.abs(ours - theirs).max() < 1e-3
