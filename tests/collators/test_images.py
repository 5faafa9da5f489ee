"""Images as people have them, in the rows of each tool, seen through `preview` and the pipeline."""

import base64
import functools
import io
import json
import struct
import threading
import zipfile
import zlib
from collections import Counter
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from PIL import ImageFile as PillowFile

import tools.preview
from collators.held_out import _digest, example_key
from collators.images.files import ImageFile
from collators.images.rows import ImageRows
from collators.lengths import CUT_IMAGE
from collators.rows import IMAGES
from collators.sources.hf_datasets import wrap_dataset
from tests.support import tiny, vision
from tests.support.runs import call
from tests.support.vision import ROWS, ImageRun, asking, saying

PICTURE = vision.noise(45, 18)
ANSWER = {"role": "assistant", "content": "Noise."}


@pytest.fixture
def run(tmp_path):
    return ImageRun.within(tmp_path, "idefics3")


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def preview(run, rows=None, *keys):
    if rows is not None:
        tiny.write_rows(run.data, rows)
    return call(tools.preview.main, [*run.arguments(*keys), "--json"])


def examples(*arguments):
    return [json.loads(line) for line in preview(*arguments).succeeded().out.splitlines()]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_an_image_is_turned_upright(kind, orientation, turns):
    (exif := Image.Exif())[0x0112] = orientation
    file = ImageFile(saved(PICTURE, kind, exif=exif, lossless=True))
    expected = np.rot90(np.asarray(Image.open(io.BytesIO(saved(PICTURE, kind, lossless=True)))), turns)
    assert file.size == expected.shape[1::-1]
    np.testing.assert_array_equal(file.decode(), expected)


def palette_image():
    (image := Image.new("P", (2, 1))).putpalette([200, 0, 0, 0, 0, 0])
    image.putpixel((1, 0), 1)
    return saved(image, transparency=1)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (saved(Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 100, 0, 51]]]))), [[255] * 3, [204, 224, 204]]),
        (saved(Image.fromarray(np.uint8([[[9, 255], [9, 0]]]))), [[9] * 3, [255] * 3]),
        (saved(Image.fromarray(np.uint8([[0, 77]]))), [[0] * 3, [77] * 3]),
        (saved(Image.fromarray(np.uint16([[257 * 20, 65535]]))), [[20] * 3, [255] * 3]),
        (saved(Image.new("CMYK", (2, 1), (0, 255, 255, 0)), "JPEG", quality=100), [[255, 0, 0]] * 2),
        (palette_image(), [[200, 0, 0], [255] * 3]),
    ],
    ids=["transparent", "grey and transparent", "grey", "16 bits", "CMYK", "palette"],
)
def test_every_kind_of_colour_becomes_what_a_viewer_shows(content, expected):
    assert np.asarray(ImageFile(content).decode())[0].tolist() == expected


def test_the_rows_of_each_tool_give_the_same_example(run, tmp_path):
    url = f"data:image/png;base64,{base64.b64encode(saved(PICTURE)).decode()}"
    question = {"type": "text", "text": "What is it?"}
    rows = [
        ROWS[0],
        {"messages": [{"role": "user", "content": "What is it?"}, ANSWER], "image": "wide.png"},
        {
            "prompt": [asking(None, "What is it?")],
            "completion": [ANSWER],
            "Images": [str(run.data.with_name("wide.png"))],
        },
        {"instruction": "<image>What is it?", "input": "", "output": "Noise.", "images": ["../data/wide.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>What is it?"}, {"from": "gpt", "value": "Noise."}],
            "images": [".\\wide.png"],
        },
        {
            "messages": [
                {
                    "role": "user",
                    "content": [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, question],
                },
                ANSWER,
            ]
        },
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "wide.png"}, question]}, ANSWER]},
    ]
    first, *others = examples(run, rows)
    assert first["images"] == [{"name": str(run.data.with_name("wide.png")), "size": [45, 18], "start": 20, "end": 49}]
    assert first["input_ids"].count(vision.IMAGE) == 12

    table = pd.DataFrame([{"question": "What is it?", "answer": "Noise.", "photo": "wide.png"}])
    table.to_csv(run.data.with_name("rows.csv"), index=False)
    embedded = datasets.Dataset.from_dict({"messages": [ROWS[0]["messages"]], "images": [[PICTURE]]})
    embedded.to_parquet(tmp_path / "rows.parquet")
    others += examples(
        run, None, f"data.dataset.path={run.data.with_name('rows.csv')}", "data.dataset.columns={images:photo}"
    )
    for streaming in ("true", "false"):
        others += examples(
            run, None, f"data.dataset.path={tmp_path}/rows.parquet", f"data.dataset.streaming={streaming}"
        )
    assert len(others) == 9
    for each in others:
        assert (each["input_ids"], each["weights"]) == (first["input_ids"], first["weights"]), each["origin"]


