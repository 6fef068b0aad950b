"""Made-up videos."""

from fractions import Fraction

import av
import numpy as np

_BITS = 8


def numbered(number, size=(128, 48)):
    """A frame that spells its number in black and white bars, under a red top left corner."""
    bars = [255 * (number >> bit & 1) for bit in range(_BITS)]
    pixels = np.repeat(bars, size[0] // _BITS)[None, :, None].repeat(size[1], 0).repeat(3, 2)
    pixels[:12, :16] = 255, 0, 0
    return pixels.astype(np.uint8)


def number_in(picture):
    row = np.asarray(picture.convert("L"))[-6].reshape(_BITS, -1).mean(1)
    return sum(1 << bit for bit in range(_BITS) if row[bit] > 127)


def write_video(
    path, frames, rate=10, codec="libx264", times=None, rotation=None, options=None, **muxing
):
    """`times` are in milliseconds. `rotation` holds the arguments of the display matrix."""
    frames = [np.asarray(frame) for frame in frames]
    with av.open(str(path), "w", options=muxing) as container:
        defaults = {"g": "12", "bf": "2", "x264-params": "scenecut=0:b-adapt=0"}
        stream = container.add_stream(codec, rate, options=defaults if options is None else options)
        stream.height, stream.width = frames[0].shape[:2]
        is_deep = frames[0].dtype == np.uint16
        stream.pix_fmt = "gray16le" if is_deep else "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation is not None:
            stream.set_display_rotation(rotation[0], hflip=rotation[1])
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "gray16le" if is_deep else "rgb24")
            frame.pts = number if times is None else times[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)
