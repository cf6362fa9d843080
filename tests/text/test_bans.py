import pytest

from gpt2run.text.bans import BanList


@pytest.mark.parametrize(
    ("entry", "written"),
    [
        ("cafe\u0301", "Café"),
        ("cafe\u0301", "Cafe\u0301"),
        ("won’t", "won't"),
        ("won't", "won’t"),
        ("l’e\u0301t*", "l'été"),
    ],
)
def test_an_entry_matches_however_its_editor_spelt_it(entry, written):
    bans = BanList([entry])
    assert bans.first_in(f"So {written} it is") == 3
    assert bans.first_in("So the cafe won it") is None
