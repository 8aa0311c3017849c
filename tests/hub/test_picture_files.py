"""Pictures as people have them, and the forms in which they name some for calibration."""

import json

import numpy as np
import pytest
import torch

from xnnquant import CalibrationError, ConfigError, FileFormatError
from xnnquant.hub.vision import drawing, examples
from xnnquant.hub.vision.pictures import CROP, PAD, STRETCH, Frame, read_picture

Image = pytest.importorskip("PIL.Image")

RED, BLUE, WHITE, GREY = (200, 30, 30), (30, 30, 200), (255, 255, 255), (100, 100, 100)


def halves(left=RED, right=BLUE, mode="RGB"):
    picture = Image.new(mode, (64, 32), left)
    picture.paste(Image.new(mode, (32, 32), right), (32, 0))
    return picture


def turned(path):
    """As a camera on its side stores it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    halves().rotate(90, expand=True).save(path, exif=exif)


def with_a_clear_entry(path):
    picture = halves(0, 1, "P")
    picture.putpalette([*RED, *BLUE])
    picture.save(path, transparency=1)


def grey(dtype, white):
    values = np.asarray(halves(100, 255, "L")) / 255 * white
    return Image.fromarray(values.astype(dtype)).save


FILES = {
    "plain.webp": (halves().save, RED, BLUE),
    "turned.jpg": (turned, RED, BLUE),
    "cmyk.jpg": (halves().convert("CMYK").save, RED, BLUE),
    "clear.png": (halves((*RED, 255), (*BLUE, 0), "RGBA").save, RED, WHITE),
    "palette.gif": (halves().quantize(2).save, RED, BLUE),
    "palette.png": (with_a_clear_entry, RED, WHITE),
    "grey.png": (halves(100, 255, "L").save, GREY, WHITE),
    "clear grey.png": (halves((100, 255), (0, 0), "LA").save, GREY, WHITE),
    "bits.png": (halves(0, 1, "1").save, (0, 0, 0), WHITE),
    "deep.png": (grey(np.uint16, 65535), GREY, WHITE),
    "float.tiff": (grey(np.float32, 1), GREY, WHITE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_a_viewer_shows_it(name, tmp_path):
    write, left, right = FILES[name]
    write(tmp_path / name)
    picture = read_picture(tmp_path / name)
    assert (picture.mode, picture.size) == ("RGB", (64, 32))
    np.testing.assert_allclose([picture.getpixel((8, 16)), picture.getpixel((56, 16))], [left, right], atol=6)


def test_arrays_may_have_their_channels_first_or_last():
    rows = np.array(halves())
    for array in (rows, rows.transpose(2, 0, 1), torch.from_numpy(rows).permute(2, 0, 1)):
        np.testing.assert_array_equal(read_picture(array), rows)
    for wrong in (rows / 255, torch.zeros(1, 3, 8, 8, dtype=torch.uint8), rows[:0]):
        with pytest.raises(ConfigError, match="must be uint8"):
            read_picture(wrong)


@pytest.mark.parametrize("fit", [STRETCH, CROP, PAD])
@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000), (900, 700)])
def test_any_size_fills_the_frame(fit, size):
    found = Frame(24, 16, fit).around(Image.new("RGB", size, RED))
    assert (found.dtype, found.shape) == (torch.uint8, (3, 16, 24))
    assert RED in set(map(tuple, found.flatten(1).T.tolist()))


def test_a_broken_file_is_named_with_the_cause(tmp_path):
    drawing.draw(0).save(tmp_path / "whole.jpg")
    contents = {
        "is empty": b"",
        "not a picture": b"Dear diary",
        "cut short": (tmp_path / "whole.jpg").read_bytes()[:3000],
    }
    for cause, content in contents.items():
        (tmp_path / "a.jpg").write_bytes(content)
        with pytest.raises(FileFormatError, match=rf"a\.jpg.*{cause}"):
            read_picture(tmp_path / "a.jpg")
    for path, cause in ((tmp_path / "none.jpg", "No such file"), (tmp_path, "directory")):
        with pytest.raises(FileFormatError, match=cause):
            read_picture(path)


def test_calibration_is_a_folder_or_records_or_a_list(tmp_path):
    (tmp_path / "more").mkdir()
    paths = [tmp_path / "a.PNG", tmp_path / "more/b.jpg"]
    for path in (*paths, tmp_path / ".thumbnail.jpg"):
        halves().save(path)
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who?"}]}]
    records = [{"image": "a.PNG", "prompt": "What?"}, {"images": ["more/b.jpg"], "messages": asked}]
    (tmp_path / "lines.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "list.json").write_text(json.dumps(records))
    assert examples.examples_in(tmp_path) == examples.examples_in(paths) == [(each, None) for each in paths]
    pairs = list(zip(paths, ["What?", "Who?"], strict=True))
    for form in (tmp_path / "lines.jsonl", str(tmp_path / "list.json"), pairs):
        assert examples.examples_in(form) == pairs


def test_other_calibration_is_refused(tmp_path):
    with pytest.raises(CalibrationError, match="holds no pictures"):
        examples.examples_in(tmp_path)
    files = {
        "a.txt": ("Text.", "neither a picture"),
        "a.jsonl": ('{"text": "a"}', "keys text"),
        "b.jsonl": ("{", "not JSON"),
    }
    for name, (content, cause) in files.items():
        (tmp_path / name).write_text(content)
        with pytest.raises(CalibrationError, match=cause):
            examples.examples_in(tmp_path / name)


def test_the_users_pictures_are_scored_and_drawn_ones_make_up_the_number():
    given = [examples.PictureExample(Image.new("RGB", (8, 8), (shade, 0, 0)), "<image>\nWhat?") for shade in range(6)]
    chosen = examples.choose_examples(given, Frame(8, 8), "<image>", has_a_search=False)
    own = [*chosen.split.reported, *chosen.split.fitted[:4]]
    assert sorted(int(each.picture[0].max()) for each in own) == [0, 1, 2, 3, 4, 5]
    assert len({each.picture.numpy().tobytes() for each in chosen.split.fitted}) == len(chosen.split.fitted) > 10
    assert (chosen.prompts, chosen.is_made_up) == (["What?"], False)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 30])
def test_a_search_gets_pictures_that_are_neither_fitted_nor_scored(count):
    given = [examples.PictureExample(Image.new("RGB", (8, 8), (shade, 0, 0)), None) for shade in range(count)]
    chosen = examples.choose_examples(given, Frame(8, 8), "<image>", has_a_search=True)
    pictures = [
        each.picture.numpy().tobytes()
        for each in (*chosen.split.fitted, *chosen.split.judging, *chosen.split.choosing, *chosen.split.reported)
    ]
    assert len(set(pictures)) == len(pictures)
    assert chosen.split.choosing
    assert chosen.is_made_up == (count == 0)
    assert {Frame(8, 8).around(each.picture).numpy().tobytes() for each in given} <= set(pictures)
