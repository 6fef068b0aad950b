"""`tau-probe serve` on loopback. Run `speed` and `memory` on an idle machine.

`--probes DIR`, an absolute path, keeps the fitted probes, so that a later run only measures.
"""

import json
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice, takewhile
from pathlib import Path

import httpx
import numpy as np
from common import COMMAND, row, run_parts, seconds
from service_client import request, running, wait_for

from tau_probe import DriftMonitor, Probe, diagnose, score_pool
from tau_probe.serve.service.kept_folder import KeptFolder
from tau_probe.serve.service.settings import ServiceSettings
from tau_probe.serve.service.traffic_drift import FALSE_ALARM

CLIENTS = 16
SMALL = {"resnet50": 64, "dinov2-small": 56}  # image sizes for `memory`
DEFAULTS = ServiceSettings()
WINDOW = DEFAULTS.drift_window
PEERS = [sys.executable, Path(__file__).resolve().with_name("service_peers.py")]


def header(*cells):
    row(*cells)
    print("|" + "---|" * len(cells))


def shuffled(*folders):
    found = sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [found[n] for n in np.random.default_rng(0).permutation(len(found))]


def photos_of(arguments):
    return shuffled(arguments.data / "flowers/test", arguments.data / "flowers/ood")


def fitted(arguments, small=False):
    """Each backbone and its probe of the flowers, whose graph is in the cache."""
    for backbone in arguments.backbones.split(","):
        size = SMALL.get(backbone, 64) if small else None
        folder = Path(arguments.probes, f"{backbone}-{size or 'full'}")
        if not folder.exists():
            train = arguments.data / "flowers/train"
            Probe.fit(train, backbone=backbone, image_size=size, cache=True).save(folder)
        Probe.load(folder, cache=True).encoder.build_graph()
        yield backbone, folder


def served(folder, *options):
    return running(*COMMAND, "serve", "--probe", folder, *options, "--port")


def prepare(arguments):
    """Fit the probes and build the graphs. Any other part does so too, if it must."""
    for small in (False, True):
        list(fitted(arguments, small))


def speed(arguments):
    """Throughput in turns, then a lone client, then ten times the load that it can serve."""
    photos, columns = photos_of(arguments)[: arguments.photos], {}
    Path("pool").mkdir()
    for photo in photos:
        shutil.copy(photo, "pool")
    bodies = [photo.read_bytes() for photo in photos]
    for backbone, folder in fitted(arguments):
        probe = Probe.load(folder).warm_up()
        probe.score(bodies[:8])
        with ExitStack() as stack:
            commands = {
                "serve": served(folder),
                "a plain FastAPI wrapper": running(*PEERS, "plain", folder),
                "LitServe": running(*PEERS, "litserve", folder),
            }
            servers = {}
            for name, command in commands.items():
                messages = [request(body, form=name == "LitServe") for body in bodies]
                server = stack.enter_context(command)
                server.send(messages[:CLIENTS], CLIENTS)
                server.pause()
                servers[name] = server, messages
            found, capacity = throughput(probe, servers, arguments.turns)
            server, messages = servers["serve"]
            with server.resumed():
                found |= lone_client(probe, server, bodies[: arguments.lone])
                found |= overload(server, messages, capacity, arguments.flood)
        columns[backbone] = found
    header("", *columns)
    for name in found:
        row(name, *(each[name] for each in columns.values()))


def throughput(probe, servers, turns):
    rates, cpu = {name: [] for name in ("`score`", *servers)}, Counter()
    count = len(servers["serve"][1])
    for _ in range(turns):
        before = time.process_time()
        rates["`score`"].append(count / seconds(lambda: score_pool(probe, "pool", "scores.csv")))
        cpu["`score`"] += time.process_time() - before
        for name, (server, messages) in servers.items():
            with server.resumed():
                before, started = server.cpu_seconds(), time.perf_counter()
                replies = server.send(messages, CLIENTS)
                rates[name].append(count / (time.perf_counter() - started))
                cpu[name] += server.cpu_seconds() - before
            assert {status for status, _, _ in replies} == {200}, name
    found = {}
    for name, each in rates.items():
        shares = np.percentile(100 * np.divide(each, rates["`score`"]), [50, 0, 100])
        share = ": {:.0f}% ({:.0f} to {:.0f})".format(*shares) if name in servers else ""
        found[f"{name}, images a second"] = f"{np.median(each):.1f}{share}"
    for name in rates:
        found[f"{name}, CPU ms an image"] = f"{1000 * cpu[name] / count / turns:.0f}"
    return found, np.median(rates["serve"])