def test_parts_take_the_images_that_their_index_names(run):
    parts = [{"type": "image", "index": 1, "text": None}, {"type": "image", "index": 0, "text": None}]
    (example,) = examples(
        run, [{"messages": [{"role": "user", "content": parts}, ANSWER], "images": ["wide.png", "tall.png"]}]
    )
    assert [each["size"] for each in example["images"]] == [[17, 40], [45, 18]]


def test_preview_shows_where_images_lie(run):
    shown = call(tools.preview.main, run.arguments()).succeeded().out
    assert (
        f"⟦image {run.data.with_name('wide.png')}, 45 x 18, 12 tokens in 3 tiles⟧<fake_token_around_image>What" in shown
    )
    assert "Images    4, which take 64 tokens" in shown


def png_header(width, height):
    """A PNG file that ends before its pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\1IDAT"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "bad.png is missing"),
        (b"<html>Not found</html>", "bad.png is damaged, or none of JPEG"),
        (b"", "bad.png is damaged"),
        (png_header(10_000, 8_001), "limit of 80,000,000 pixels"),
        (png_header(100_000, 100_000), "limit of 80,000,000 pixels"),
    ],
    ids=["missing", "no image", "empty", "large", "huge"],
)
def test_a_bad_file_names_its_row_without_being_decoded(run, content, cause, monkeypatch):
    if content is not None:
        run.data.with_name("bad.png").write_bytes(content)
    monkeypatch.setattr(PillowFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    rows = [ROWS[1], ROWS[0] | {"images": ["bad.png"]}]
    preview(run, rows).failed_with("rows.jsonl, line 2", cause)
    assert len(examples(run, rows, "data.collator.skip_bad_rows=true")) == 1


@pytest.mark.parametrize("form", ["table", "stream", "pillow"])
def test_a_row_of_datasets_is_the_same_row_each_time_it_is_read(form):
    rows = [{"prompt": "What?", "images": [image], "answer": "a"} for image in (PICTURE, vision.noise(9, 9))]
    dataset = datasets.Dataset.from_list(rows)
    given = {"table": dataset, "stream": dataset.to_iterable_dataset(), "pillow": dataset.with_transform(dict)}[form]
    source = ImageRows().wrap(wrap_dataset(given, "rows", ""), "")
    first, again = list(source), list(source)
    kept = [record.load() for record in first]  # Otherwise a new image may get the address of the last.
    assert isinstance(kept[0][IMAGES][0].reference, Image.Image if form == "pillow" else bytes)
    assert isinstance(dataset[0]["images"][0], Image.Image)
    assert len({example_key(record._replace(load=row.copy)) for record, row in zip(first, kept, strict=True)}) == 2
    assert example_key(first[0]._replace(load=kept[0].copy)) == example_key(again[0])
    assert _digest(first[0]._replace(load=kept[0].copy)) == _digest(again[0]) != _digest(again[1])


def test_an_image_that_a_stream_names_within_a_zip_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.png", saved(PICTURE))
    np.testing.assert_array_equal(ImageFile(f"zip://a.png::{tmp_path}/all.zip").decode(), PICTURE)


def test_a_file_that_breaks_off_names_its_row_when_it_is_decoded(run):
    run.data.with_name("cut.jpg").write_bytes(saved(vision.noise(70, 62), "JPEG")[:-900])
    tiny.write_rows(run.data, [ROWS[1], ROWS[0] | {"images": ["cut.jpg"]}])
    run.train().failed_with("rows.jsonl, line 2", "cut.jpg is damaged")
    run.train("data.collator.skip_bad_rows=true").succeeded()
    assert run.column("target_count") == [len(vision.stored("idefics3")["log_probs"][1])]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROWS[0] | {"images": ["wide.png", "tall.png"]}, "places for 1 of the row's images"),
        (ROWS[0] | {"images": None}, "places for 1 of the row's images"),
        ({"prompt": "<image><image>?", "completion": "No.", "image": "wide.png"}, "places for 2 image(s)"),
        ({"prompt": "<image>?", "completion": "No."}, "the row has no image"),
        ({"messages": [asking("Draw."), asking(None) | {"role": "assistant"}], "image": "wide.png"}, "only the user's"),
        ({"text": "A picture.", "image": "wide.png"}, "needs a conversation"),
        (ROWS[0] | {"images": [7]}, "must be a path"),
        (ROWS[0] | {"images": ["data:image/png,abc"]}, "data URL"),
        (ROWS[0] | {"image": "tall.png"}, "both `image` and `images`"),
    ],
)
def test_a_row_whose_images_and_places_disagree_is_refused(run, row, cause):
    preview(run, [ROWS[0], row]).failed_with("line 2", cause)


def test_in_data_without_images_their_mark_is_ordinary_text(run):
    (example,) = examples(run, [{"prompt": "What does SVG's <image> do?", "completion": "It embeds one."}])
    assert "images" not in example


def test_a_folder_may_hold_the_rows_and_their_images(run):
    run.data.rename(run.data.with_name("train.jsonl"))
    assert len(examples(run, None, f"data.dataset.path={run.data.parent}")) == len(ROWS)


def test_an_image_token_in_the_text_is_not_taken_for_an_image(tmp_path):
    row = {"messages": [asking("<|image_pad|>", None), saying("No.")], "image": "wide.png"}
    preview(ImageRun.within(tmp_path, "qwen3_5"), [row]).failed_with("line 1", "<|image_pad|> 2 time(s)")


def test_a_web_address_is_fetched_only_if_a_key_allows_it(run):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=run.data.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        rows, allowed = [ROWS[0] | {"images": [f"{address}/wide.png?token=secret"]}], "data.collator.fetch_images=true"
        refused = preview(run, rows).failed_with("line 1", allowed)
        (example,) = examples(run, rows, allowed)
        preview(run, [ROWS[0] | {"images": [f"{address}/gone.png"]}], allowed).failed_with("line 1", "status 404")
        server.shutdown()
    assert example["images"][0]["size"] == [45, 18]
    assert allowed in preview(run, [ROWS[1], *rows], "data.collator.skip_bad_rows=true").succeeded().err
    assert "secret" not in refused.err + json.dumps(example)


@pytest.mark.parametrize("overlong", ["auto", "keep_start", "keep_end", "split"])
def test_no_length_limit_cuts_an_image(run, overlong):
    later = {
        "messages": [*ROWS[0]["messages"], asking("And this?", None), saying("More noise.")],
        "images": ["wide.png", "tall.png"],
    }
    (whole,) = examples(run, [later])
    first, second = whole["images"]
    counts = Counter()
    for limit in (
        first["start"],
        first["end"] - 1,
        second["start"] - 1,
        second["start"] + 2,
        second["end"] + 2,
        len(whole["input_ids"]) - 4,
    ):
        keys = f"data.collator.max_length={limit}", f"data.collator.overlong={overlong}"
        outcome = preview(run, [later, {"text": "ab"}], *keys).succeeded()
        kept = [each for each in map(json.loads, outcome.out.splitlines()) if each["origin"].endswith("line 1")]
        for example in kept:
            assert example["input_ids"] == whole["input_ids"][: len(example["input_ids"])]
            assert example["input_ids"].count(vision.IMAGE) == 12 * len(example["images"]) > 0
        assert kept or CUT_IMAGE in outcome.err
        counts[bool(kept)] += 1
    assert counts[True] == (4 if overlong in ("auto", "keep_start") else 0)


def test_a_pair_loses_the_end_of_its_answers_and_never_the_start_of_its_prompt(run):
    (whole,) = examples(run, [pair := vision.as_pair(ROWS[0])], "recipe=dpo")
    prompt = whole["branches"].count(0)
    (cut,) = examples(run, [pair], "recipe=dpo", f"data.collator.max_length={prompt + 4}")
    assert Counter(cut["branches"]) == {0: prompt, 1: 4, 2: 4}
    rows = [pair, vision.as_pair(ROWS[1])]
    assert (
        CUT_IMAGE in preview(run, rows, "recipe=dpo", f"data.collator.max_prompt_length={prompt - 1}").succeeded().err
    )
