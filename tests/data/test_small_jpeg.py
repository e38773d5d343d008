import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from cnnctl.data.decoder import images
from cnnctl.data.decoder.small_jpeg import read_small_jpeg
from cnnctl.data.decoder.workers import decode_chunk
from cnnctl.data.preprocessing import DECODER, Decoding


def encode(rng, mode="RGB", **options):
    noise = rng.integers(0, 256, (*rng.integers(1, 60, 2), 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "settings",
    [
        {"channels": 3},
        {"channels": 1, "resize": "pad"},
        {"channels": 3, "resize": "patch", "dtype": "float32"},
    ],
)
def test_whole_and_damaged_files_give_what_pillow_gives(settings, tmp_path, monkeypatch):
    rng, upside_down = np.random.default_rng(0), Image.Exif()
    upside_down[ExifTags.Base.Orientation] = 3
    plain = [encode(rng, mode, subsampling=n % 3) for mode in ("RGB", "L") for n in range(15)]
    unusual = [encode(rng, "CMYK"), encode(rng, exif=upside_down), encode(rng, progressive=True)]
    damaged = [content[: rng.integers(len(content))] + end for content in plain for end in (b"", b"\xff\xd9")]
    assert all(read_small_jpeg(io.BytesIO(content)) for content in plain)
    paths = []
    for number, content in enumerate(plain + unusual + damaged):
        paths.append(tmp_path / f"{number}.jpg")
        paths[-1].write_bytes(content)

    decoding = Decoding(size=(24, 24), decoder=DECODER, **settings)
    found = decode_chunk(list(map(str, paths)), 0, decoding)
    monkeypatch.setattr(images, "read_small_jpeg", lambda file: None)
    expected = decode_chunk(list(map(str, paths)), 0, decoding)
    assert found.failures == expected.failures and found.natives == expected.natives
    assert np.array_equal(found.digests, expected.digests)