def lone_client(probe, server, bodies):
    pairs = [
        (seconds(lambda: probe.score(body)), server.send([request(body)])[0][2]) for body in bodies
    ]
    direct, through = 1000 * np.median(pairs, axis=0)
    return {
        "a warm `Probe.score`, median ms": f"{direct:.1f}",
        "one client, median ms": f"{through:.1f} ({through - direct:+.1f})",
    }


def overload(server, messages, capacity, duration):
    flood, started = list(islice(cycle(messages), round(10 * capacity * duration))), time.time()
    replies = server.flood(flood, 10 * capacity)
    took, statuses = time.time() - started, Counter(status for status, _, _ in replies)
    refusals = [1000 * wait for status, _, wait in replies if status == 503] or [np.nan]
    after = server.send(messages[:10])
    return {
        "overload: answered, refused, other": f"{statuses[200]}, {statuses[503]}, "
        f"{len(replies) - statuses[200] - statuses[503]}",
        "overload: answers a second": f"{statuses[200] / took:.1f}",
        "overload: a refusal, ms at p50, p99": "{:.1f}, {:.1f}".format(
            *np.percentile(refusals, [50, 99])
        ),
        "overload: seconds to empty the queue": f"{took - duration:.1f}",
        "afterwards: answered of 10, median ms": f"{sum(each[0] == 200 for each in after)}, "
        f"{1000 * np.median([each[2] for each in after]):.1f}",
    }


def memory(arguments):
    """Resident MB after each fifth of the requests. Each names a new stream, and some are kept."""
    bodies, step = [photo.read_bytes() for photo in photos_of(arguments)], arguments.requests // 5
    header("", "ready", *(f"{step * part:,}" for part in range(1, 6)))
    for backbone, folder in fitted(arguments, small=True):
        messages = (request(body, f"/score?stream={n}") for n, body in enumerate(cycle(bodies)))
        with served(folder, "--keep-flagged", f"kept-{backbone}") as server:
            sizes = [server.megabytes()]
            for _ in range(5):
                assert {reply[0] for reply in server.send(islice(messages, step), CLIENTS)} == {200}
                sizes.append(server.megabytes())
        row(f"{backbone}, {SMALL.get(backbone, 64)} px", *map(round, sizes))


def answers(arguments):
    """Replies to 16 clients, against the table that the command `score` writes."""
    photos = photos_of(arguments)[: arguments.photos]
    rules = ["--coverage", "0.9", "--max-error", "0.05"]
    exact = ("p_value", "is_ood", "label", "abstain", "prediction_set", "nearest_known")
    header("", "images", "with a cell that differs", "largest difference: score", "confidence")
    for backbone, folder in fitted(arguments):
        score = [*COMMAND, "score", *photos, "--probe", folder, "--out", "s.jsonl", *rules]
        subprocess.run(score, check=True, capture_output=True)
        table = [json.loads(line) for line in Path("s.jsonl").read_text().splitlines()]
        with served(folder, *rules) as server:
            pairs = list(zip(server.answers(photos, CLIENTS), table, strict=True))
        for reply, line in pairs:
            line["prediction_set"] = json.loads(line["prediction_set"])
            line["nearest_known"] = Path(line["nearest_known"]).resolve()
            reply["nearest_known"] = (folder.parent / reply["nearest_known"]).resolve()
        differing = sum(any(a[name] != b[name] for name in exact) for a, b in pairs)
        gaps = [max(abs(a[name] - b[name]) for a, b in pairs) for name in ("score", "confidence")]
        row(backbone, len(pairs), differing, *(f"{gap:.1e}" for gap in gaps))


