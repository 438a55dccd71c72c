import io
import logging
import re
import sys
from contextlib import contextmanager

from rayrl.monitoring import Monitor
from rayrl.monitoring.console import console_logging
from rayrl.monitoring.gauges import gauge_of
from rayrl.monitoring.progress import format_duration
from rayrl.runs import RunFolder
from rayrl.runs.jsonl import read_rows
from tests.unit.runs.samples import STEP_METRICS, dashboard_queries, make_config

logger = logging.getLogger("rayrl")


@contextmanager
def watching(path, callbacks=(), **options):
    config = make_config(**options)
    with console_logging(), RunFolder(path, config) as run, Monitor(config, run, callbacks) as monitor:
        yield monitor


def test_a_log_gets_one_plain_line_per_step(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with watching(tmp_path, max_steps=8, log={"every": 2}) as monitor:
        monitor.step(0, {"eval/accuracy": 0.08})
        monitor.step(1, STEP_METRICS)
        monitor.step(2, STEP_METRICS)
        monitor.step(3, {"train/loss": 2.0, "eval/loss": 1.5})
        monitor.step(4, {"train/loss": 1.0})
        monitor.amend(4, {"eval/loss": 1.25})
    assert capsys.readouterr() == (
        "",
        "step 0/8  eval accuracy 8.0%\n"
        "step 2/8  reward 0.438  kept 50%  loss -0.0123  length 17  10.0 s/step  1m left\n"
        "step 3/8  loss 2.0000  eval loss 1.5000\n"
        "step 4/8  loss 1.0000\n"
        "step 4/8  eval loss 1.2500\n",
    )
    assert list(read_rows(tmp_path / "metrics.jsonl"))[4:] == [{"step": 4, "train/loss": 1.0, "eval/loss": 1.25}]


def test_a_terminal_gets_a_bar_with_messages_above_it(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with watching(tmp_path, max_steps=8) as monitor:
        monitor.step(2, STEP_METRICS)
        logger.warning("[bold]a[/oops] :smile:")
    assert sys.stderr is terminal
    erased = [line.rpartition("\x1b[2K")[2] for line in terminal.getvalue().split("\n")]
    message, bar, _ = (re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", line) for line in erased)
    assert message == "warning: [bold]a[/oops] :smile:"
    assert re.fullmatch(r"step 2/8 [━╺╸ ]+ reward 0.438  kept 50%  1m left", bar)


def test_console_logging_nests_and_disarms_control_characters(capsys):
    with console_logging():
        with console_logging():
            logger.info("四 %s", "\x1b[2J\r\x9b\u202e")
        logger.info("100% of https://me:password@host/")
    logger.info("not shown")
    assert capsys.readouterr().err == "四 \\x1b[2J\\r\\x9b\\u202e\n100% of https://me:***@host/\n"
    assert logger.handlers == [] and logger.propagate


def test_any_callback_can_stop_the_run_and_all_see_the_step(tmp_path):
    seen = []
    callbacks = [lambda step, metrics: metrics.pop("a") > 1, lambda step, metrics: seen.append((step, metrics))]
    with watching(tmp_path, callbacks) as monitor:
        assert [monitor.step(step, {"a": step}) for step in (1, 2)] == [False, True]
    assert seen == [(1, {"a": 1}), (2, {"a": 2})]


def test_advice_is_printed_and_saved_once_across_restarts(tmp_path, capsys):
    with console_logging(), RunFolder(tmp_path, make_config()) as run:
        for steps in ([1, 2, 3], [4, 5, 6], [7, 8]):
            with Monitor(make_config(), run) as monitor:
                for step in steps:
                    monitor.step(step, STEP_METRICS | {"sampling/truncated_share": 0.9})
    assert capsys.readouterr().err.count("warning: 90% of completions are cut off at 512 tokens") == 1
    assert [(row["step"], row["name"]) for row in read_rows(tmp_path / "advice.jsonl")] == [(5, "cut_off")]


def test_durations():
    durations = [format_duration(seconds) for seconds in (0.2, 59.6, 65, 3600, 3725, 200000)]
    assert durations == ["0s", "1m", "1m05s", "1h", "1h02m", "2d07h"]


def test_names_that_users_choose_become_labels():
    assert gauge_of("eval/pass@8") == ("rayrl_eval_pass_at_8", {})
    assert gauge_of("eval/org/aime/accuracy") == ("rayrl_eval_by_set_accuracy", {"name": "org/aime"})
    assert gauge_of("reward/by_source/org/数学") == ("rayrl_reward_by_source", {"name": "org/%E6%95%B0%E5%AD%A6"})


def test_the_dashboard_queries_only_what_is_exported():
    exported = {gauge_of(metric)[0] for metric in ["step", "eval/accuracy", *STEP_METRICS]}
    queried = [re.search(r"\(ray_(\w+)\{", query)[1] for query in dashboard_queries()]
    assert len(queried) > 15 and set(queried) <= exported
