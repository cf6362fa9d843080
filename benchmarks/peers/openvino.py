"""OpenVINO with int8 weights: exported by Optimum Intel, and run by GenAI's `LLMPipeline`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

from benchmarks.peers.work import Work


def convert(source: Path, folder: Path) -> None:
    optimum = Path(sys.executable).with_name("optimum-cli")
    options = ["--task=text-generation-with-past", "--weight-format=int8"]
    subprocess.run([optimum, "export", "openvino", "-m", source, *options, folder], check=True)


class Model:
    def __init__(self, folder: Path, threads: int, attention: str, lookup: bool = False) -> None:
        self.version = genai.__version__.partition("-")[0]
        self._folder = folder
        self._properties = {"INFERENCE_NUM_THREADS": threads}
        self._guessing = {"num_assistant_tokens": 3, "max_ngram_size": 3} if lookup else {}
        options = self._properties | ({"prompt_lookup": True} if lookup else {})
        self._pipeline = genai.LLMPipeline(
            str(folder), "CPU", ATTENTION_BACKEND=attention, **options
        )

    def generate(self, work: Work) -> list[int]:
        config = genai.GenerationConfig(
            max_new_tokens=work.new_tokens,
            ignore_eos=True,
            do_sample=True,
            top_k=work.top_k,
            top_p=work.top_p,
            temperature=work.temperature,
            **self._guessing,
        )
        ids = np.array(work.prompt_ids, np.int64)
        inputs = genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
        return [len(tokens) for tokens in self._pipeline.generate(inputs, config).tokens]

    def logits(self, token_ids: list[int]) -> np.ndarray:
        """From the runtime beneath the pipeline, which does not show them."""
        model = ov.Core().compile_model(
            self._folder / "openvino_model.xml", "CPU", self._properties
        )
        ids = np.array([token_ids], np.int64)
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(token_ids))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return model(feeds)["logits"][0]
