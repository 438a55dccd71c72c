import html
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayrl.errors import UserError
from rayrl.monitoring.report import write_report
from rayrl.monitoring.report.charts import BOTTOM, LEFT, RIGHT, TOP, Series, make_chart, thin
from rayrl.runs import RunFolder
from tests.unit.runs.samples import STEP_METRICS, make_config, make_group


def make_run(path, rows, **options):
    with RunFolder(path, make_config(**options)):
        (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def words(report):
    body = report.read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_the_figures_are_right(tmp_path):
    rows = [{"step": 0, "eval/accuracy": 0.08}, *({"step": step, **STEP_METRICS} for step in (1, 2))]
    rows[-1] |= {"eval/accuracy": 0.33, "time/elapsed": 25, "train/grad_norm": None}
    with RunFolder(tmp_path, make_config()) as run:
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        run.logs.write_advice(2, "cut_off", "Raise it.")
    text = words(write_report([tmp_path]))
    assert "Evaluation accuracy 8% → 33%" in text and "Groups trained on 32 of 64" in text
    assert "mixed 50% all right 12.5% all wrong 37.5%" in text
    assert "learners idle for 20%, engines idle for 30%" in text
    assert "waiting for groups 16% 4s training 48% 12s sending weights 8% 2s start-up, saving and the rest 28%" in text
    assert "At step 2: Raise it." in text


def test_several_runs_are_overlaid_in_the_first(tmp_path):
    first = make_run(tmp_path / "a/run", [{"step": 1, "reward/mean": 0.25}], seed=1)
    second = make_run(tmp_path / "b/run", [{"step": 1, "reward/mean": 0.75}], seed=2)
    assert write_report([first, second]) == first / "report.html"
    text = words(first / "report.html")
    assert "a/run 0.25 b/run 0.75" in text and "seed 1 2" in text and "optim.lr" not in text
    assert not (second / "report.html").exists()


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(UserError, match="nowhere is not a run's folder"):
        write_report([make_run(tmp_path / "a", []), tmp_path / "nowhere"])


def test_a_run_in_progress(tmp_path):
    with RunFolder(tmp_path, make_config(algo="sft")):
        assert "not finished Steps 0" in words(write_report([tmp_path]))
        (tmp_path / "metrics.jsonl").write_text('{"step": 1, "train/loss": 2.5, "time/step": 1}\n{"step": 2, "tra')
        (tmp_path / "samples.jsonl").write_text('{"step": 1, "pro')
        text = words(write_report([tmp_path]))
    assert "last 2.5" in text and "fate of groups" not in text and "Sampled groups" not in text


def test_a_long_run_gives_a_small_page_that_spans_it(tmp_path):
    with RunFolder(tmp_path, make_config()) as run:
        run.logs.write_samples(0, [make_group("start" + "x" * 9000 + "end")])
    sample = json.loads((tmp_path / "samples.jsonl").read_text())
    rows = [sample, *(sample | {"step": step, "completions": []} for step in range(1, 1001))]
    (tmp_path / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {n}, "reward/mean": {n}}}\n' for n in range(30001)))
    report = write_report([tmp_path])
    text = words(report)
    assert report.stat().st_size < 100_000
    assert all(part in text for part in ("Steps 30,000", "step 1000 ", "step 0 ", "startxxx", "xxxend"))


def test_thinning_takes_means_of_finite_neighbours():
    x = np.arange(401.0)
    thin_x, thin_y = thin(x, np.where(x < 400, x % 2, np.nan))
    assert thin_x.tolist() == [0.5 + 2 * index for index in range(200)] and set(thin_y) == {0.5}


def test_points_and_stacks_land_where_the_axes_say():
    x = np.array([0.0, 10])
    layers = [Series("", "", x, np.array(y), area=True) for y in ([0.5, 0.25], [0.5, 0.75])]
    chart = make_chart("", layers, "share")
    assert (chart.y_ticks[0], chart.y_ticks[-1], chart.x_ticks[-1]) == ((BOTTOM, "0%"), (TOP, "100%"), (RIGHT, "10"))
    assert chart.curves[1].points == "52.0,8.0 404.0,8.0 404.0,134.0 52.0,92.0"


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=4),
    st.integers(1, 10**7),
    st.sampled_from(["step", "seconds"]),
)
@pytest.mark.parametrize("unit", ["number", "share"])  # an accuracy is a mean score, which may be negative
def test_any_values_stay_inside_the_plot(unit, values, end, x_unit):
    chart = make_chart("", [Series("", "", np.linspace(0, end, len(values)), np.array(values))], unit, x_unit)
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y, _ in chart.curves[0].dots)
    assert 2 <= len(chart.y_ticks) <= 7 and 2 <= len(chart.x_ticks) <= 7
