"""Scoring the flower photos, against the usual script. Run it on an idle machine.

`--probes DIR` keeps the fitted probes, so that a later run only measures. Both sides use a GPU if
there is one: pass `--ways fp32,bf16 --photos 20000` there, which repeats the photos.
"""

import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import common
import numpy as np
import torch
import usual_script
from common import COMMAND, auroc, process, row, run_parts, seconds
from PIL import Image

from tau_probe import Probe, export
from tau_probe.detect.scorers import SCORERS


def test_photos(flowers):
    """The known test photos and the novel ones."""
    return sorted([*flowers.glob("test/**/*.jpg"), *flowers.glob("ood/**/*.jpg")])


def fitted(arguments):
    """For each backbone: the folder of its two probes and the usual script's bank, and photos."""
    flowers = arguments.data / "flowers"
    for backbone in arguments.backbones.split(","):
        folder = Path(arguments.probes, backbone)
        if not (folder / "int8").exists():
            probe = Probe.fit(flowers / "train", backbone=backbone, cache=True)
            probe.save(folder / "probe")
            np.save(folder / "bank.npy", probe.embed(flowers / "train").features)
            Probe.fit(flowers / "train", backbone=backbone, precision="int8").save(folder / "int8")
        yield backbone, folder, test_photos(flowers)


def running(folder, way, photos):
    """A probe in one PRECISION or PRECISION:ENGINE, warmed up."""
    precision, _, engine = way.partition(":")
    os.environ["TAU_PROBE_ENGINE"] = engine
    saved = folder / ("int8" if precision == "int8" else "probe")
    Probe.load(saved, precision=precision, cache=True).warm_up()  # This keeps the graph.
    probe = Probe.load(saved, precision=precision).warm_up()
    probe.score(photos[:8])  # A batch opens another session than one image does.
    del os.environ["TAU_PROBE_ENGINE"]
    return probe


def prepare(arguments):
    """Fit the probes and build the graphs. Any other part does so too, if it must."""
    for _, folder, photos in fitted(arguments):
        for way in arguments.ways.split(","):
            running(folder, way, photos)