def swaps(arguments):
    """20 saves over the probe, while 16 clients send. The last also changes the backbone."""
    messages = [request(photo.read_bytes()) for photo in photos_of(arguments)]
    folders = dict(fitted(arguments))
    header("", "swaps", "requests", "failed", "fingerprints in replies")
    for backbone, folder in folders.items():
        other = next((each for each in folders.values() if each != folder), folder)
        Probe.load(folder).save(backbone)
        done, swapped = threading.Event(), 0
        with served(backbone) as server, ThreadPoolExecutor(1) as pool:
            endless = takewhile(lambda _: not done.is_set(), cycle(messages))
            load = pool.submit(server.send, endless, CLIENTS)
            try:
                for number in range(20):
                    source = other if number == 19 else folder
                    Probe.load(source, alpha=0.06 + number / 1000).save(backbone)
                    saved = json.loads(Path(backbone, "probe.json").read_text())["checksum"]
                    wait_for(lambda: saved.startswith(server.get("/health")["fingerprint"]))
                    swapped += 1
                time.sleep(2)
            finally:
                done.set()
            replies = load.result()
        seen = {json.loads(body).get("fingerprint") for _, body, _ in replies}
        row(backbone, swapped, len(replies), sum(reply[0] != 200 for reply in replies), len(seen))


def office_probe(arguments, backbone):
    """A probe of half of the catalogue, the other half, and the webcam's images."""
    catalogue = shuffled(arguments.data / "shift/office/catalogue")
    labels = [path.parent.name for path in catalogue[::2]]
    probe = Probe.fit(catalogue[::2], labels, backbone=backbone, cache=True)
    return probe, catalogue[1::2], shuffled(arguments.data / "shift/office/webcam")


def drift(arguments):
    """100 catalogue images, 100 from the webcam, and a window of others from the catalogue."""

    def there_and_back(known, webcam):
        return [*known[:100], *webcam[:100], *known[100 : 100 + WINDOW]]

    def timing(alarms):
        raised = np.flatnonzero(alarms[100:])
        assert len(raised), "The alarm never rose."
        return sum(alarms[:100]), raised[0] + 1, raised[-1] + 2 - 100

    header("", "", "alarms before", "rises at webcam image", "clear from catalogue image")
    for backbone in arguments.backbones.split(","):
        probe, known, webcam = office_probe(arguments, backbone)
        probe.save(backbone)
        with served(backbone) as server:
            replies = server.answers(there_and_back(known, webcam))
        row(backbone, "served", *timing([reply["drift"] for reply in replies]))
        p_values = [probe.score(each).p_value for each in (known, webcam)]
        found = []
        for seed in range(100):
            monitor, random = probe.monitor(FALSE_ALARM, WINDOW), np.random.default_rng(seed)
            stream = there_and_back(*map(random.permutation, p_values))
            found.append(timing([monitor.update(value) for value in stream]))
        spans = (f"{min(each)} to {max(each)}" for each in zip(*found, strict=True))
        row(backbone, "100 other orders", *spans)


def cifar_probe(arguments, backbone):
    return Probe.fit(arguments.data / "cifar/train", backbone=backbone, cache=True)


