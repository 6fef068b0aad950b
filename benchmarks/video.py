"""Video: unusual stretches as events, one long clip, and the time and memory that it takes."""

import csv
import os
from pathlib import Path

import av
import numpy as np
from common import COMMAND, auroc, process, row, run_parts, seconds
from PIL import Image

from tau_probe import Probe, score_pool
from tau_probe.data.decode.images import decode
from tau_probe.data.fetch import read_content
from tau_probe.data.sources import Source

FITTED = ("01.mp4", "02.mp4", "05.mp4", "06.mp4", "07.mp4")
RATE = 10  # the walkway's frames a second
ALL = float("inf")


def table(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def unusual_frames(folder):
    spans = table(folder / "unusual.csv")
    return {s["path"]: range(int(s["first_frame"]), int(s["last_frame"]) + 1) for s in spans}


def normal_frames(folder, clips, fps=None):
    unusual = unusual_frames(folder)
    items = Source([folder / clip for clip in clips], labelled=False, fps=fps)
    return [item for item in items if item.ref.frame not in unusual[Path(item.ref.file).name]]


def picture(item):
    return decode(read_content(item), Image.Image.copy)


def write_video(path, pictures, rate=RATE):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate, options={"crf": "18", "preset": "veryfast"})
        for number, each in enumerate(pictures):
            if not number:
                stream.width, stream.height = each.size
            container.mux(stream.encode(av.VideoFrame.from_image(each)))
        container.mux(stream.encode())
    return path


def write_frames(videos, fps, folder):
    for number, item in enumerate(Source(videos, labelled=False, fps=fps)):
        picture(item).save(f"{folder}/{number}.jpg", quality=90)


def repeated(path, out, times):
    """The same packets again and again, with no encoding."""
    with av.open(path) as source, av.open(out, "w") as container:
        given = source.streams.video[0]
        stream, length = container.add_stream_from_template(given), given.duration
        for turn in range(times):
            source.seek(0)
            for packet in source.demux(given):
                if packet.size:
                    packet.pts, packet.dts = packet.pts + turn * length, packet.dts + turn * length
                    packet.stream = stream
                    container.mux(packet)
    return out


def walkway(arguments):
    """The commands, with their defaults. Five clips' normal frames are fitted on."""
    folder = arguments.data / "video/walkway"
    unusual = unusual_frames(folder)
    others = sorted(unusual.keys() - FITTED)
    known = (item.path for item in normal_frames(folder, FITTED))
    Path("known.csv").write_text("\n".join(["path", *known]))
    process(*COMMAND, "fit", "known.csv", "--inspect", "--backbone", arguments.backbone)
    process(*COMMAND, "score", *(folder / clip for clip in others), "--events", "events.csv")

    def overlaps(event):
        frames = unusual[Path(event["path"]).name]
        return (
            float(event["start"]) * RATE <= frames[-1] and float(event["end"]) * RATE >= frames[0]
        )

    scores, events = table("scores.csv"), table("events.csv")
    places = [Path(each["path"]).name.split("::") for each in scores]
    is_new = np.array([int(frame) in unusual[clip] for clip, frame in places])
    score = np.array([float(each["score"]) for each in scores])
    flagged = np.array([each["is_ood"] == "true" for each in scores])
    found = {each["path"] for each in filter(overlaps, events)}
    row("frames", "normal", "AUROC", "% normal flagged", "% caught", "stretches", "events", "false")
    row(
        len(scores),
        int((~is_new).sum()),
        auroc(score[~is_new], score[is_new]),
        *(100 * flagged[rows].mean() for rows in (~is_new, is_new)),
        f"{len(found)} of {len(others)}",
        len(events),
        sum(not overlaps(each) for each in events),
    )
    every = Probe.load("probe").score(normal_frames(folder, others, ALL))
    row("every normal frame", "AUROC against the sampled unusual ones", "% flagged")
    row(len(every), auroc(every.score, score[is_new]), 100 * every.is_ood.mean())


def one_clip(arguments):
    """Each clip's normal frames are scored by a fit on one file that joins the other clips'."""
    folder = arguments.data / "video/walkway"
    clips = [clip for clip in unusual_frames(folder) if normal_frames(folder, [clip])]
    normal = {clip: normal_frames(folder, [clip], ALL) for clip in clips}
    # Every frame is encoded alike, or the codec alone would tell the fitted ones.
    files = {clip: write_video(clip, map(picture, frames)) for clip, frames in normal.items()}
    row("scored", "seconds fitted on", "blocks", "frames", "flagged", "drift")
    for held in clips:
        frames = [item for clip in clips if clip != held for item in normal[clip]]
        video = write_video("long.mp4", map(picture, frames))
        probe = Probe.fit(video, backbone=arguments.backbone, cache=True)
        found = score_pool(probe, files[held], "scores.csv", fps=ALL)
        blocks = probe.detector.calibration.units
        row(held, len(frames) // RATE, blocks, found.images, found.flagged, found.drifted)


def speed(arguments):
    """Whole `score` commands, the best of three, on a video and on its sampled frames as JPEG."""
    folder = arguments.data / "video/walkway"
    Probe.fit(arguments.data / "flowers/test", backbone=arguments.backbone, cache=True).save(
        "probe"
    )
    clip = [picture(item) for item in Source(folder / "01.mp4", labelled=False, fps=ALL)]
    large = write_video("large.mp4", (each.resize((1920, 1080)) for each in clip), 30)
    pools = {
        "walkway, 360 x 240, 2 of 10 a second": ([folder / name for name in FITTED], 2),
        "1080p, every frame": ([large], ALL),
        "1080p, 2 of 30 a second": ([repeated(large, "long.mp4", 10)], 2),
    }
    row("video", "frames", "s", "s as JPEG files", "ratio", "s to make the files", "ratio with it")
    for number, (name, (videos, fps)) in enumerate(pools.items()):
        os.mkdir(files := f"jpeg{number}")
        making = seconds(lambda: write_frames(videos, fps, files))
        commands = [[*videos, "--fps", fps], [files]]
        runs = [[process(*COMMAND, "score", *c, "--no-cache")[0] for c in commands] for _ in "abc"]
        as_video, as_files = np.min(runs, 0)
        ratios = as_video / as_files, making, as_video / (as_files + making)
        row(name, len(os.listdir(files)), as_video, as_files, *ratios)


def memory(arguments):
    """The peak of `score --events`. A small input makes an hour quick to run."""
    options = {"backbone": "resnet18", "image_size": 64, "cache": True}
    Probe.fit(arguments.data / "flowers/test", **options).save("probe")
    row("minutes", "frames", "MB")
    for times in (4, 200):
        video = repeated(str(arguments.data / "video/walkway/01.mp4"), f"{times}.mp4", times)
        _, peak = process(*COMMAND, "score", video, "--no-cache", "--events", "events.csv")
        row(times * 18 / 60, len(table("scores.csv")), peak)


if __name__ == "__main__":
    run_parts(__doc__, walkway, one_clip, speed, memory, backbone="dinov2-small")
