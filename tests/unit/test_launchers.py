"""submit.sh and the Kubernetes files, with stand-ins for Ray's command and for pgrep."""

import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import yaml

from tests.fake_programs import write_program

ROOT = Path(__file__).parents[2]
JOB = yaml.safe_load((ROOT / "launch/rayjob.yaml").read_text())["spec"]
HEAD = JOB["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
WORKER = JOB["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]


@pytest.mark.parametrize("given", [{}, {"RAYRL_VENV": "/opt/it's: here"}], ids=["the checkout's", "another"])
def test_a_submitted_job_has_the_venv_before_the_nodes_path(tmp_path, given):
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    write_program(tmp_path / ".venv/bin/ray", 'until [[ $1 == --runtime-env ]]; do shift; done; cat "$2"')
    env = {"PATH": os.defpath, **given}
    sent = yaml.safe_load(subprocess.check_output([tmp_path / "launch/submit.sh"], env=env))
    expected = yaml.safe_load((ROOT / "launch/runtime_env.yaml").read_text())
    expected["env_vars"]["PATH"] = given.get("RAYRL_VENV", f"{tmp_path}/.venv") + "/bin:${PATH}"
    assert sent == expected


def pre_stop(pod, folder, pgrep):
    """Runs the pod's hook, and returns the pattern that it gave pgrep."""
    write_program(folder / "pgrep", f'echo "${{@: -1}}" >pattern\n{pgrep}')
    write_program(folder / "sleep", "")
    command = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    subprocess.run(command, cwd=folder, env={"PATH": f"{folder}:{os.defpath}"}, check=True, timeout=30)
    return (folder / "pattern").read_text().strip()


def test_the_head_pod_asks_the_run_to_stop_and_waits_for_its_save(tmp_path):
    script = "trap 'sleep 0.1; touch saved; exit' HUP; echo; for _ in {1..600}; do sleep 0.05; done"
    with subprocess.Popen(["bash", "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        threading.Thread(target=run.wait).start()
        pattern = pre_stop(HEAD, tmp_path, f"echo {run.pid}")
        assert (tmp_path / "saved").exists()
    assert re.search(pattern, JOB["entrypoint"]) and not re.search(pattern, f"/bin/sh -c {JOB['entrypoint']}")
    pre_stop(HEAD, tmp_path, "false")


def test_a_worker_pod_waits_for_its_actors(tmp_path):
    pattern = pre_stop(WORKER, tmp_path, "echo >>asked; (($(wc -l <asked) < 3))")
    assert len((tmp_path / "asked").read_text()) == 3
    titles = ["ray::LearnerActor.save", "ray::RolloutActor", "ray::IDLE", "ray::DashboardAgent"]
    assert [title for title in titles if re.search(pattern, title)] == titles[:2]


def test_the_pods_have_as_long_to_save_as_the_job():
    seconds = int(yaml.safe_load(JOB["runtimeEnvYAML"])["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"])
    assert [pod.get("terminationGracePeriodSeconds") for pod in (HEAD, WORKER)] == [seconds] * 2


def test_the_image_has_python_pgrep_and_the_extras(tmp_path):
    dockerfile = (ROOT / "launch/Dockerfile").read_text()
    assert " procps " in dockerfile and '".[s3,wandb]"' in dockerfile
    write_program(tmp_path / "python3", "echo 3")
    (tmp_path / "ln").symlink_to(shutil.which("ln"))
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    (link,) = re.findall(r"^RUN (.* ln .*)", dockerfile, re.MULTILINE)
    for _ in ("without python", "with it"):
        subprocess.run(["/bin/sh", "-c", link], env={"PATH": str(tmp_path)}, check=True)
    assert (tmp_path / "python").samefile(tmp_path / "python3")