def false_alarms(arguments):
    """How many windows hold an alarm, in 100,000 p-values of ordinary images."""

    def windows_with_alarm(monitor, p_values):
        return np.reshape([monitor.update(p) for p in p_values], (-1, WINDOW)).any(1).sum()

    random, total = np.random.default_rng(0), 100_000
    header("p-values", "windows", "with an alarm", "allowed")
    allowed = round(FALSE_ALARM * total / WINDOW)
    for backbone in arguments.backbones.split(","):
        probe = cifar_probe(arguments, backbone)
        stream = random.choice(probe.score(arguments.data / "cifar/test").p_value, total)
        alarms = windows_with_alarm(probe.monitor(FALSE_ALARM, WINDOW), stream)
        row(
            f"{backbone}, drawn from CIFAR-10's 1,000 test images", total // WINDOW, alarms, allowed
        )
    for size in (50, 300):
        alarms = 0
        for _ in range(20):
            higher = size - np.sort(random.random(size)).searchsorted(random.random(total // 20))
            monitor = DriftMonitor(size, FALSE_ALARM, WINDOW)
            alarms += windows_with_alarm(monitor, (1 + higher) / (size + 1))
        row(f"simulated, 20 calibration sets of {size}", total // WINDOW, alarms, allowed)


def kept(arguments):
    """`diagnose` on a kept folder: the sizes of its groups, with the files' names and without."""
    data = arguments.data
    header("", "traffic", "kept", "shift", "new groups", "under other names", "in all the traffic")
    for backbone in arguments.backbones.split(","):
        cifar, (office, _, webcam) = (
            cifar_probe(arguments, backbone),
            office_probe(arguments, backbone),
        )
        known, svhn = shuffled(data / "cifar/test"), shuffled(data / "cifar/ood/svhn")[:50]
        cases = {
            "1,000 CIFAR-10": (cifar, known),
            "the same and 50 SVHN": (cifar, known + svhn),
            "295 from the webcam": (office, webcam),
        }
        for number, (name, (probe, traffic)) in enumerate(cases.items()):
            folder = Path(f"{backbone}-{number}")
            keeper = KeptFolder(folder, DEFAULTS.keep_share, DEFAULTS.keep_megabytes)
            for path, is_flagged in zip(traffic, probe.score(traffic).is_ood, strict=True):
                if write := keeper.offer(path.read_bytes(), is_flagged):
                    write.result()
            nameless = [path.read_bytes() for path in sorted(folder.iterdir())]
            found = [diagnose(probe, pool) for pool in (folder, nameless, traffic)]
            sizes = [
                [g.size for g in each.groups if g.verdict == "new" and not g.doubtful] or "none"
                for each in found
            ]
            row(backbone, name, len(nameless), found[0].shifted, *sizes)


def loop(arguments):
    """The tutorial's commands. `--names` answers the labelling page's first groups."""
    flowers = arguments.data / "flowers"
    novel, known = shuffled(flowers / "ood"), shuffled(flowers / "test")
    for name, photos in {"pool": known + novel[:100], "other": novel[100:]}.items():
        Path(name).mkdir()
        for photo in photos:
            shutil.copy(photo, name)
    for name in ("train", "test"):
        shutil.copytree(flowers / name, name)

    def run(line):
        print(f"$ tau-probe {line}", flush=True)
        subprocess.run([*COMMAND, *line.split()], check=True)

    run("fit train --bundle")
    run("score pool --report report.html")
    run("eval --id test --ood other --max-error 0.05")
    other = sorted(Path("other").iterdir())
    with running(*COMMAND, "serve", "--keep-flagged", "kept", "--port") as server:
        print(json.dumps(server.answers(sorted(Path("pool").iterdir()))[0]))
        print(json.dumps(before := server.get("/health")))
        run("diagnose kept --report diagnosis.html")
        label_groups(arguments.names.split(","))
        run("update labels.csv")
        wait_for(lambda: server.get("/health")["fingerprint"] != before["fingerprint"])
        replies = server.answers(other, CLIENTS)
    print(json.dumps(next((r for r in replies if not r["is_ood"]), None)))
    print("Unseen photos, by label and flag:", Counter((r["label"], r["is_ood"]) for r in replies))


def label_groups(names):
    words = [*COMMAND, "label", "kept", "--review", "diagnosis.csv", "--no-open"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().strip(), trust_env=False) as page:
                for name in names:
                    group = page.get("state").json()["question"]
                    answer = {"image": group["image"], "label": name, "others": group["members"]}
                    page.post("answer", json=answer).raise_for_status()
        finally:
            process.terminate()


if __name__ == "__main__":
    parts = (prepare, speed, memory, answers, swaps, drift, false_alarms, kept, loop)
    sizes = {"photos": 128, "turns": 9, "lone": 128, "flood": 6.0, "requests": 10_000}
    run_parts(
        __doc__,
        *parts,
        backbones="resnet50,dinov2-small",
        probes="probes",
        names="dandelion,tulips",
        **sizes,
    )
