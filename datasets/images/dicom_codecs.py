"""A plug-in with which pydicom decodes lossless JPEG, 12-bit JPEG and JPEG-LS through imagecodecs.

pydicom's own plug-in for 12-bit JPEG is under the GPL. It reads the other usual compressions itself or through Pillow.
"""

from importlib.util import find_spec
from typing import Any

from pydicom import uid
from pydicom.pixels import get_decoder

from fedshift.common.errors import UserError

_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)

# pydicom asks a plug-in's module for these two.
DECODER_DEPENDENCIES = dict.fromkeys((*_JPEG, *_JPEG_LS, *_JPEG_2000), ("imagecodecs",))


def is_available(syntax: str) -> bool:
    return find_spec("imagecodecs") is not None


def decode_frame(content: bytes, runner: Any) -> bytes:
    """The stored values, whose colours pydicom converts itself."""
    import imagecodecs

    if runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(content)
    elif runner.transfer_syntax in _JPEG_2000:
        values = imagecodecs.jpeg2k_decode(content)
    else:
        unconverted = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(content, colorspace=unconverted, outcolorspace=unconverted)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return values.tobytes()


def require_decoder(syntax: uid.UID) -> None:
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise ValueError(f"its compression, {syntax.name}, is not read; export it uncompressed") from None
    if not decoder.is_available:
        raise UserError(f"Reading {syntax.name} needs imagecodecs: pip install 'fedshift[dicom]'")


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin("imagecodecs", (__name__, decode_frame.__name__))
