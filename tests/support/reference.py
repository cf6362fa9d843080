"""Runs transformers and gpt-2-simple, each in a process of its own, as the references."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.server import ROOT

REFERENCE = ROOT / ".venv-reference" / "bin"
# When two threads make torch's first call to `tanh` or its like, MKL now and then gives one of them
# a low-accuracy kernel, which moves GPT-2's logits by over 1e-3:
# https://github.com/pytorch/pytorch/issues/188792
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

_LOGITS = """
import json, sys, numpy, torch, transformers
folder, out, ids, new = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4])
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
with torch.no_grad():
    logits = model(torch.tensor([ids])).logits[0].numpy()
    for _ in range(new):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
numpy.savez(out, logits=logits, ids=ids)
"""

_SIMPLE = """
import json, sys, gpt_2_simple as gpt2
parent, name, prefix, length = sys.argv[1:]
session = gpt2.start_tf_sess()
gpt2.load_gpt2(session, checkpoint_dir=parent, run_name=name)
print(json.dumps(gpt2.generate(session, checkpoint_dir=parent, run_name=name, prefix=prefix,
                               length=int(length), top_k=1, return_as_list=True)[0]))
"""


def run_python(python, script, *arguments, **variables):
    command = [str(python), "-c", script, *map(str, arguments)]
    env = os.environ | variables
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def run_reference(script, *arguments):
    if not (REFERENCE / "python").exists():
        pytest.skip("`make reference` installs transformers, which this test compares with")
    return run_python(REFERENCE / "python", script, *arguments, **ONE_THREAD)


def transformers_output(folder, token_ids, scratch, new_tokens=0):
    """The logits after each token, and the greedy continuation."""
    run_reference(_LOGITS, folder, scratch / "out.npz", json.dumps(token_ids), new_tokens)
    saved = np.load(scratch / "out.npz")
    return saved["logits"], saved["ids"][len(token_ids) :].tolist()


def gpt2_simple_greedy(run, prefix, length):
    printed = run_python(sys.executable, _SIMPLE, run.parent, run.name, prefix, length)
    return json.loads(printed.splitlines()[-1])
