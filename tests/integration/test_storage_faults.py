"""Fails each call to storage in turn, across saves, prunes, a resume, `best/` and `final/`."""

import errno
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext
from traceback import walk_stack
from unittest.mock import patch

import pytest

from rayrl import storage
from rayrl.config.data import DataConfig
from rayrl.data import read_rows
from rayrl.errors import RunError, UserError
from rayrl.runs import RunFolder, lease
from rayrl.storage import calls, files
from tests.integration.object_store import MINIO, faulty_s3, s3_environment
from tests.unit.runs.samples import make_config
from tests.unit.runs.stand_in_run import StandInRun, weight_of

SCORES = (0.1, 0.5, 0.9, 0.7)
OPTIONS = {"checkpoint": {"every": 1, "keep": 1}, "eval": {"every": 1, "before": False, "keep_best": True}}
CAUSE = "Service Unavailable"


class Died(BaseException):
    """After it no call takes effect, so nothing is cleaned up."""


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    monkeypatch.setattr(calls, "RETRY_WAITS", ())  # so that every error reaches the code that has to cope with it
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.001)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def plain_options(monkeypatch):
    """Masking the options and writing them as YAML would take most of each start."""
    monkeypatch.setattr("rayrl.runs.folder.yaml.safe_dump", lambda options, **_: json.dumps(options))
    monkeypatch.setattr("rayrl.runs.folder.masking_secrets", nullcontext)
    for module in ("folder", "options"):
        monkeypatch.setattr(f"rayrl.runs.{module}.without_secrets", dict)


def survives(run, heal, caplog, stops=(2, None)):
    """A run starts once for each of `stops`, with a fault somewhere. Then `heal` ends the fault."""
    home, best = run.home, run.scores.index(max(run.scores))
    caplog.clear()
    try:
        for step in stops:
            run.start(stop_at=step)
    except Died:
        pass
    except (OSError, RunError, UserError) as error:
        assert CAUSE in str(error)
    heal()
    saved, lost_best = run.saved[-1], "best/ could not be written" in caplog.text
    with RunFolder(home, make_config(max_steps=3, **OPTIONS)) as folder:
        assert folder.finished or not saved or folder.restore().step >= saved
        assert not saved or weight_of(home / "best") or (lost_best and saved == 1)
    assert run.start() and weight_of(home / "final") == 3
    assert [json.loads(line)["step"] for line in (home / "metrics.jsonl").read_text().splitlines()] == [0, 1, 2, 3]
    assert weight_of(home / "best") in ((2, 3) if lost_best else (best,))  # the two highest
    assert "damaged" not in caplog.text and "gap" not in caplog.text


def at_once(function, *arguments):
    """With no thread, which is quicker."""
    future = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


class Saboteur:
    """Stands between a call and its thread. `kind` is "error", "lost" (it takes effect, and then fails) or "death"."""

    def __init__(self, home, monkeypatch, number=None, kind=None):
        self.home, self.number, self.kind, self.places, self.is_dead = str(home), number, kind, [], False
        monkeypatch.setattr(calls, "in_thread", self.in_thread)

    def heal(self):
        self.number, self.is_dead = None, False

    def in_thread(self, function, *arguments):
        frame = sys._getframe(1)
        if frame.f_code.co_name != "call_once" or not str(frame.f_locals["path"]).startswith(self.home):
            return at_once(function, *arguments)
        stack = () if self.kind else walk_stack(frame)
        self.places.append(tuple((f.f_code.co_name, f.f_lineno) for f, _ in stack if "/rayrl/" in f.f_code.co_filename))
        is_hit = len(self.places) - 1 == self.number
        self.is_dead |= is_hit and self.kind == "death"
        if self.is_dead:
            raise Died

        if is_hit and self.kind == "lost":
            at_once(function, *arguments)
        if is_hit:
            raise OSError(errno.EIO, CAUSE)
        return at_once(function, *arguments)


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["each-place", "each-call"])
@pytest.mark.parametrize("where", ["disk", "store"])
def test_a_run_survives_each_failed_call(where, every, tmp_path, monkeypatch, caplog, plain_options):
    """The short form takes the last call from each place in the code."""
    root = tmp_path / "runs" if where == "disk" else storage.path_of(f"memory://{tmp_path.name}")
    counter = Saboteur(root, monkeypatch)
    run = StandInRun(root / "whole", SCORES, **OPTIONS)
    assert (run.start(stop_at=2), run.start()) == (False, True)
    places = counter.places
    numbers = range(len(places)) if every else sorted({place: n for n, place in enumerate(places)}.values())
    assert len(numbers) > 50
    for number, kind in itertools.product(numbers, ("error", "death", "lost")[: 2 + every]):
        try:
            survives(
                StandInRun(root / "run", SCORES, **OPTIONS), Saboteur(root, monkeypatch, number, kind).heal, caplog
            )
        except BaseException as error:
            error.add_note(f"{kind} at call {number}: {places[number]}")
            raise
        storage.remove_tree(root / "run")


