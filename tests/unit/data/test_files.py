import bz2
import datetime
import gzip
import json
import lzma
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayrl.config.data import DataConfig
from rayrl.data import files, json_files, read_rows
from rayrl.errors import UserError
from rayrl.notices import Once

ROWS = [{"prompt": 'Größe, "in" 厘米?\nSay it', "answer": "007"}, {"prompt": "Half; as a decimal", "answer": "0.50"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CELL = '"Größe, ""in"" 厘米?\nSay it"'
CSV = f"prompt,answer\n{CELL},007\nHalf; as a decimal,0.50\n"
SEMICOLONS = f'prompt;answer\n{CELL};007\n"Half; as a decimal";0.50\n'


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(DataConfig(path=path, **options)))


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", JSONL), ("a.json", json.dumps(ROWS, indent=2)), ("a.csv", CSV)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, name, text, encoding, newline):
    assert read(tmp_path / name, text.replace("\n", newline).encode(encoding)) == ROWS


SAVED = {
    "semicolons.csv": SEMICOLONS,
    "excel.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": f"prompt\tanswer\n{CELL}\t007\nHalf; as a decimal\t0.50",
    "title.csv": "Question,\nMade in May, by us\n\n" + CSV,
    "blank.csv": CSV.replace("007\n", "007\n\n,\n  \n"),
    "case.CSV": CSV.replace("prompt,answer", "Prompt,ANSWER "),
    "padded.csv": f"prompt, answer\n{CELL}, 007\nHalf; as a decimal, 0.50\n",
    "empty_column.csv": f"prompt,answer,\n{CELL},007,\nHalf; as a decimal,0.50,\n",
    "joined.csv": CSV.replace("007\n", "007\n\ufeffprompt,answer\n"),
    "blank.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({name: {str(i): row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}),
    "json.txt": JSONL,
    "table.txt": CSV,
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode("utf-16")),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == ROWS


def test_zip_and_parquet(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read(tmp_path / "a.zip") == read(tmp_path / "a.parquet") == ROWS


def test_no_value_is_retyped(tmp_path):
    values = [4, "4", "007", 0.5, 10**30, True, [1, "a"], {"b": None}, "2024-01-02"]
    rows = [{"prompt": "p", "answer": value, "extra": value} for value in values]
    assert json.dumps(read(tmp_path / "a.json", json.dumps(rows))) == json.dumps(rows)


def test_other_encodings_by_option(tmp_path):
    assert read(tmp_path / "a.csv", "prompt,answer\n你好,1".encode("gbk"), encoding="gbk")[0]["prompt"] == "你好"


GOOD = '{"prompt": "a"}\n'
BROKEN = {
    "quote.jsonl": (GOOD + '\n{"prompt": "b}\n' + GOOD, "line 3: not valid JSON"),
    "brace.jsonl": (GOOD + '{"prompt": "b"\n' + GOOD * 9, "line 2: not valid JSON.* on line 3"),
    "late.jsonl": (GOOD * 5000 + "{'prompt': 1}\n" + GOOD, "line 5001: not valid JSON"),
    "cut.json": ("[\n" + GOOD + ",\n" + GOOD, "line 5: the file ends before"),
    "twice.jsonl": (GOOD + '{"prompt": "a", "prompt": "b"}', "line 2: 'prompt' is given twice"),
    "no_prompt.jsonl": (GOOD + '{"promt": "b"}', "line 2: .*'promt'.*data.prompt_column"),
    "no_object.jsonl": (GOOD + '"b"', "line 2: a row must have named columns"),
    "message.jsonl": (GOOD + '{"prompt": [{"role": "user"}]}', "line 2: a message needs"),
    "latin.jsonl": ((GOOD + '{"prompt": "é"}').encode("cp1252"), "line 2: byte 0xe9.*data.encoding"),
    "latin.csv": ("prompt\na\né".encode("cp1252"), "line 3: byte 0xe9"),
    "comma.csv": (CSV + "a,1,200\n", "line 5: the header has 2 columns but this row has 3"),
    "short.csv": (CSV + "Total: 2\n", "line 5: the header has 2 columns but this row has 1"),
    "quote.csv": (CSV + '"a,1\nb,2\n', "line 5: broken quoting"),
    "twice.csv": ("prompt,answer,Answer\na,1,2", "line 1: two columns are named 'answer'"),
    "no_header.csv": ("What is 1?,1\n", "line 1: found no header"),
    "empty.jsonl": ("\n", "has no rows"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cannot be read"),
    "bad.parquet": (GOOD, "cannot be read"),
    "a.xlsx": (b"PK", "cannot be read"),
    "a.ods": (b"PK", "save it as .xlsx or CSV"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_name_the_line_and_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl.gz", GOOD + '{"prompt": "'), ("a.csv.gz", "prompt\n")])
def test_a_long_row_is_refused_before_it_is_read_whole(tmp_path, name, start):
    cut_off = gzip.compress((start + "x" * 2_000_000).encode())[:-12]  # reading to the end gives another error
    with pytest.raises(UserError, match=r"line 2: the row is longer than data\.max_row_chars \(1,000"):
        read(tmp_path / name, cut_off, max_row_chars=1000)


VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(
    st.lists(st.fixed_dictionaries({"prompt": VALUES}), min_size=1, max_size=4),
    st.integers(1, 9),
    st.sampled_from([None, 1]),
)
def test_json_reads_the_same_wherever_a_chunk_ends(tmp_path_factory, rows, chunk, indent):
    path = tmp_path_factory.getbasetemp() / "chunks.json"
    path.write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK_CHARS", chunk)
        found = list(files.read_file(path, DataConfig(), Once()))
    assert found == [(f"{path}, line {2 + 3 * i if indent else 1}", row) for i, row in enumerate(rows)]


def test_folders_and_globs(tmp_path):
    for name in ("b.jsonl", "deep/a.jsonl", "a.jsonl", ".hidden/a.jsonl", "README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"prompt": name}))
    assert [row["prompt"] for row in read(tmp_path)] == ["a.jsonl", "b.jsonl", "deep/a.jsonl"]
    assert [row["prompt"] for row in read(tmp_path / "*.jsonl")] == ["a.jsonl", "b.jsonl"]
    with pytest.raises(UserError, match=r"No file matches .*c\.jsonl"):
        read(tmp_path / "c.jsonl")


def test_a_folder_of_splits_keeps_them_apart(tmp_path, load):
    for name in ("train-0", "train-1", "test-0", "val"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    data = load(path=tmp_path, eval_path=[f"a={tmp_path}", f"b={tmp_path}:validation"], shuffle=False)
    assert [prompt.content for prompt in data.train] == ["train-0", "train-1"]
    assert {name: [p.content for p in rows] for name, rows in data.eval_sets.items()} == {"a": ["test-0"], "b": ["val"]}


def test_builtin_arithmetic_is_right_and_its_splits_are_disjoint():
    train, test = read("builtin:arithmetic"), read("builtin:arithmetic:test", prompt_column="the_users_own")
    assert (len(train), len(test), len({row["prompt"] for row in train + test})) == (8000, 300, 8300)
    for row in train + test:
        assert eval(row["prompt"].removeprefix("What is ").removesuffix("?")) == int(row["answer"]) >= 0


@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        (["training", "test"], ["training"], ["test"]),
        (["data", "testing"], ["data"], ["testing"]),
        (["trainSet", "train2", "eval"], ["train2", "trainSet"], ["eval"]),
        (["gsm8ktrain", "gsm8ktest"], ["gsm8ktrain"], ["gsm8ktest"]),
        (["train", "held_out"], ["train"], ["held_out"]),
        (["train", "testmini"], ["train"], ["testmini"]),
        (["train_test/train", "train_test/test"], ["train_test/train"], ["train_test/test"]),
        (["contest", "latest"], ["contest", "latest"], ["contest", "latest"]),
    ],
)
def test_split_names(tmp_path, load, names, train, test):
    (tmp_path / "train_test").mkdir()
    for name in names:
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    data = load(path=tmp_path, eval_path=f"e={tmp_path}", shuffle=False)
    assert ([p.content for p in data.train], [p.content for p in data.eval_sets["e"]]) == (train, test)


@pytest.mark.parametrize(
    ("ending", "rows"),
    [(":test[:1]", [0]), (":test[-2:]", [8, 9]), ("/test.jsonl[20%:40%]", [2, 3]), ("/te*[9:]", [9])],
)
def test_slices(tmp_path, ending, rows):
    for name in ("train", "test"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": f"{name}{i}"}) for i in range(10)))
    assert [row["prompt"] for row in read(f"{tmp_path}{ending}")] == [f"test{i}" for i in rows]


def test_arrow_files_and_their_narrow_floats(tmp_path):
    nested = pyarrow.struct([("ground_truth", pyarrow.list_(pyarrow.float32()))])
    schema = pyarrow.schema([("prompt", pyarrow.string()), ("reward_model", nested), ("wide", pyarrow.float64())])
    table = pyarrow.Table.from_pylist(
        [{"prompt": "Q", "reward_model": {"ground_truth": [0.1]}, "wide": 2**-20}], schema
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.pq")
    for name, create in (("a.arrow", pyarrow.ipc.new_stream), ("a.feather", pyarrow.ipc.new_file)):
        with create(tmp_path / name, schema) as writer:
            writer.write(table)
    assert [(row["answer"], row["wide"]) for row in read(tmp_path)] == [([0.1], 2**-20)] * 3
    with pytest.raises(UserError, match="holds Parquet or Arrow data"):
        read(tmp_path / "a.bin", (tmp_path / "a.pq").read_bytes())


def test_a_workbook_reads_as_its_csv_does(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    for row in [["Our sums"], [], ["Prompt", "Answer"], *(list(row.values()) for row in ROWS), ["Q", 7]]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [*ROWS, {"prompt": "Q", "answer": "7"}]
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="several sheets"):
        read(tmp_path / "a.xlsx")


def test_quotes_that_enclose_no_cell_of_a_tsv_are_text(tmp_path):
    prompts = ['"Hi" has?', '"Open', "Plain", 'Says "a"', '"Long', 'is 5"']
    text = "prompt\tanswer\n" + "".join(f"{prompt}\t1\n" for prompt in prompts) + '"Two\nlines"\t1\n'
    assert [row["prompt"] for row in read(tmp_path / "a.tsv", text)] == [*prompts, "Two\nlines"]


@pytest.mark.parametrize(
    "text", ["Hot?,cold\nOutput?,input\nUp?,down", "Opposite of output?,input\nUp?,down", "cat,a\nquery,b\nc,d"]
)
def test_a_row_of_data_is_not_taken_for_the_header(tmp_path, text):
    with pytest.raises(UserError, match="no header"):
        read(tmp_path / "a.csv", text)


@pytest.mark.parametrize("text", ["No.,input,gold\n1,Q,A", "query,Correct?\nQ,A"])
def test_an_odd_header_is_one_all_the_same(tmp_path, text):
    assert [row["prompt"] for row in read(tmp_path / "a.csv", text)] == ["Q"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt,answer\nQ,1\nTotal,1", "line 3 is a row of totals"),
        ("id,prompt,answer\n1,Q,1\n,Grand total:,1", "line 3 is a row of totals"),
        ("id,prompt,answer\n1,Q,1\nSubtotal,,1", "line 3 is a row of totals"),
        ("prompt,answer\nQ,1\nTotal (1 row),1", "line 3 is a row of totals"),
        ("id,prompt,answer\n1,Q,1\nAverage,,1", "line 3 is a row of totals"),
        ("Two and two,4\nprompt,answer\nQ,1", "line 1: this looks like data.*line 2"),
        ("Two and two?,4\n\nprompt,answer\nQ,1", "line 1: this looks like data.*line 3"),
        ("What is another word for a cue?,prompt\nWhat is hot's opposite?,cold", "no header"),
        ("Another word for cue,prompt\nThe opposite of hot,cold", "no header"),
        ("What do you ask?,question", "no header"),
    ],
)
def test_a_table_with_rows_that_are_not_what_they_seem_is_refused(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path / "a.csv", text)


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("prompt,answer\nTotal,Gesamt", ["Total"]),
        ("kind,prompt,answer\ntotal,2 + 2,4", ["2 + 2"]),
        ("Task,Our key\nprompt,answer\nQ,A", ["Q"]),
        ("Our sums\nprompt\nQ", ["Q"]),
        ("prompt,Is it a hard one?\nWhat is two and two?,no", ["What is two and two?"]),
    ],
)
def test_tables_that_only_resemble_those_are_read(tmp_path, text, prompts):
    assert [row["prompt"] for row in read(tmp_path / "a.csv", text)] == prompts


def test_a_workbooks_date_is_refused_only_where_it_is_read(tmp_path):
    book, day = openpyxl.Workbook(), datetime.datetime(2025, 1, 2)
    for row in [["prompt", "answer", "added"], ["Half?", 0.5, day]]:
        book.active.append(row)
    book.active["B2"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [{"prompt": "Half?", "answer": "50%", "added": "2025-01-02 00:00:00"}]
    book.active.append(["Half, as a fraction?", day])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="line 3: 'answer' holds the date or time 2025-01-02"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize("names", [("train", "test"), ("sums", "sums_val"), ("train/part", "dev/part")])
def test_a_glob_over_several_splits_is_refused(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    with pytest.raises(UserError, match="matches files of different splits"):
        read(tmp_path / "**/*.jsonl")


def test_a_glob_within_one_split_is_read(tmp_path):
    (folder := tmp_path / "test").mkdir()
    for name in ("more", "train"):
        (folder / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    assert [row["prompt"] for row in read(folder / "*.jsonl")] == ["more", "train"]


def test_a_file_that_is_one_object_may_be_longer_than_a_row(tmp_path):
    rows = [{"prompt": "x" * 99, "answer": 1}] * 900
    by_column = {name: {str(i): row[name] for i, row in enumerate(rows)} for name in rows[0]}
    for whole in ({"about": "sums", "data": rows}, by_column):
        assert read(tmp_path / "a.json", json.dumps(whole), max_row_chars=2000) == rows


@pytest.mark.parametrize("depth", [201, 2000, 1_000_000])
def test_the_limit_on_nesting(tmp_path, depth):
    def text(depth):
        return GOOD + '{"prompt": "a", "deep": ' + "[" * depth + "]" * depth + "}"

    assert len(read(tmp_path / "a.jsonl", text(199))) == 2
    with pytest.raises(UserError, match=r"line 2: .*nested over 200 deep"):
        read(tmp_path / "a.jsonl", text(depth))
