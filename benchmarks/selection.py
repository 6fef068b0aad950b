"""Selection against scikit-activeml. One logistic regression judges every strategy's labels."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product

import numpy as np
from common import features, row, run_parts, seconds
from skactiveml import pool as peers
from skactiveml.classifier import SklearnClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from tau_probe import Embeddings, Probe, select
from tau_probe.active.accuracy import estimate_accuracy
from tau_probe.jobs.simulate import label_in_rounds

PEERS = {  # how to make it, and the name of its classifier argument
    "random": (peers.RandomSampling, None),
    "margin": (lambda **seed: peers.UncertaintySampling("margin_sampling", **seed), "clf"),
    "BADGE": (peers.Badge, "clf"),
    "TypiClust": (peers.TypiClust, None),
    "DropQuery": (peers.DropQuery, "clf"),
    "CLUE": (peers.Clue, "estimator"),
    "MaxHerding": (peers.MaxHerding, None),
}


def judge():
    return LogisticRegression(C=100, max_iter=300)


def peer_rounds(name, pool, budget, rounds, seed):
    make, argument = PEERS[name]
    x, truth = normalize(pool.features.numpy()), np.unique(pool.labels, return_inverse=True)[1]
    y, strategy = np.full(len(x), np.nan), make(random_state=seed)
    classifier = SklearnClassifier(judge(), classes=np.unique(truth), random_state=seed)
    for _ in range(rounds):
        asked = strategy.query(
            x, y, batch_size=budget, **({argument: classifier} if argument else {})
        )
        y[asked] = truth[asked]
        yield pool[~np.isnan(y)]


def drawn(arguments, name, backbone, seed, share=0.7):
    """A pool and a test set. cifar and flowers have their own; the others are split by the seed."""
    random = np.random.default_rng(seed)
    if name in ("cifar", "flowers"):
        pool, test = (
            features(arguments.data / name / part, backbone) for part in ("train", "test")
        )
        return pool[random.permutation(len(pool))[: round(0.8 * len(pool))]], test
    whole = features(arguments.data / "classes" / name, backbone)
    order, cut = random.permutation(len(whole)), round(share * len(whole))
    return whole[order[:cut]], whole[order[cut:]]


def curves(arguments, budget, rounds, tail=1):
    """Mean test accuracy over the rounds, from no label."""
    names = ["auto", *arguments.peers.split(",")]
    row("backbone", "set", *names)
    for backbone in arguments.backbones.split(","):
        means = []
        for data in arguments.sets.split(","):
            accuracy = {name: [] for name in names}
            for seed in range(arguments.seeds):
                pool, test = drawn(arguments, data, backbone, seed)
                random = np.random.default_rng(seed)
                kinds, classes = np.unique(pool.labels, return_inverse=True)
                steep = random.permutation(len(kinds))[classes] / (len(kinds) - 1)
                pool = pool[random.random(len(pool)) < tail**-steep]
                for name in names:
                    if name == "auto":
                        steps = (
                            s.labelled for s in label_in_rounds(pool, name, budget, rounds, seed)
                        )
                    else:
                        steps = peer_rounds(name, pool, budget, rounds, seed)
                    for labelled in steps:
                        model = judge().fit(normalize(labelled.features), labelled.labels)
                        accuracy[name].append(model.score(normalize(test.features), test.labels))
            means.append([100 * np.mean(values) for values in accuracy.values()])
            row(backbone, data, *means[-1])
        row(backbone, "mean", *np.mean(means, 0))


def cold_start(arguments):
    curves(arguments, 20, 5)


def long_tail(arguments):
    curves(arguments, 20, 5, tail=10)


def larger_budget(arguments):
    curves(arguments, 50, 6)


def junk(arguments):
    """Three rounds of 30 from a pool that is a third SVHN. Each seed leaves another class out."""
    row("backbone", "set", "class left out: its labels, junk labels")
    for backbone in arguments.backbones.split(","):
        svhn = features(arguments.data / "cifar/ood/svhn", backbone)
        for data in arguments.sets.split(","):
            results = []
            for seed in range(arguments.seeds):
                labelled, pool = drawn(arguments, data, backbone, seed, share=0.35)
                absent = np.random.default_rng(0).permutation(np.unique(pool.labels))[seed]
                labelled = labelled[np.array(labelled.labels) != absent][: arguments.labels]
                strays = svhn[: len(pool) // 2]
                pool = Embeddings.concatenate([pool, strays.labelled(["_junk"] * len(strays))])
                for _ in range(3):
                    probe = Probe.fit_features(labelled, scorer=arguments.scorer)
                    picks = select(pool, 30, probe=probe, seed=seed).picks
                    labelled = Embeddings.concatenate([labelled, pool[[p.index for p in picks]]])
                counts = Counter(labelled.labels)
                results.append(f"{absent}: {counts[absent]}, {counts['_junk']}")
            row(backbone, data, *results)


def stopping(arguments):
    """The estimate less the test accuracy, in points, with a fifth of each round random."""
    ways = ("page", "fit", "all picks")
    row("backbone", "labels", *(f"{way}: bias, mean error, interval holds it" for way in ways))
    for backbone in arguments.backbones.split(","):
        found = defaultdict(list)
        for data, seed in product(arguments.sets.split(","), range(arguments.seeds)):
            pool, test = drawn(arguments, data, backbone, seed)
            rows, picked, probe = [], [], None
            while len(rows) < 200:
                picks = select(pool, 20, probe=probe, random_share=0.2, seed=len(rows)).picks
                rows, picked = rows + [p.index for p in picks], picked + [p.picked for p in picks]
                labelled = replace(pool[rows], picked=picked)
                probe = Probe.fit_features(labelled, keep_strays=True)
                if len(rows) in (40, 100, 200):
                    truth = np.mean(np.array(probe.score_features(test).label) == test.labels)
                    rest = pool[np.setdiff1d(np.arange(len(pool)), rows)]
                    unfair = replace(labelled, picked=["auto"] * len(rows))
                    given = ((labelled, rest), (labelled, None), (unfair, None))
                    estimates = [estimate_accuracy(*each, curve=False) for each in given]
                    found[len(rows)].append(
                        [(e.value - truth, e.low <= truth <= e.high) for e in estimates]
                    )
        for count, results in found.items():
            cells = (
                f"{100 * off.mean():+.1f}, {100 * abs(off).mean():.1f}, {held.mean():.0%}"
                for off, held in np.transpose(results, (1, 2, 0))
            )
            row(backbone, count, *cells)


def speed(arguments):
    """100 of 10,000: cifar's features ten times over, with noise."""
    real = np.tile(features(arguments.data / "cifar/train", "dinov2-small").features, (10, 1))
    x = (real + np.random.default_rng(0).normal(0, real.std() / 2, real.shape)).astype(np.float32)
    ours = seconds(lambda: select(Embeddings(x), 100))
    theirs = seconds(lambda: peers.MaxHerding().query(x, np.full(len(x), np.nan), batch_size=100))
    row("auto, s", "MaxHerding, s", "ratio")
    row(ours, theirs, theirs / ours)


def query_cost(arguments):
    """`select` on 500 images with resnet18, uncached. The faster of two turns each."""
    train = arguments.data / "cifar/train"
    Probe.fit(train, backbone="resnet18", cache=True).save("probe")
    probe, pool = Probe.load("probe"), sorted(arguments.data.glob("cifar/pool/*/*"))[::10]
    probe.score(pool[:16])
    times = {name: [] for name in ("entropy", "featuresim", "fre")}
    for name in [*times] * 2:
        times[name].append(seconds(lambda name=name: select(pool, 50, probe=probe, strategy=name)))
    for name, each in times.items():
        row(name, min(each), min(each) / min(times["entropy"]))


if __name__ == "__main__":
    parts = (cold_start, long_tail, larger_budget, junk, stopping, speed, query_cost)
    options = {"backbones": "dinov2-small,resnet50", "sets": "cifar,blood_cells,trash"}
    run_parts(__doc__, *parts, seeds=3, labels=300, scorer="auto", peers=",".join(PEERS), **options)
