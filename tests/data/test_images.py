"""Images in data files: the ways to give one, what it looks like to the model, and what is wrong with a bad one."""

import base64
import csv
import json
import os
import re
import struct
import threading
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from PIL import Image

from instep.api.rows import with_rows_in_files
from instep.data.chat.tokenizer import load_tokenizer
from instep.data.config import DataConfig
from instep.data.images.decoding import check, decode
from instep.data.images.image import id_of
from instep.data.prepare import prepare
from instep.data.prompts import read_prompts
from instep.data.tokenized import build
from instep.errors import InputError
from instep.model_source import find_model
from instep.workflows.inspect_data import inspect_data
from tests.images import asking, data_url, encoded, own_inputs, picture, reply, save_vision_model, write_with_images
from tests.tiny import write_rows

PNG, URL = encoded(picture(1)), data_url(picture(1))
TURNS = [asking(1, "What?"), reply("a cat")]
PLAIN = {"question": "What?", "answer": "a cat"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("seeing"))


def prepared(model, data, **settings):
    config = DataConfig(model=model, data=data, **settings)
    tokenizer = load_tokenizer(find_model(model), config)
    return prepare(config, tokenizer, seed=0), tokenizer


def with_part(part, **columns):
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}, TURNS[1]], **columns}


def test_every_way_to_give_an_image_comes_to_the_same_tokens(model, tmp_path):
    base64_text = base64.b64encode(PNG).decode()
    rows = [
        {"messages": TURNS},
        with_part({"type": "image", "path": str(tmp_path / "1.png")}),
        with_part({"type": "image", "url": (tmp_path / "1.png").as_uri()}),
        with_part({"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}),
        with_part({"type": "input_image", "image_url": URL}),
        with_part({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64_text}}),
        with_part({"inlineData": {"mimeType": "image/png", "data": base64_text}}),
        with_part({"type": "image", "text": None, "index": 0}, images=["1.png"]),
        with_part({"type": "image"}, image="1.png"),
        {"messages": [{"role": "user", "content": "What?", "images": [base64_text]}, TURNS[1]]},
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "a cat"}],
            "image": URL,
        },
        PLAIN | {"image_path": ".\\1.png"},
        PLAIN | {"image": "cafe\u0301.png"},
    ]
    (tmp_path / "caf\xe9.png").write_bytes(PNG)
    files = [write_with_images(tmp_path / "rows.jsonl", rows, 2), tmp_path / "rows.parquet", tmp_path / "rows.csv"]
    pq.write_table(pa.Table.from_pylist([PLAIN | {"scan": {"bytes": PNG, "path": "gone.png"}}]), files[1])
    with files[2].open("w", newline="") as file:
        csv.writer(file).writerows([[*PLAIN, "images"], [*PLAIN.values(), "['1.png']"]])
    data, tokenizer = prepared(model, files)
    [ids] = {tuple(data.train[row][0].ids.tolist()) for row in range(len(data.train))}
    assert len(data.train) == len(rows) + 2 and not [text for text in data.notices if "mixes" not in text]
    assert tokenizer.plain_ids(list(ids)) == own_inputs(model, TURNS)["input_ids"][0].tolist()
    assert set(data.train.lengths) == {len(ids)}
    named = write_rows(tmp_path / "named.jsonl", [PLAIN | {"file": "1.png"}])
    assert tuple(prepared(model, named, columns={"image": "file"})[0].train[0][0].ids) == ids


def tokens_of(model, data, **settings):
    rows, tokenizer = prepared(model, data, **settings)
    found = [rows.train[row][0].ids.tolist() for row in range(len(rows.train))]
    return [tokenizer.plain_ids(ids) for ids in found], {min(ids) for ids in found}, " ".join(rows.notices)


def test_one_picture_in_several_columns_is_shown_once(model, tmp_path):
    rows = [
        PLAIN | {"file_name": "1.png", "image_url": "http://127.0.0.1/0.png"},
        PLAIN | {"image": {"bytes": URL, "path": "gone.png"}, "image_path": "coco/gone.jpg"},
        PLAIN | {"image": "gone.png", "decoded_image": URL},
        PLAIN | {"image": "1.png", "images": ["./1.png"], "file_name": "gone.png"},
        {"messages": TURNS, "images": ["1.png"], "file_name": "gone.png"},
        {"messages": TURNS, "file_name": "gone.png"},
        {"messages": [{"user": "What?", "assistant": "a cat", "source": "VQA"}], "images": ["1.png"]},
    ]
    write_with_images(tmp_path / "metadata.jsonl", rows, 2)
    tokens, images, notices = tokens_of(model, tmp_path)
    assert tokens == own_inputs(model, TURNS)["input_ids"].tolist() * len(rows) and images == {id_of(PNG)}
    assert all(name in notices for name in ('"image_path"', '"file_name"', '"source"', "where a row names it"))


