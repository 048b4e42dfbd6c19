"""Decodes a picture's file to what a viewer would show."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from shoal.trainers.recipes import RecipeError

SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
UNREADABLE_SUFFIXES = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".nef", ".svg"}
"""The suffixes of picture formats that Pillow does not decode."""

_PALE = 224
"""A drawing with no visible value below this would vanish on white."""


def read_picture(path: Path) -> Image.Image:
    """Returns the picture upright, opaque, and in RGB with 8 bits to a channel."""
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith(("I", "F")):  # Converting would clip it to white, or to black.
                picture = _to_8_bits(picture, sixteen_bits=picture.mode != "I" or stored.format != "TIFF")
            return _on_background(picture) if picture.has_transparency_data else picture.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RecipeError(f"{path} is damaged or cannot be read as a picture: {error}") from error


def _to_8_bits(picture: Image.Image, *, sixteen_bits: bool) -> Image.Image:
    values = np.asarray(picture)
    if picture.mode == "F":
        white = 1 if values.max() <= 1 else 255
    else:
        white = 65535 if sixteen_bits or values.max() > 255 else 255
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and nothing says which is white. "
            "Save it with 8 or 16 bits, unsigned"
        )
    grey = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return grey


def _on_background(picture: Image.Image) -> Image.Image:
    """The background is white, as on a page, unless all that is drawn is white too."""
    picture = picture.convert("RGBA")
    pixels = np.asarray(picture)
    visible = pixels[pixels[..., 3] > 0, :3]
    pale = visible.size > 0 and visible.min() >= _PALE
    background = Image.new("RGBA", picture.size, "black" if pale else "white")
    return Image.alpha_composite(background, picture).convert("RGB")
