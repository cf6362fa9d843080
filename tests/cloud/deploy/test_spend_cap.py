"""`--spend-cap`, against a stand-in for Google's budgets on loopback."""

import pytest

SCOPE = {"projects": ["projects/42"], "services": ["services/152E-C115-5142"]}

pytestmark = pytest.mark.slow


def test_a_cap_has_the_only_form_that_google_accepts_and_is_changed_in_place(google, bundle):
    alert = {"name": "billingAccounts/A-B-C/budgets/alert", "budgetFilter": SCOPE}
    google.budgets.append(dict(alert))
    output = " ".join(google.deploy(bundle, "--spend-cap=12.5").split())
    assert "Spend cap $12.50" in output and "logs are not counted" in output
    cap = google.budgets[1]
    assert cap["budgetFilter"] == SCOPE | {
        "calendarPeriod": "MONTH",
        "creditTypesTreatment": "EXCLUDE_ALL_CREDITS",
    }
    assert [rule["thresholdPercent"] for rule in cap["thresholdRules"]] == [0.5, 0.8, 1]
    assert cap["notificationsRule"] == {"enableProjectLevelRecipients": True}
    assert cap["spendCap"]["inputState"] == "CONFIGURED"
    assert cap["amount"]["specifiedAmount"] == {"currencyCode": "USD", "units": "12", "nanos": 5e8}
    google.deploy("--spend-cap=30")
    assert google.budgets == [alert, cap] and cap["amount"]["specifiedAmount"]["units"] == "30"


@pytest.mark.parametrize(("answer", "caps"), [("15", 1), ("0", 0), ("\n15", 1)])
def test_a_public_deployment_offers_one(google, bundle, answer, caps):
    assert "does not act at once" in " ".join(
        google.deploy(bundle, "--public", input=f"y\n{answer}\n").split()
    )
    assert (len(google.budgets), google.is_open) == (caps, True)


def cap_in(state):
    return [{"name": "a", "budgetFilter": SCOPE, "spendCap": {"outputState": state}}]


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"currency": "EUR"}, "currency does not match"),
        ({"refusals": {"billing projects": "PERMISSION_DENIED: billing"}}, "PERMISSION_DENIED"),
        ({"budgets": cap_in("ENFORCED")}, "has been reached"),
        ({"budgets": cap_in("AWAITING_NEXT_PERIOD")}, "only next month"),
    ],
)
def test_if_it_cannot_be_made_nothing_is_deployed_and_the_steps_are_given(
    google, bundle, state, cause
):
    vars(google).update(state)
    output = google.deploy(bundle, "--public", "--spend-cap=20", code=1)
    assert "could not be made" in output and cause in output and "billing/budgets" in output
    assert google.revisions == []
