"""Rows with images, in the shapes and files that people have."""

import base64
import csv
import json
import pickle
import re
import shutil

import datasets
import numpy as np
import PIL.Image
import pytest

import rayrl
from rayrl.data import json_codec, read_rows
from rayrl.data.counting import MOST, counting_rows
from rayrl.errors import UserError
from rayrl.images import pixels_of, read_image
from rayrl.prepare.inputs import inputs_of
from rayrl.prepare.preflight import prepare
from rayrl.records import Completion, ScoredGroup, split_tokens
from rayrl.runs.group_file import read_groups, write_groups
from rayrl.runs.resuming import IMAGES, as_begun
from tests.tiny_vision import IMAGE_ID, as_file, random_image, turn

A, B = random_image(0), random_image(1, (20, 50))
PLACEHOLDERS = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Q"}]}]


def length(completion):
    return len(completion)


@pytest.fixture
def opened(tiny_vlm):
    def read(rows=None, **options):
        base = {"model.name": tiny_vlm(), "data.shuffle": False, "rollout.engine": "transformers"}
        config = rayrl.load_config(None, base | {"sampling.max_new_tokens": 8} | options)
        return prepare(config, dataset=rows, rewards=None if "algo" in options else [length])

    return lambda rows=None, **options: list(read(rows, **options).data.train)


def seen(prompt):
    return prompt.token_ids, [pixels_of(image).tobytes() for image in prompt.images]


def test_every_shape_gives_the_same_prompt(opened, tmp_path):
    A.save(path := tmp_path / "a é.png")
    text = base64.b64encode(as_file(A)).decode()
    rows = [
        {"prompt": [turn("user", A, "Q")]},
        {"prompt": "Q", "image": A},
        {"prompt": "Q", "Image Path": path},
        {"prompt": "Q", "image": "elsewhere.png", "decoded_image": np.asarray(A)},
        {"prompt": PLACEHOLDERS, "images": [A]},
        {"prompt": [{"role": "user", "content": "Q"}], "images": [f"file://{path}"]},
        {"prompt": [{"role": "user", "content": "Q", "images": [text]}]},
        {"prompt": [{"role": "user", "content": "<image>Q"}], "images": [{"bytes": as_file(A), "path": None}]},
        {"prompt": [turn("user", A, "<image>Q")]},
        {"prompt": "<image>Q", "images": [{"image": str(path)}]},
        {"prompt": "<image>Q", "images": f"data:image/png;base64,{text}"},
        {"prompt": "<image>Q", "images": as_file(A, "BMP")},
    ]
    first, *others = opened(rows)
    assert seen(first)[1] == [A.tobytes()] and first.token_ids.count(IMAGE_ID) == 20
    assert [seen(prompt) for prompt in others] == [seen(first)] * (len(rows) - 1)
    assert first.content == [{"role": "user", "content": "<image>Q"}]


def test_files_and_tables(opened, tmp_path):
    (tmp_path / "images").mkdir()
    A.save(tmp_path / "images/a.png"), B.save(tmp_path / "images/b.png")
    rows = [
        {"prompt": "<image> or <image>", "images": ["images/a.png", "images/b.png"]},
        {"prompt": "Q", "images": []},
    ]
    expected = list(map(seen, opened([rows[0] | {"images": [A, B]}, {"prompt": "Q"}])))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    table = datasets.Dataset.from_list([rows[0] | {"images": [A, B]}, rows[1]])
    table.to_parquet(tmp_path / "rows.parquet"), table.save_to_disk(tmp_path / "saved")
    for name in ("rows.jsonl", "rows.csv", "rows.parquet", "saved"):
        assert list(map(seen, opened(**{"data.path": str(tmp_path / name)}))) == expected
    assert list(map(seen, prompts := opened(table))) == expected
    assert prompts[0].columns["images"][0]["bytes"]  # and no pixels
    config = rayrl.load_config(None, {"data.path": str(tmp_path / "rows.jsonl")})
    assert next(read_rows(config.data))["prompt"] == [
        {"role": "user", "content": rows[0]["prompt"], "images": rows[0]["images"]}
    ]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    image = read_image(as_file(A.rotate(90, expand=True), kind, exif=exif))
    assert (image.width, image.height) == pixels_of(image).size == A.size
    assert np.abs(np.int32(pixels_of(image)) - np.int32(A)).mean() < 10


def test_other_modes_look_as_they_do_in_a_viewer():
    grey = A.convert("L")
    cases = [
        (PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", PIL.Image.new("RGB", (4, 4), "white")),
        (PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG", grey),
        (A.convert("CMYK"), "TIFF", A),
        (A.quantize(), "GIF", A.quantize()),
    ]
    for given, kind, expected in cases:
        for form in (given, as_file(given, kind)):
            assert pixels_of(read_image(form)).tobytes() == expected.convert("RGB").tobytes()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": as_file(A)[:-40]}, "an image cannot be read"),
        ({"image": as_file(random_image(0, (200, 200)), "JPEG")[:-300]}, "truncated"),
        ({"image": b"<html>Not found</html>"}, "is broken, or in none of the formats"),
        ({"image": b""}, "is broken"),
        ({"image": "missing.png"}, "there is no file .*missing.png"),
        ({"image": 7}, "of the type int"),
        (
            {"image": as_file(PIL.Image.new("1", (10_000, 9_000)))},
            r"10000 x 9000 pixels, more than data.max_image_pixels",
        ),
        ({"prompt": "<image><image>", "image": A}, "do not match its images"),
        ({"prompt": "<image>", "images": []}, "do not match its images"),
        ({"prompt": "<image>", "images": [A, B]}, "has 2 images, and fewer"),
        ({"prompt": [turn("user", A)], "images": [B, B]}, "has 2 images, and fewer"),
    ],
)
def test_a_bad_image_is_an_error_that_names_its_row(opened, row, cause):
    with pytest.raises(UserError, match=f"row 2: .*{cause}"):
        opened([{"prompt": "Q", "image": A}, {"prompt": "Q"} | row])


