import socket

import pytest
from huggingface_hub import constants

from gpt2run.errors import UserError
from gpt2run.models.sources import hub


@pytest.mark.timeout(60)
def test_a_hub_that_never_answers_leaves_the_cached_models_usable(real_model, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
        assert hub.download_model("124M") == real_model
        with pytest.raises(UserError, match="the hub did not give"):
            hub.download_model("owner/never-cached")
