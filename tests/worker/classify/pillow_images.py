"""pillow_images.py FOLDER: writes the files for image_formats_test.cc.

Beside each image in exact/ and rounded/, NAME.rgb holds Pillow's pixels. refused/ has whole images
that must be refused, since they would be misread.
"""

import io
import random
import struct
import sys
from pathlib import Path

from PIL import Image

WIDTH, HEIGHT = 13, 18
PIXELS = WIDTH * HEIGHT
noise = random.Random(0).randbytes


def image(mode):
    return Image.frombytes(mode, (WIDTH, HEIGHT), noise(4 * PIXELS))


def palette(colours):
    return image("RGB").quantize(colours)


def saved(source, kind, **options):
    file = io.BytesIO()
    source.save(file, kind, **options)
    return file.getvalue()


def two_frames(kind):
    return saved(image("RGB"), kind, save_all=True, append_images=[image("RGB")])


def bmp(bits, *, height=HEIGHT, compression=0, masks=b"", padding=0):
    rows = noise((WIDTH * bits + 31) // 32 * 4 * HEIGHT + padding)
    fields = (40 + len(masks), WIDTH, height, 1, bits, compression, len(rows))
    header = struct.pack("<IiiHHII16x", *fields) + masks
    start = 14 + len(header)
    return b"BM" + struct.pack("<I4xI", start + len(rows), start) + header + rows


def pnm(kind, largest, values):
    body = " ".join(map(str, values)).encode() + b"\n" if kind in "23" else values
    return f"P{kind}\n# A comment\n{WIDTH} {HEIGHT}\n{largest}\n".encode() + body


def with_bad_resolution_unit():
    entry = struct.pack("<HHI", 296, 3, 1)
    return saved(image("RGB"), "tiff", dpi=(72, 72)).replace(entry + b"\2", entry + b"\7")


def pillows_pixels(content):
    source = Image.open(io.BytesIO(content))
    if source.mode.startswith("I"):
        # convert() would clip 16-bit grey at 255.
        source = source.convert("I").point(lambda value: value / 256)
    return struct.pack("<II", *source.size) + source.convert("RGB").tobytes()


BGRA_MASKS = struct.pack("<4I52x", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
EXACT = {
    **{f"{mode}.jpg": saved(image(mode), "jpeg") for mode in ("L", "RGB", "CMYK")},
    "progressive.jpg": saved(image("RGB"), "jpeg", progressive=True),
    "animated.png": two_frames("png"),
    **{f"{mode}.bmp": saved(image(mode), "bmp") for mode in ("1", "L", "RGB", "RGBA")},
    "palette.bmp": saved(palette(100), "bmp"),
    "top_down.bmp": bmp(24, height=-HEIGHT),
    "padded.bmp": bmp(24, padding=2),
    "masked.bmp": bmp(32, compression=3, masks=BGRA_MASKS),
    "interlaced.gif": saved(palette(100).resize((20, 20)), "gif", interlace=True),
    "transparent.gif": saved(palette(4), "gif", transparency=1),
    "animated.gif": two_frames("gif"),
    "binary.ppm": pnm("6", 255, noise(3 * PIXELS)),
    "ascii.ppm": pnm("3", 255, noise(3 * PIXELS)),
    "binary.pgm": pnm("5", 255, noise(PIXELS)),
    "ascii.pgm": pnm("2", 255, noise(PIXELS)),
    "16_bit.pgm": pnm("5", 65535, noise(2 * PIXELS)),
    **{f"{mode}.tif": saved(image(mode), "tiff") for mode in ("1", "L", "LA", "I;16", "RGB")},
    **{
        f"{name}.tif": saved(image("RGB"), "tiff", compression=name)
        for name in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg")
    },
    "fax.tif": saved(image("1"), "tiff", compression="group4"),
    "palette.tif": saved(palette(100), "tiff"),
    "opaque.tif": saved(image("RGB").convert("RGBA"), "tiff"),
    "strips.tif": saved(image("RGB"), "tiff", tiffinfo={278: 2}),
    "turned.tif": saved(image("RGB"), "tiff", tiffinfo={274: 6}),
    "bad_tag.tif": with_bad_resolution_unit(),
    "pages.tif": two_frames("tiff"),
    **{f"lossy_{mode}.webp": saved(image(mode), "webp") for mode in ("RGB", "RGBA")},
    "lossless.webp": saved(image("RGBA"), "webp", lossless=True, exact=True),
    "animated.webp": two_frames("webp"),
}
ROUNDED = {
    "CMYK.tif": saved(image("CMYK"), "tiff"),
    "16_bit.ppm": pnm("6", 65535, noise(6 * PIXELS)),
}
REFUSED = {
    "16_bit.bmp": bmp(16),
    "other_masks.bmp": bmp(
        32, compression=3, masks=struct.pack("<4I52x", 0xFF, 0xFF00, 0xFF0000, 0xFF000000)
    ),
    "16_bit_ascii.ppm": pnm("3", 65535, [257 * value for value in noise(3 * PIXELS)]),
    "10_bit.pgm": pnm("5", 1023, bytes(2 * PIXELS)),
    "transparent.tif": saved(image("RGBA"), "tiff"),
    "4_bit.tif": saved(image("L"), "tiff").replace(
        struct.pack("<HHIH", 258, 3, 1, 8), struct.pack("<HHIH", 258, 3, 1, 4)
    ),
}

for group, files in {"exact": EXACT, "rounded": ROUNDED, "refused": REFUSED}.items():
    folder = Path(sys.argv[1], group)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
        (folder / f"{name}.rgb").write_bytes(pillows_pixels(content))
