import json

import pytest

from rayrl import load_config
from rayrl.prepare.resolve import resolve_paths


@pytest.mark.parametrize(
    ("source", "folder", "is_deleted"),
    [
        ("gcs://package.zip", "copy/inner", True),
        ("gcs://package.zip", "elsewhere", False),
        ("local:///copy", "copy", False),
        (None, "copy", False),
        (None, "working_dir_files/package", True),
    ],
)
def test_output_stays_out_of_a_folder_that_ray_deletes(tmp_path, monkeypatch, source, folder, is_deleted):
    (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/copy:")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": {"working_dir": source}}))
    found = resolve_paths(load_config(None, {"output_dir": "run"})).output_dir
    assert found == str(tmp_path / ("rayrl" if is_deleted else folder) / "run")
