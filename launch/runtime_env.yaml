# The runtime environment of launch/submit.sh. Ray shows it in the dashboard, so keep tokens out of it.
excludes:
  - .venv/
  - /runs/
env_vars:  # keep this last: submit.sh appends PATH to it
  # Seconds between `ray job stop` and SIGKILL, in which the run saves a checkpoint. Ray's default is 3.
  RAY_JOB_STOP_WAIT_TIME_S: "900"
  PYTHONUNBUFFERED: "1"
