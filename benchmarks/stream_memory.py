"""Peak memory of a shuffled stream as its rows grow tenfold. It exits with 1 at a rise of 10%.

    python benchmarks/stream_memory.py [--rows 10000] [--formats jsonl csv ...] [--output DIR]

Each case runs in a new process, which reads one whole pass and resumes from its last row. A word-level stand-in
takes the place of the tokenizer: the few hundred MB of transformers and torch would hide a rise.
"""

import argparse
import csv
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from rayrl.config.data import DataConfig
from rayrl.data import open_data

FORMATS = ["jsonl", "json", "csv", "parquet", "generator"]
TOKENIZER = SimpleNamespace(
    chat_template=None, bos_token_id=0, added_tokens_decoder={}, encode=lambda text, **_: list(map(len, text.split()))
)


def rows(count: int) -> Iterator[dict[str, str]]:
    for i in range(count):
        yield {"prompt": f"What is {i} + 1? " * 30, "answer": str(i + 1)}


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path, row_group_size=5000)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("prompt", "answer"), *(row.values() for row in rows(count))])
    elif path.suffix == ".json":
        path.write_text(json.dumps(list(rows(count))))
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows(count))))


def peak_megabytes(path: Path, count: int) -> float:
    dataset = (lambda: rows(count)) if path.suffix == ".generator" else None
    config = DataConfig(path=(str(path),), streaming=True)
    loader, resumed = (
        open_data(config, "prompt", TOKENIZER, seed=0, num_epochs=1, dataset=dataset).train for _ in "12"
    )
    assert loader and resumed
    for _ in range(count - 1):
        next(loader)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [next(loader)]
    # Unlike ru_maxrss, VmHWM does not start from the parent's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    sizes = (options.rows, 10 * options.rows)
    lines, rises = [f"| source | {sizes[0]:,} rows | {sizes[1]:,} rows | rise |", "| --- | --- | --- | --- |"], []
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in options.formats:
            path, peaks = Path(folder, f"rows.{name}"), []
            for count in sizes:
                write(path, count)
                peaks.append(pool.submit(peak_megabytes, path, count).result())
            rises.append(peaks[1] / peaks[0] - 1)
            lines.append(f"| {name} | {peaks[0]:.1f} MB | {peaks[1]:.1f} MB | {rises[-1]:.1%} |")
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "stream_memory.md").write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")
    return int(max(rises) >= 0.1)


if __name__ == "__main__":
    sys.exit(main())