def test_columns_choose_among_images_and_make_a_caption_the_reply(model, tmp_path):
    row = PLAIN | {"image_1": "1.png", "image_2": "1.png", "mask_image": data_url(picture(0))}
    data = write_with_images(tmp_path / "rows.jsonl", [row], 2)
    for columns, shown in ((None, (1, 1, 0)), ("image_2", (1,)), ("mask_image+image_1", (0, 1))):
        tokens, _, notices = tokens_of(model, data, columns={"image": columns} if columns else {})
        assert tokens == own_inputs(model, [asking(*shown, "What?"), TURNS[1]])["input_ids"].tolist()
        assert ("Showed the images of" in notices) == (columns is None)
    data = write_rows(tmp_path / "captions.jsonl", [{"file_name": "1.png", "text": "a cat"}])
    tokens, *_ = tokens_of(model, data, columns={"image": "file_name", "completion": "text"}, system_prompt="Tell.")
    turns = [{"role": "system", "content": "Tell."}, asking(1), TURNS[1]]
    assert tokens == own_inputs(model, turns)["input_ids"].tolist()
    data = write_rows(tmp_path / "tags.jsonl", [{"question": "<image>What?", "answer": "a cat", "pic": "1.png"}])
    assert "Found <image> but no image in 1 row" in tokens_of(model, data)[2]


def test_a_data_set_in_memory_gives_its_images_own_files(model, tmp_path):
    datasets = pytest.importorskip("datasets")
    jpeg = encoded(picture(1), "JPEG")
    rows = datasets.Dataset.from_list([PLAIN | {"image": {"bytes": each, "path": "a.jpg"}} for each in (PNG, jpeg)])
    rows = rows.cast_column("image", datasets.Image()).select([1])
    assert tokens_of(model, with_rows_in_files({"data": rows})["data"])[1:] == ({id_of(jpeg)}, "")
    deep = Image.fromarray(UPRIGHT.astype(np.int32) * 257)
    data, tokenizer = prepared(model, with_rows_in_files({"data": [PLAIN | {"image": deep}]})["data"])
    assert (np.asarray(decode(tokenizer.images.find(data.train[0][0].ids.min()).read()))[..., 0] == UPRIGHT).all()


def test_no_image_is_read_past_a_limit_on_prompts(model, tmp_path):
    data = write_with_images(tmp_path / "rows.jsonl", [{"messages": TURNS}, PLAIN | {"image": "gone.png"}], 2)
    images = load_tokenizer(find_model(model), DataConfig(model=model, data=data)).images
    assert len(read_prompts([str(data)], images=images, limit=1)) == 1


def test_a_template_that_knows_no_images_gets_the_models_tokens_and_they_are_never_trained(model, tmp_path):
    data = write_with_images(tmp_path / "rows.jsonl", [{"messages": [asking("<image> is ", 1), reply("text")]}], 2)
    [sequence] = prepared(model, data, chat_template="plain", train_on="everything")[0].train[0]
    assert ((sequence.ids < 0) == (sequence.weights == 0))[1:-2].all() and 260 not in sequence.ids
    [[span, *_]] = inspect_data(DataConfig(model=model, data=data, image_size=16)).samples[0].sequences
    assert "user\n<image> is <fake_token_around_image><global-img>[4 image tokens]<fake" in span.text


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_publishers_templates_give_the_tokens_that_they_do_in_transformers(tmp_path, family):
    model = save_vision_model(tmp_path / "model", family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{family}.jinja").read_text()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(
        ["<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>", "<|end_of_utterance|>"], True
    )
    tokenizer.save_pretrained(model)
    turns = [asking(1, "What?"), reply("a cat"), asking("And ", 0, " or ", 1), reply("two")]
    as_parts = [
        turn | {"content": asking(turn["content"])["content"]} if turn["role"] == "assistant" else turn
        for turn in turns
    ]
    data, chat = prepared(model, write_with_images(tmp_path / "rows.jsonl", [{"messages": turns}], 2))
    [sequence] = data.train[0]
    assert chat.plain_ids(sequence.ids.tolist()) == own_inputs(model, as_parts)["input_ids"][0].tolist()
    assert re.fullmatch(" ?a cat<[^>]*> ?two<[^>]*>", chat.decode(sequence.ids[sequence.weights > 0].tolist()))