def test_no_call_goes_round_the_deadline_or_blocks_the_loop(tmp_path, monkeypatch):
    home, direct, waiting = tmp_path / "run", [], []

    def audit(event, arguments):
        is_ours = home and event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.scandir")
        is_ours = is_ours and str(arguments[0]).startswith(str(home))
        if is_ours and not any(frame.f_code.co_name == "guarded" for frame, _ in walk_stack(sys._getframe())):
            direct.append((event, arguments[0]))

    def in_thread(function, *arguments):
        def guarded():
            return function(*arguments)

        if sys._getframe(1).f_code.co_name != "call_once":
            return storage.in_thread(function, *arguments)
        waiting.extend([function] * bool(calls.asyncio._get_running_loop()))
        return storage.in_thread(guarded)

    monkeypatch.setattr(calls, "in_thread", in_thread)
    sys.addaudithook(audit)
    run = StandInRun(home, SCORES, **OPTIONS)
    try:
        assert (run.start(stop_at=2), run.start()) == (False, True)
    finally:
        home = None
    assert direct == waiting == []


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not MINIO:
        pytest.skip("needs MinIO's server: `minio` on the PATH")
    from s3fs import S3FileSystem

    with patch.dict(os.environ, s3_environment() | {"AWS_MAX_ATTEMPTS": "1"}):
        S3FileSystem.clear_instance_cache()
        with faulty_s3(tmp_path_factory.mktemp("s3")) as found:
            yield found
        S3FileSystem.clear_instance_cache()


def failing(proxy, numbers, kind="503"):
    """Returns the count of requests from now on."""
    count = itertools.count()
    proxy.fault = lambda method, path: kind if next(count) in numbers else None
    return count


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", ["error", "death"])
def test_a_run_survives_each_failed_request_to_s3(s3, kind, caplog, plain_options):
    """The last step of a stopped run: a resume, a new `best/`, a save, a prune and `final/`. To a store, a process's
    death is that no further request arrives, so only the requests that change something differ in that."""
    (bucket, proxy), scores, methods = s3, sorted(SCORES), []

    def stopped(name):
        failing(proxy, ())
        bucket.fs.pipe({f"{bucket.path}/{kind}-{name}/{key}".replace("//", "/"): data for key, data in stored.items()})
        run = StandInRun(bucket / f"{kind}-{name}", scores, **OPTIONS)
        run.saved = [2]
        return run

    failing(proxy, ())
    assert not StandInRun(bucket / kind, scores, **OPTIONS).start(stop_at=2)
    stored = {name: storage.read(file) for name, file in storage.files_in(bucket / kind).items()}
    whole = stopped("whole")
    proxy.fault = lambda method, path: methods.append(method)
    assert whole.start() and (whole.resumed_from, whole.saved) == (2, [2, 3])
    numbers = [number for number, method in enumerate(methods) if kind == "error" or method not in ("GET", "HEAD")]
    print(f"{len(numbers)} of {len(methods)} requests")
    for number in numbers:
        run = stopped(number)
        failing(proxy, [number] if kind == "error" else range(number, 10**9))
        survives(run, lambda: failing(proxy, ()), caplog, stops=[None])


def test_no_shard_of_data_is_dropped_for_an_error(s3):
    bucket, proxy = s3
    failing(proxy, ())
    for name in ("a.jsonl", "b.jsonl", "more/c.jsonl"):
        (bucket / "shards" / name).write_text(json.dumps({"prompt": name}) + "\n")
    for path in ("s3://runs/shards", "s3://runs/shards/**/*.jsonl"):
        count = failing(proxy, ())
        assert len(list(read_rows(DataConfig(path=path)))) == 3
        for number in range(next(count)):
            failing(proxy, [number])
            with pytest.raises(UserError, match=CAUSE):
                list(read_rows(DataConfig(path=path)))


def test_five_errors_in_a_row_cost_nothing(s3, monkeypatch, caplog):
    monkeypatch.setattr(calls, "RETRY_WAITS", (0,) * 5)
    (bucket, proxy), count = s3, itertools.count()
    proxy.fault = lambda method, path: "503" if next(count) % 40 in range(5, 10) else None
    run = StandInRun(bucket / "five", SCORES, **OPTIONS)
    assert (run.start(stop_at=2), run.start(), run.saved, caplog.messages) == (False, True, [0, 1, 2, 3], [])


def test_a_large_upload_that_breaks_off_leaves_the_old_file(s3, monkeypatch):
    def parts():
        yield from [bytes(4 << 20)] * 2
        raise OSError("the disk failed")

    monkeypatch.setattr(files, "PART_BYTES", 1 << 20)
    failing(s3[1], ())
    storage.write(file := s3[0] / "large", b"old")
    with pytest.raises(OSError, match="the disk failed"):
        storage.write(file, parts)
    assert storage.read(file) == b"old"
    storage.write(file, new := os.urandom(5 << 19))
    assert storage.read(file) == new


def test_a_store_that_stops_answering_ends_the_run_with_that_cause(s3, monkeypatch):
    bucket, proxy = s3
    failing(proxy, ())
    run = StandInRun(bucket / "silent", checkpoint={"every": 1}, max_steps=9)

    def at_step(step):
        if step == 2:
            monkeypatch.setenv(calls.TIMEOUT_VARIABLE, "0.3")
            failing(proxy, range(10**9), "hang")
        return {}

    run.metrics = at_step
    with pytest.raises(RunError, match=r"last 3 saves failed .*gave no answer.*Steps 2 to 4 are lost"):
        run.start()
    failing(proxy, ())
    monkeypatch.delenv(calls.TIMEOUT_VARIABLE)
    run.metrics = lambda step: {}
    assert run.start(max_steps=2) and run.resumed_from == 1


def test_one_of_several_runs_gets_a_prefix(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 30)
    failing(s3[1], ())
    outcomes = []

    def start():
        try:
            with RunFolder(s3[0] / "shared", make_config()):
                outcomes.append("ran")
                while len(outcomes) < 4:
                    time.sleep(0.01)
        except UserError as error:
            outcomes.append("refused" if "Another run is writing" in str(error) else str(error))

    threads = [threading.Thread(target=start, daemon=True) for _ in range(4)]
    for action in (threading.Thread.start, lambda thread: thread.join(60)):
        list(map(action, threads))
    assert sorted(outcomes) == ["ran"] + ["refused"] * 3
