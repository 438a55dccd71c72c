"""The report in a real browser."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from rayrl.monitoring.report import write_report
from rayrl.runs import RunFolder
from tests.unit.runs.samples import STEP_METRICS, make_config, make_group

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync"
NO_LOOKUPS = "--host-resolver-rules=MAP * ~NOTFOUND"  # even with those flags, Chromium looks up its maker's hosts
MARKUP = '</pre></title>"><script>document.title = "ran"</script><img src="x.png"> {{ 6 * 7 }} &amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = []
        self._open = None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self._open = {"tag": tag, "text": "", **dict(attributes)}
        self.elements.append(self._open)

    def handle_endtag(self, tag):
        self._open = None

    def handle_data(self, text):
        if self._open:
            self._open["text"] += text

    def texts(self, key, value):
        return [element["text"] for element in self.elements if element.get(key) == value]


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_model_output_stays_text_and_the_pages_own_script_runs(tmp_path):
    with RunFolder(tmp_path / "<img>", make_config(data={"system_prompt": MARKUP})) as run:
        for step in (1, 2):
            run.logs.write_metrics(step, STEP_METRICS | {f"reward/by_source/{MARKUP}": 1.0})
            run.logs.write_samples(step, [make_group("2", MARKUP, prompt=MARKUP, answer=MARKUP)])
        run.logs.write_advice(2, "name", MARKUP)
    command = [CHROMIUM, *FLAGS.split(), NO_LOOKUPS, *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", write_report([run.path]).as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)

    assert page.texts("tag", "title")[0] == "<img> · rayrl"
    assert page.texts("class", "completion wrong") == [MARKUP, MARKUP]
    assert len(page.texts("tag", "script")) == 1
    assert [element for element in page.elements if element["tag"] == "img" or {"src", "href"} & element.keys()] == []
    assert page.texts("id", "count") == ["2 of 2 groups"]
    assert len(page.texts("tag", "polyline")) >= 10