def test_workers_number_the_images_of_many_batches(model, tmp_path, monkeypatch):
    rows = [PLAIN | {"image": data_url(picture(n % 7)) if n % 2 else f"{n % 7}.png"} for n in range(30)]
    monkeypatch.setattr(build, "_BATCH_BYTES", 15_000)
    data, tokenizer = prepared(model, write_with_images(tmp_path / "rows.jsonl", rows, 7))
    found = [tokenizer.images.find(int(data.train[row][0].ids.min())).read() for row in range(30)]
    assert found == [encoded(picture(n % 7)) for n in range(30)]


def test_the_digest_and_the_cache_follow_the_images_contents(model, tmp_path):
    (tmp_path / "copy").mkdir()
    data, copy = (write_with_images(tmp_path / name, [{"messages": TURNS}], 2) for name in ("a.jsonl", "copy/a.jsonl"))
    first, tokenizer = prepared(model, data)
    assert prepared(model, copy)[0].digests == first.digests
    picture(5, (40, 8)).save(tmp_path / "1.png")
    with pytest.raises(Exception, match="was changed while this job was using it"):
        tokenizer.images.inputs(int(first.train[0][0].ids.min()))
    changed = prepared(model, data)[0]
    assert changed.digests["data"] != first.digests["data"] and changed.train.lengths != first.train.lengths
    (tmp_path / "1.png").unlink()
    with pytest.raises(InputError, match="no such file"):
        prepared(model, data)
    (tmp_path / "1.png").write_bytes(PNG)
    assert prepared(model, data)[0].digests == first.digests


def test_the_digest_notices_a_file_that_became_a_copy_of_another(model, tmp_path):
    data = write_with_images(tmp_path / "rows.jsonl", [PLAIN | {"image": f"{n}.png"} for n in range(3)], 2)
    digests = set()
    for copied in (0, 1):
        picture(copied).save(tmp_path / "2.png")
        digests.add(prepared(model, data)[0].digests["data"])
    assert len(digests) == 2


def test_a_row_that_is_cut_keeps_whole_images_and_one_that_is_lost_names_the_remedy(model, tmp_path):
    data = write_with_images(tmp_path / "rows.jsonl", [{"messages": [*TURNS, asking(0, "And?"), reply("a dog")]}], 2)
    [first] = own_inputs(model, TURNS)["input_ids"].tolist()
    assert tokens_of(model, data, max_length=len(first) + 12)[0] == [first[:-1]]
    for overlong in ("drop", "split"):
        with pytest.raises(InputError, match="a lower --image-size"):
            prepared(model, data, max_length=12, overlong=overlong)


def test_a_prompt_keeps_an_image_from_parquet_as_a_data_url_for_its_rewards(model, tmp_path):
    pq.write_table(pa.Table.from_pylist([PLAIN | {"image": {"bytes": PNG}}]), tmp_path / "rows.parquet")
    config = DataConfig(model=model, data=tmp_path / "rows.parquet")
    prompt = prepare(config, load_tokenizer(find_model(model), config), seed=0, kind="prompts").train.prompt(0)
    assert prompt.row["image"] == {"bytes": URL} and prompt.turns[0]["content"][0] == {"type": "image", "image": URL}


def claiming_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


BAD = {
    "missing": (PLAIN | {"image": "gone.png"}, 'the image "gone.png" can\'t be read: there is no such file'),
    "pipe": (PLAIN | {"image": "pipe.png"}, "no such file"),
    "cut short": (PLAIN | {"image": "short.jpg"}, '"short.jpg" is damaged'),
    "no image": (PLAIN | {"image": "rows.jsonl"}, "is none of PNG, JPEG"),
    "huge": (PLAIN | {"image": "huge.png"}, "more than the limit of 80,000,000 pixels"),
    "address": (PLAIN | {"image": "http://127.0.0.1/1.png"}, "is on the web. To download such images, pass --fetch"),
    "too few": (with_part({"type": "image"}), "a place for 1 image, but the row gives 0"),
    "too many": (with_part({"type": "image"}, images=["1.png", "0.png"]), "a place for 1 image, but the row gives 2"),
    "past the limit": (PLAIN | {"images": ["1.png"] * 201}, "more than the limit of 200 images"),
    "in a reply": ({"messages": [asking("Draw"), asking(1) | {"role": "assistant"}]}, "a reply holds an image"),
    "beside a text": ({"text": "A cat.", "image": "1.png"}, "caption, pass --columns image=image completion=text"),
    "imagefolder's text": ({"file_name": "1.png", "text": "A cat."}, 'has an image in "file_name", but only a plain'),
    "an answer": (PLAIN | {"image": "1.png", "output_image": URL}, '"output_image" seems to be an answer'),
    "audio": (with_part({"type": "audio", "audio": "1.wav"}), "a part that is not text"),
    "forged mark": (PLAIN | {"question": "\ufdd4-5\ufdd5"}, "non-characters"),
}


