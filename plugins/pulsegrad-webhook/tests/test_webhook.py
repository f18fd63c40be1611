import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from pulsegrad_webhook import WebhookSink

import pulsegrad as pug
from pulsegrad import testing

SECRET = "T000-very-secret"
RUN = pug.Run(id="r", name="<!channel> & co")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append((time.monotonic(), body))
        self.send_response(self.server.answers.pop(0) if self.server.answers else 200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.answers = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def tell(sink, kind, severity="warning", change="opened"):
    finding = pug.Finding(kind, severity, 3, "It broke.", id=kind, module="fc")
    sink.pulsegrad_finding(RUN, finding, pug.Change(change))
    return sink.pulsegrad_flush(urgent=True)


def train_into_a_nan(folder, **options):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pug.init(dir=folder, sinks={"webhook": options}, strict=True):
        model(torch.full((1, 2), torch.nan)).sum().backward()
        optimizer.step()


def test_a_finding_on_the_last_step_arrives_as_json(server, tmp_path):
    train_into_a_nan(tmp_path, url=server.url, format="json")
    ((_, body),) = server.posts
    assert [(f["kind"], f["step"], f["change"]) for f in body["findings"]] == [
        ("non_finite", 1, "opened")
    ]


def test_slack_text_is_escaped_and_the_floor_holds(server):
    sink = WebhookSink(server.url, min_severity="critical", min_interval=0)
    tell(sink, "mild")
    tell(sink, "grave", "critical")
    tell(sink, "grave", "critical", "changed")
    tell(sink, "grave", "critical", "resolved")
    first, second = (body["text"] for _, body in server.posts)
    assert "CRITICAL grave" in first
    assert "&lt;!channel&gt; &amp; co" in first
    assert "RESOLVED grave" in second


def test_server_errors_are_retried_and_refusals_are_not(server):
    sink = WebhookSink(server.url, min_interval=0)
    server.answers += [500, 429, 200, 404]
    assert tell(sink, "first") is None
    assert tell(sink, "second") == "a post was given up (HTTP 404)"
    assert len(server.posts) == 4


def test_a_post_that_waits_beyond_the_end_is_owned_up_to(server, tmp_path):
    server.answers += [503]
    train_into_a_nan(tmp_path, url=server.url, min_interval=60)
    assert any("to be posted (HTTP 503)" in n.text for n in pug.load(dir=tmp_path).run.notes)


def test_posts_keep_their_distance(server):
    sink = WebhookSink(server.url, min_interval=0.3)
    tell(sink, "first")
    tell(sink, "second")
    assert server.posts[1][0] - server.posts[0][0] >= 0.3


def test_the_url_is_in_no_output_and_no_file(server, tmp_path, capfd):
    server.answers += [403]
    train_into_a_nan(tmp_path, url=server.url)
    assert any("HTTP 403" in note.text for note in pug.load(dir=tmp_path).run.notes)
    with pytest.raises(pug.SettingsError) as refusal:
        pug.init(dir=tmp_path, sinks={"webhook": {"url": f"ftp://127.0.0.1/{SECRET}"}})
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert SECRET not in f"{capfd.readouterr()}{refusal.value}{files}"


def test_the_contract_holds(server):
    testing.check_sink(WebhookSink(server.url, format="json", min_interval=0))
    assert len(server.posts) == 2
