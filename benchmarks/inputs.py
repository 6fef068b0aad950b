"""What a probe makes of faults at an image's edge, of deep frames, and of a distant store."""

import asyncio
import io
import os
import sys
import threading
from pathlib import Path

import numpy as np
import tifffile
from common import auroc, row, run_parts, seconds
from PIL import Image

from tau_probe import Probe

EDGES = {
    "left": (0, 0, 0.1, 1),
    "right": (0.9, 0, 1, 1),
    "top": (0, 0, 1, 0.1),
    "bottom": (0, 0.9, 1, 1),
}
NO_DATA = 0
LATENCY = 0.05  # seconds


def edges(arguments):
    """The share of flowers/test whose score a red bar over a tenth of one edge raises."""
    photos = [
        Image.open(path).convert("RGB") for path in sorted(arguments.data.glob("flowers/test/*/*"))
    ]

    def barred(photo, edge):
        box = np.round(np.array(EDGES[edge]) * [*photo.size, *photo.size]).astype(int)
        photo = photo.copy()
        photo.paste("red", tuple(box))
        return photo

    row("resize", *EDGES)
    for resize in arguments.resize.split(","):
        train = arguments.data / "flowers/train"
        probe = Probe.fit(train, backbone=arguments.backbone, resize=resize, cache=True)
        clean = probe.score(photos).score
        raised = (probe.score([barred(p, edge) for p in photos]).score > clean for edge in EDGES)
        row(resize, *(100 * float(each.mean()) for each in raised))


def thermal(folder, random):
    """Photos of a production line as 16-bit frames between 29,000 and 31,000, with sensor noise."""
    for path in sorted(folder.iterdir()):
        grey = np.asarray(Image.open(path).convert("L").resize((320, 256)))
        yield 29000 + grey * (2000 / 255) + random.normal(0, 8, grey.shape)


def stored(frame):
    declared = [(42113, "s", 0, str(NO_DATA))]  # GDAL_NODATA
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, frame.round().astype(np.uint16), extratags=declared)
    return buffer.getvalue()


def hot_pixel(frame, random):
    frame = frame.copy()
    frame[tuple(random.integers(frame.shape))] = 65535
    return frame


def added_border(frame, random):
    return np.pad(frame, 16, constant_values=NO_DATA)


def lost_border(frame, random):
    width = random.integers(1, 13)
    return np.pad(frame[width:-width, width:-width], width, constant_values=NO_DATA)


def warm_spot(frame, random):
    """1,000 warmer at its centre, and 12 pixels in deviation."""
    centre = random.uniform(0.2, 0.8, 2) * frame.shape
    distance = np.square(np.indices(frame.shape) - centre[:, None, None]).sum(0)
    return frame + 1000 * np.exp(-distance / (2 * 12**2))


def deep_frames(arguments):
    """The share flagged at alpha 5%, and a warm spot's AUROC."""
    row(
        "scene",
        "window",
        "ordinary",
        "hot pixel",
        "border added",
        "border lost",
        "in both",
        "warm spot",
    )
    for name in arguments.scenes.split(","):
        scene, random = arguments.data / "inspect" / name, np.random.default_rng(0)
        train = list(thermal(scene / "train/good", random))
        probe, used_to_borders = (
            Probe.fit(list(map(stored, frames)), backbone=arguments.backbone, cache=True)
            for frames in (train, [lost_border(frame, random) for frame in train])
        )
        test = list(thermal(scene / "test/good", random))
        ordinary, *altered, warm = (
            probe.score([stored(alter(frame, random)) for frame in test])
            for alter in (lambda frame, _: frame, hot_pixel, added_border, lost_border, warm_spot)
        )
        altered += [used_to_borders.score([stored(lost_border(frame, random)) for frame in test])]
        flagged = (100 * float(each.is_ood.mean()) for each in (ordinary, *altered))
        row(
            name,
            probe.encoder.spec.preprocessing.window,
            *flagged,
            auroc(ordinary.score, warm.score),
        )


def delaying_proxy(port):
    """A port on loopback that passes bytes to `port`, and holds each request back by LATENCY."""

    async def copy(reader, writer, delay):
        while content := await reader.read(1 << 20):
            await asyncio.sleep(delay)
            writer.write(content)
        writer.close()

    async def serve(*client):
        server = await asyncio.open_connection("127.0.0.1", port)
        both = copy(client[0], server[1], LATENCY), copy(server[0], client[1], 0)
        await asyncio.gather(*both, return_exceptions=True)

    loop = asyncio.new_event_loop()
    proxy = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return proxy.sockets[0].getsockname()[1]


def s3_latency(arguments):
    """Images a second on flowers/test, from disk and from SeaweedFS (`weed`) behind 50 ms."""
    import fsspec

    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    from servers import seaweed_s3

    folder = arguments.data / "flowers/test"
    Probe.fit(arguments.data / "flowers/train", backbone=arguments.backbone, cache=True).save(
        "probe"
    )
    probe = Probe.load("probe")
    with seaweed_s3() as environment:
        os.environ.update(environment)
        direct = fsspec.filesystem("s3", skip_instance_cache=True)
        direct.mkdir("pool")
        direct.put(f"{folder}/", "pool/images/", recursive=True, batch_size=8)
        port = delaying_proxy(int(environment["AWS_ENDPOINT_URL"].rpartition(":")[2]))
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        probe.score(sorted(folder.glob("*/*"))[:100])  # Enough to build the fastest runtime.
        results = []
        for _ in range(arguments.runs):
            disk, remote = (
                seconds(lambda: results.append(probe.score(pool, strict=True)))
                for pool in (folder, "s3://pool/images")
            )
            assert np.allclose(results[-1].score, results[-2].score, atol=1e-3)
            count = len(results[-1])
            row("disk", count / disk, "S3", count / remote, "ratio", disk / remote)


if __name__ == "__main__":
    run_parts(
        __doc__,
        *(edges, deep_frames, s3_latency),
        backbone="dinov2-small",
        resize="squash",
        scenes="juice_bottle,magnetic_tile,toothbrush",
        runs=1,
    )