@pytest.mark.parametrize(("row", "words"), BAD.values(), ids=BAD)
def test_a_bad_image_is_named_with_its_row_or_skipped(model, tmp_path, row, words):
    data = write_with_images(tmp_path / "rows.jsonl", [{"messages": TURNS}, row], 2)
    (tmp_path / "short.jpg").write_bytes(encoded(picture(0, (99, 99)), "JPEG")[:-900])
    (tmp_path / "huge.png").write_bytes(claiming_size(10_000, 10_000))
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 2: .*{words}"):
        prepared(model, data)
    assert len(prepared(model, data, skip_bad_rows=True)[0].train) == 1


def test_an_address_is_fetched_only_on_request_and_a_failure_is_not_remembered(model, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        data = write_rows(
            tmp_path / "a.jsonl", [PLAIN | {"image": f"http://127.0.0.1:{server.server_port}/\xe9 1.png"}]
        )
        with pytest.raises(InputError, match="--fetch-images"):
            prepared(model, data)
        assert not asked
        with pytest.raises(InputError, match=r"line 1: .* could not be downloaded .*404"):
            prepared(model, data, fetch_images=True)
        (tmp_path / "\xe9 1.png").write_bytes(PNG)
        prepared(model, data, fetch_images=True)
        server.shutdown()
    rows, tokenizer = prepared(model, data, fetch_images=True)
    assert tokenizer.images.find(int(rows.train[0][0].ids.min())).read() == PNG and len(asked) == 2


UPRIGHT = np.kron(np.array([[0, 60, 120], [180, 240, 255]], np.uint8), np.ones((16, 16), np.uint8))
# How a camera stores an upright scene under each of EXIF's orientations.
STORED = {2: np.fliplr, 3: partial(np.rot90, k=2), 4: np.flipud, 5: np.transpose, 6: np.rot90}
STORED |= {7: lambda scene: np.rot90(scene, 2).T, 8: partial(np.rot90, k=-1)}


def turned(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(Image.fromarray(STORED[orientation](UPRIGHT)), kind, exif=exif, quality=100)


def saved_forms():
    grey, is_white = Image.fromarray(UPRIGHT), UPRIGHT == 255
    ink, opacity = Image.fromarray(np.where(is_white, 0, UPRIGHT)), Image.fromarray(~is_white).convert("L")
    yield from ((f"EXIF {number}", turned(number, "JPEG")) for number in STORED)
    yield from ((f"EXIF in {kind}", turned(6, kind)) for kind in ("PNG", "WEBP", "TIFF"))
    # A resolution that is text, as some cameras write it, and EXIF that is none at all.
    tags = struct.pack("<H" + "HHII" * 2, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, int.from_bytes(b"72", "little"))
    odd = b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4)
    yield "odd EXIF", encoded(Image.fromarray(STORED[6](UPRIGHT)), "JPEG", exif=odd, quality=100)
    yield "damaged EXIF", encoded(grey, exif=b"Exif\0\0no header at all")
    yield "grey", encoded(grey)
    yield "16 bits", encoded(Image.fromarray(UPRIGHT.astype(np.uint16) * 257))
    yield "floats", encoded(Image.fromarray((UPRIGHT / 255).astype(np.float32)), "TIFF")
    yield "CMYK", encoded(grey.convert("CMYK"), "JPEG", quality=100)
    yield "clear", encoded(Image.merge("RGBA", [ink, ink, ink, opacity]))
    yield "clear grey", encoded(Image.merge("LA", [ink, opacity]))
    yield "half clear", encoded(Image.merge("LA", [Image.new("L", grey.size), Image.fromarray(255 - UPRIGHT)]))
    yield "clear in a palette", encoded(Image.fromarray(np.where(is_white, 9, UPRIGHT)).convert("P"), transparency=9)
    yield "animated", encoded(grey, "GIF", save_all=True, append_images=[ink])


def test_a_file_is_decoded_as_a_viewer_shows_it():
    for name, content in saved_forms():
        shown = np.asarray(decode(content), int)
        assert check(content) == ((48, 32), name == "animated") and shown.shape == (32, 48, 3), name
        assert np.abs(shown - UPRIGHT[..., None]).max() <= 3, name


def test_a_model_without_its_processor_says_what_it_lacks_and_still_takes_text(tmp_path):
    model = save_vision_model(tmp_path / "model")
    (tmp_path / "model" / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"needs its preprocessor_config\.json"):
        prepared(model, write_with_images(tmp_path / "a.jsonl", [{"messages": TURNS}], 2))
    (tmp_path / "b.json").write_text(json.dumps([PLAIN | {"image": None}]))
    assert len(prepared(model, tmp_path / "b.json")[0].train) == 1