def throughput(arguments):
    """Steady state: the ways take turns. A ratio is to the usual script in the same turn."""
    for backbone, folder, photos in fitted(arguments):
        usual, bank = usual_script.load(backbone), torch.from_numpy(np.load(folder / "bank.npy"))
        some = [photos[n * len(photos) // arguments.photos] for n in range(arguments.photos)]

        def theirs(paths, size):
            return seconds(lambda: usual_script.score(*usual, paths, bank, size))

        theirs(some[:4], 4)
        sizes = (4, 8, 32) if usual_script.DEVICE.type == "cpu" else (32, 128, 256)
        best = min(sizes, key=lambda size: theirs(some[: max(32, len(some) // 3)], size))
        probes = {way: running(folder, way, photos) for way in arguments.ways.split(",")}
        turns = [
            [theirs(some, best), *(seconds(lambda: p.score(some)) for p in probes.values())]
            for _ in range(arguments.turns)
        ]
        baseline, *ours = len(some) / np.array(turns).T
        row(backbone, f"usual, batch {best}", np.median(baseline))
        for way, rates in zip(probes, ours, strict=True):
            ratios = np.percentile(rates / baseline, [50, 0, 100])
            row(backbone, way, np.median(rates), "over usual: median, least, most", *ratios)


def start_up(arguments):
    """Whole processes on 20 photos, in seconds, with the graph that an earlier job kept."""
    for backbone, folder, photos in fitted(arguments):
        pool = Path(backbone + "-photos")
        pool.mkdir()
        for photo in photos[:20]:
            (pool / photo.name).write_bytes(photo.read_bytes())
        running(folder, "auto", photos)
        script = Path(usual_script.__file__)
        usual = process(sys.executable, script, backbone, pool, folder / "bank.npy", 8)[0]
        times = []
        for engine in ("torch", ""):
            os.environ["TAU_PROBE_ENGINE"] = engine
            times.append(
                process(*COMMAND, "score", pool, "--probe", folder / "probe", "--no-cache")
            )
        load = f"import tau_probe; tau_probe.Probe.load({str(folder / 'probe')!r})"
        bare, loaded = (process(sys.executable, "-c", code)[0] for code in ("import torch", load))
        row(backbone, "usual", usual, "torch", times[0][0], "kept graph", times[1][0])
        row(backbone, "import torch", bare, "Probe.load", loaded)


def archive(arguments):
    """`score` on the photos as a folder and as a tar, in seconds. Each starts on an empty cache."""
    for backbone, folder, photos in fitted(arguments):
        pool = Path(backbone + "-photos")
        pool.mkdir()
        for number, photo in enumerate(photos):
            shutil.copy(photo, pool / f"{number}.jpg")
        times = []
        for images in (pool, shutil.make_archive(pool.name, "tar", pool)):
            with mock.patch.dict(os.environ, TAU_PROBE_CACHE=f"{Path(images).name}-cache"):
                times.append(process(*COMMAND, "score", images, "--probe", folder / "probe")[0])
        row(backbone, "folder", times[0], "tar", times[1])


def latency(arguments):
    """One image at a time, in milliseconds."""
    for backbone, folder, photos in fitted(arguments):
        for way in arguments.ways.split(","):
            probe = running(folder, way, photos)
            one, run = probe.embed(photos[0]), probe.encoder.runner()
            pixels = torch.zeros(1, *probe.info()["image_size"], 3, dtype=torch.uint8)
            steps = (lambda: run(pixels), lambda: probe.score_features(one))
            times = 1000 * np.array([[seconds(step) for step in steps] for _ in range(110)][10:])
            (network, scorer), slow = np.percentile(times, [50, 99], axis=0)
            row(
                *(backbone, way, "network p50, p99", network, slow[0]),
                *("scorer", scorer, slow[1], "% added", 100 * scorer / network),
            )


def agreement(arguments):
    """The test and novel photos in each way, against the first."""
    for backbone, folder, photos in fitted(arguments):
        novel, first = np.array(["ood" in photo.parts for photo in photos]), None
        for way in arguments.ways.split(","):
            found = running(folder, way, photos).score(photos)
            first = found if first is None else first
            gap = np.abs(found.score - first.score).max() / first.score[~novel].std()
            row(
                *(backbone, way, "AUROC", auroc(found.score[~novel], found.score[novel])),
                *("% the same is_ood", 100 * (found.is_ood == first.is_ood).mean()),
                f"largest gap {gap:.1g} standard deviations",
            )


def alike_images(arguments):
    """Good images of each inspection set, under a plain probe that was fitted in another way."""
    ways = (
        ("bf16", "bf16:torch", "fp32"),
        ("auto", "auto", "fp32"),
    )
    for backbone in arguments.backbones.split(","):
        for task in sorted(arguments.data.glob("inspect/*")):
            good = sorted(task.glob("test/good/*"))
            for precision, here, there in ways:
                os.environ["TAU_PROBE_ENGINE"] = here.partition(":")[2]
                probe = Probe.fit(task / "train/good", backbone=backbone, precision=precision)
                probe.save(Path("alike", "probe"))
                first = running(Path("alike"), here, good).score(good)
                second = running(Path("alike"), there, good).score(good)
                shift = (second.score - first.score).mean() / probe.detector.calibration.scores[
                    0
                ].std()
                row(
                    *(backbone, task.name, f"{precision}, in {probe.info()['precision']}", there),
                    f"{first.is_ood.sum()} and {second.is_ood.sum()} of {len(good)} flagged",
                    *("shift in standard deviations", float(shift)),
                )


def clip(arguments):
    """`clip-b32` against open_clip's own code, on 30 flower photos and their class names."""
    import open_clip

    photos = sorted((arguments.data / "flowers/test").glob("*/*.jpg"))[::5]
    names = sorted({photo.parent.name for photo in photos})
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    tokens = open_clip.get_tokenizer("ViT-B-32")([f"a photo of a {name}." for name in names])
    with torch.no_grad():
        theirs = model.eval().encode_image(torch.stack([transform(Image.open(p)) for p in photos]))
        labels = [
            names[i] for i in (theirs @ model.encode_text(tokens, normalize=True).T).argmax(1)
        ]
    probe = Probe.fit(classes=names, backbone="clip-b32", precision="fp32", resize="crop")
    ours = probe.embed(photos)
    same = np.mean(np.array(probe.score_features(ours).label) == labels)
    row(
        f"least cosine {torch.cosine_similarity(ours.features, theirs).min():.5f}",
        "% the same label",
        100 * same,
    )


def exports(arguments):
    """The largest gap on 10 photos, in standard deviations."""
    flowers = arguments.data / "flowers"
    photos = [np.asarray(Image.open(p)) for p in test_photos(flowers)[::30]]
    for backbone in arguments.backbones.split(","):
        for scorer in arguments.scorers.split(","):
            probe = Probe.fit(flowers / "train", backbone=backbone, scorer=scorer, cache=True)
            row(
                backbone,
                scorer,
                f"{export(probe, 'p.onnx', check=photos)['largest_difference']:.4f}",
            )


if __name__ == "__main__":
    # The command's allocator settings would speed up the usual script too, which has none.
    common.tune_process = lambda: None
    run_parts(
        __doc__,
        *(prepare, throughput, start_up, archive, latency),
        *(agreement, alike_images, clip, exports),
        backbones="resnet50,dinov2-small",
        ways="fp32,bf16,int8",
        photos=96,
        turns=5,
        probes="probes",
        scorers=",".join(name for name, kind in SCORERS.items() if not kind.locates),
    )
