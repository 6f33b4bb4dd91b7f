import http.client
import json
import shutil
import threading
from urllib.parse import urlencode

import pytest

from tests.support.s3 import bucket  # noqa: F401
from trialhead._cli import app
from trialhead._dashboard import answers, catalog
from trialhead._dashboard.server import listen
from trialhead._storage import open_storage

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Client:
    def __init__(self, server):
        self.server, self.url = server, f"http://127.0.0.1:{server.port}/"

    def request(self, path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=120)
        connection.request(method, path, headers={k.replace("_", "-"): v for k, v in headers.items()})
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def ask(self, panel, **query):
        response = self.request(f"/api/{panel}?{urlencode(query)}")
        assert response.status == 200, response.text
        return json.loads(response.text)


@pytest.fixture
def serve(monkeypatch):
    """Starts a dashboard in this process. It looks at storage anew for every request."""
    monkeypatch.setattr(answers, "LOOK_EVERY_S", -1)
    monkeypatch.setattr(answers, "REST_FACTOR", 0)
    monkeypatch.setattr(catalog, "LIST_EVERY_S", 0)
    servers = []

    def serve(path, host="127.0.0.1", other_names=()):
        servers.append(listen(catalog.Catalog(open_storage(path)), host, 0, other_names))
        threading.Thread(target=servers[-1].serve_forever, args=(0.02,), daemon=True).start()
        return Client(servers[-1])

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def command(capsys):
    def command(*arguments):
        capsys.readouterr()
        return app.run(list(map(str, arguments))), *capsys.readouterr()

    return command


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session, since Playwright keeps an event loop running in this thread."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "These tests need `chromium` on PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=[*QUIET, "--disable-software-rasterizer"]
        )
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Fails its test on any error in the page, and on any request that leaves the dashboard."""
    from playwright.sync_api import expect

    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)
    page.faults, page.asked = [], []
    page.on("pageerror", lambda error: page.faults.append(str(error)))
    page.on("console", lambda message: message.type == "error" and page.faults.append(message.text))
    page.on("request", lambda request: page.asked.append(request.url))
    yield page
    page.close()
    assert page.faults == []
    assert [url for url in page.asked if not url.startswith(("http://127.0.0.1:", "file:", "data:"))] == []
