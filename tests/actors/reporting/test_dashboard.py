"""`repertory dashboard`, in headless Chromium and over plain HTTP."""

import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import repertory
from repertory.actors.run_directory.directory import RunDirectory
from tests.support.levels import CONFIG

NASTY = '<img src=x onerror="document.title=1">\\'


@pytest.fixture
def port():
    """That of a dashboard of the folder `runs`."""
    Path("runs").mkdir()
    command = [sys.executable, "-m", "repertory", "dashboard", "runs", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            number = int(re.search(r"http://127.0.0.1:(\d+)/", server.stdout.readline())[1])
            assert [each.laddr for each in psutil.Process(server.pid).net_connections()] == [
                ("127.0.0.1", number)
            ]
            yield number
        finally:
            server.kill()


def ask(port, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    body = response.read().decode(errors="replace")
    connection.close()
    return response.status, body


def test_the_page_follows_a_live_run_and_shows_users_text_as_text(port):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")

    def be_nasty(learning):
        repertory.log_scalar(NASTY, 1)
        repertory.log(NASTY)

    settings = {"run_dir": f"runs/{NASTY}", "cluster.mode": "processes", "supervision.max_restarts": 1}
    settings |= {
        "evaluator": {"video_steps": 64, "baselines": "random"},
        "learner.hooks": [{"call": be_nasty}],
    }
    # No name resolves, so the browser reaches nothing but the dashboard.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium, args=offline) as browser,
    ):
        page, requests, errors = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        playwright.expect.set_options(timeout=30_000)
        page.goto(f"http://127.0.0.1:{port}/")
        playwright.expect(page.locator("#waiting")).to_contain_text("no run here yet")

        with repertory.Run(CONFIG, settings) as run:
            run.train(env_steps=128)
            playwright.expect(page.locator(".tiles")).to_contain_text("running")
            page.get_by_text("Every other metric").click()
            page.locator("#logs summary", has_text="learner").click()
            actors = RunDirectory(run.run_dir).read_status()["actors"]
            os.kill(next(each["pid"] for each in actors if each["role"] == "collector"), signal.SIGKILL)
            run.train(env_steps=1106)
        playwright.expect(page.locator(".tiles")).to_contain_text("stoppedstatus1,234env steps")
        playwright.expect(page.locator("#events")).to_contain_text(
            "collector-0 failed, and is being restarted"
        )
        # What was unfolded has stayed so through the updates.
        playwright.expect(page.locator("#logs pre", has_text=NASTY)).to_be_visible()
        playwright.expect(page.locator("figcaption", has_text=NASTY)).to_be_visible()
        bottleneck = RunDirectory(run.run_dir).read_status()["bottleneck"]
        assert page.locator(".limiting").get_attribute("data-role") == bottleneck
        assert page.locator(".baseline").count() == 1 and page.locator(".stage").count() == 4
        playwright.expect(page.locator("video")).to_have_js_property("videoWidth", 16)
        assert page.title() == f"runs/{NASTY}" and not page.locator("img").count() and not errors

        shutil.copytree(run.run_dir, "runs/second")
        page.get_by_role("link", name="runs/second").click()
        playwright.expect(page.locator("h1")).to_have_text("runs/second")
    assert all(url.startswith((f"http://127.0.0.1:{port}/", "data:")) for url in requests)


def test_it_only_reads_serves_nothing_outside_the_runs_and_gives_prometheus_the_same_figures(port):
    for name in ("one", NASTY):
        result = repertory.train(
            CONFIG, {"run_dir": f"runs/{name}", "stop.env_steps": 64, "env.kwargs.level": 2}
        )
    Path("secret").write_text("the secret")
    Path("runs/one/videos").mkdir()
    Path("runs/one/videos/step-1.mp4").write_text("a video")
    Path("runs/one/cluster.key").write_text("the secret")
    for link in ("videos/step-2.mp4", "logs/linked.log", "logs/commander.log"):
        Path("runs/one", link).symlink_to(Path("secret").absolute())
    files = {path: path.lstat().st_mtime_ns for path in Path("runs").rglob("*")}

    page = re.search(r'href="(/run/\w+)">runs/one', ask(port, "/")[1])[1]
    assert ask(port, f"{page}/video/1", Range="bytes=2-") == (206, "video")
    assert ask(port, page)[0] == 200 and "the secret" not in ask(port, page)[1]
    for path in (
        f"{page}/video/2",
        f"{page}/cluster.key",
        f"{page}/../../secret",
        "/run/..%2fsecret",
        "/secret",
        "/run/0",
    ):
        assert ask(port, path)[0] == 404, path
    assert [ask(port, page, method)[0] for method in ("POST", "PUT", "DELETE")] == [405] * 3
    assert ask(port, "/", Host="elsewhere.invalid")[0] == 403 and ask(port, "/", Host="localhost:1")[0] == 200

    samples = [
        sample
        for family in text_string_to_metric_families(ask(port, "/metrics")[1])
        for sample in family.samples
    ]
    figures = {
        (each.name, each.labels.get("name")): each.value
        for each in samples
        if each.labels["run"] == f"runs/{NASTY}"
    }
    assert figures["repertory_env_steps", None] == 64 and figures["repertory_updates", None] == result.updates
    assert figures["repertory_metric", "evaluator/score"] == 8 and figures["repertory_running", None] == 0
    assert files == {path: path.lstat().st_mtime_ns for path in Path("runs").rglob("*")}

    # A resume that goes back takes rows out of the file, and so out of the curves.
    Path("runs/one/metrics.jsonl").write_text(json.dumps({"env_steps": 1, "evaluator/score": 77}) + "\n")
    assert 'name="evaluator/score",run="runs/one"} 77.0' in ask(port, "/metrics")[1]