def test_the_models_own_image_token_in_text_is_no_image(opened, caplog):
    assert len(opened([{"prompt": "Q", "image": A}, {"prompt": "What does <image> mean?"}])) == 1
    assert "holds the model's image token" in caplog.text


def test_a_misspelt_option_of_the_processor(opened):
    with pytest.raises(UserError, match=re.escape("image_processor_kwargs.do_splitting is no option")):
        opened([{"prompt": "Q", "image": A}], **{"data.image_processor_kwargs.do_splitting": False})


def test_a_runs_fingerprint_follows_the_files_of_its_images(tiny_vlm, tmp_path):
    def found(image):
        image.save(path := tmp_path / "a.png")
        config = rayrl.load_config(None, {"model.name": tiny_vlm(), "algo": "sft"})
        return inputs_of(prepare(config, dataset=[{"prompt": "Q", "response": "A", "image": str(path)}])).data[IMAGES]

    assert found(A) == found(A) != found(random_image(2))


def test_rows_differ_by_their_images(opened):
    rows = [{"prompt": "Q", "image": random_image(seed)} for seed in range(10)]
    assert len(opened(rows, **{"data.holdout": 0.3})) == 7


def test_a_groups_image_is_stored_once_and_survives_a_checkpoint(opened, tmp_path):
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8))
    [prompt] = opened([{"prompt": "Q", "image": as_file(noise)}])
    completion = Completion(np.int32([7]), np.float32([-1]), np.ones(1, bool), images=(read_image(B),))
    group = ScoredGroup(prompt, (completion,) * 16, (1.0,) * 16, (1.0,) * 16)
    for sent in (group, split_tokens({0: group}, [[(0, i) for i in range(16)]], with_rows=True)):
        assert len(pickle.dumps(sent)) < 1.1 * len(as_file(noise))
    write_groups(tmp_path / "groups", lambda: [(0, group)])
    [(_, loaded)] = read_groups(tmp_path / "groups")
    assert loaded.prompt == prompt == json_codec.decode(json_codec.encode(prompt))
    assert loaded.completions[0].images == completion.images


def test_the_built_in_task_is_balanced_and_its_test_images_are_new():
    train, test = map(counting_rows, ("train", "test"))
    assert np.bincount([int(row["answer"]) for row in test]).tolist() == [0, *[len(test) // MOST] * MOST]
    assert not {row["image"] for row in train} & {row["image"] for row in test}


def test_a_reply_cannot_hold_an_image(opened):
    with pytest.raises(UserError, match=r"row 1: .*images outside replies"):
        opened([{"messages": [turn("user", "Draw."), turn("assistant", A)]}], algo="sft")


@pytest.mark.parametrize("question", ["Q", "<image>Q"])
def test_a_prompt_template_that_names_only_columns_keeps_the_image(opened, question):
    [templated] = opened(
        [{"question": question, "unit": "!", "image": A}], **{"data.prompt_template": "{question}{unit}"}
    )
    assert seen(templated) == seen(opened([{"prompt": "Q!", "image": A}])[0])


def test_text_alone_is_read_as_if_the_tower_were_off(opened, tiny_vlm, tmp_path):
    shutil.copytree(tiny_vlm(), tmp_path / "model")
    (tmp_path / "model/chat_template.json").write_text(json.dumps({"chat_template": "Other {{ messages }}"}))
    rows, options = [{"prompt": "Q"}], {"model.name": str(tmp_path / "model")}
    assert opened(rows, **options) == opened(rows, **options, **{"model.vision_tower": "off"})


@pytest.mark.parametrize(("family", "tower"), [("idefics3", "auto"), ("gemma3", "off")])
def test_a_stream_may_bring_images_to_a_model_that_takes_them(tiny_vlm, family, tower):
    config = rayrl.load_config(None, {"algo": "sft", "model.name": tiny_vlm(family)})
    assert prepare(config, dataset=lambda: iter([{"prompt": "Q", "response": "A"}])).config.model.vision_tower == tower


def test_a_run_that_began_without_images_goes_on_so(tmp_path):
    config = rayrl.load_config(None, {"output_dir": str(tmp_path)})
    for model, tower in (({}, "off"), ({"vision_tower": "off"}, "off"), ({"vision_tower": "auto"}, "auto")):
        (tmp_path / "run.json").write_text(json.dumps({"finished": True, "options": {"model": model}}))
        assert as_begun(config).model.vision_tower == tower
