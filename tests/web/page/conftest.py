"""Browsers and servers. Any test fails on a script error, a CSP violation or a far request."""

import shutil
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.llamas import write_llama
from tests.support.server import ROOT, Server, wait_until
from tests.support.sites import write_site
from tests.web.page.ui import ACCENTED_KEY, KEY, PLAIN_HOST, RATE_LIMITED_KEY, Ui

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Every name is this machine, so Firefox's own services are never reached.
FIREFOX_QUIET = {
    "network.dns.forceResolve": "127.0.0.1",
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.dns.native_https_query": False,
    "dom.security.https_first": False,
}
TIMEOUT_MS = 60_000  # only keeps a failure from hanging

RULED_PROMPT = """
prompt = "{mood}: {prefix}"
[fields.prefix]
label = "First line"
required = true
[fields.mood]
label = "<b>Mood</b>"
allowed = ["<i>calm</i>", "wild"]
"""


@pytest.fixture(scope="package")
def playwright():
    """Not for the session: Playwright keeps an event loop running, which other tests would meet."""
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="package")
def browser(playwright):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("these tests drive `chromium`, and there is none on PATH")
    return playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="package")
def firefox(playwright):
    """Mozilla's own build, through WebDriver BiDi."""
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("these tests drive `firefox-esr` or `firefox`, and there is none on PATH")
    return playwright.firefox.launch(
        channel="moz-firefox", executable_path=program, firefox_user_prefs=FIREFOX_QUIET
    )


@pytest.fixture
def engine(request):
    """Chromium, unless a test's parameter names another."""
    return request.getfixturevalue(getattr(request, "param", "browser"))


@pytest.fixture
def new_ui(engine):
    """Takes the options of a browser context, or a `Ui` to open a further tab beside."""
    faults, contexts = [], []

    def check_request(own, request):
        """`own` is the origin of the page's last navigation. In Firefox, `page.url` lags."""
        if request.is_navigation_request():
            own[:] = request.url.split("/")[:3]
        if request.url.startswith("http") and request.url.split("/")[:3] != own:
            faults.append(f"a request to {request.url}")

    def new(beside=None, **options):
        if engine.browser_type.name == "firefox":  # Its driver may click while the page scrolls.
            options.setdefault("viewport", {"width": 1000, "height": 1800})
        if not beside:
            contexts.append(engine.new_context(**options))
        page = (beside.page.context if beside else contexts[-1]).new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", partial(check_request, []))
        page.on("console", lambda line: line.text.startswith("CSP: ") and faults.append(line.text))
        page.add_init_script(
            "addEventListener('securitypolicyviolation', e => console.log(`CSP: ${e.blockedURI}`))"
        )
        return Ui(page)

    yield new
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def ui(new_ui):
    return new_ui()


@pytest.fixture(params=["mouse", "keyboard"])
def either_ui(ui, request):
    ui.by_keyboard = request.param == "keyboard"
    return ui


@pytest.fixture(scope="package")
def site_server(browser, tiny_model, tmp_path_factory):
    with Server(model=tiny_model, template=write_site(tmp_path_factory.mktemp("site"))) as server:
        yield server


@pytest.fixture(scope="package")
def curated_server(browser, tiny_model, tmp_path_factory):
    template = write_site(tmp_path_factory.mktemp("site"), items=40)
    with Server(model=tiny_model, template=template) as server:
        yield server


@pytest.fixture(scope="package")
def chat_server(browser, tmp_path_factory):
    model = write_llama(tmp_path_factory.mktemp("chat"))
    with Server(model=model, max_length=12) as server:
        yield server


@pytest.fixture(scope="package")
def _many(browser, tiny_model, slow_model, tmp_path_factory):
    models, templates = tmp_path_factory.mktemp("many"), tmp_path_factory.mktemp("templates")
    for name in ("trading-cards", "reddit-titles"):
        shutil.copy(ROOT / "src" / "gpt2run" / "examples" / f"{name}.toml", templates)
    (templates / "verse.toml").write_text(RULED_PROMPT)
    for template in templates.iterdir():
        (models / template.stem).symlink_to(slow_model)
    for number in range(996):
        (models / f"tiny-{number:03}").symlink_to(tiny_model)
    settings = {"max_batch": 1, "max_queue": 1, "deadline_ms": 0}
    with Server(
        model=f"slow={slow_model}", models_dir=models, template=templates, **settings
    ) as server:
        yield server


@pytest.fixture
def many_server(_many):
    """Idle, with 1,000 models, one slot and one place in the queue. The default is the slow one."""
    wait_until(lambda: _many.occupancy() == (0, 0))
    return _many


@contextmanager
def _site(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="package")
def origins(tmp_path_factory):
    """Two sites that serve an empty page."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "index.html").write_text("<!doctype html><title>Another site</title>")
    with ExitStack() as stack:
        yield {name: stack.enter_context(_site(folder)) for name in ("allowed", "stranger")}


@pytest.fixture(scope="package")
def guarded_server(browser, tiny_model, origins):
    with Server(
        model=tiny_model,
        api_keys=f"{KEY},{ACCENTED_KEY},{RATE_LIMITED_KEY}",
        allowed_origins=origins["allowed"],
        rate_limit="1000/hour",
    ) as server:
        yield server
