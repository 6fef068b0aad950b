"""Guarding a fine-tuned classifier, against MAPIE; and updating a probe."""

from pathlib import Path

import numpy as np
import timm
import torch
from common import auroc, features, row, run_parts
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

from tau_probe import Detector, Preprocessing, Probe
from tau_probe.core import metrics
from tau_probe.runtime.settings import Runtime

SETS = ("blood_cells", "trash")
SIDE, TRAINED_A_CLASS, EPOCHS, SPLITS = 128, 35, 10, 20
MAX_ERRORS = (0.02, 0.05, 0.1, 0.2)


def fine_tuned(paths, targets, pixels):
    torch.manual_seed(0)
    model = timm.create_model(
        "resnet18.a1_in1k", pretrained=True, num_classes=int(targets.max()) + 1
    )
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(paths)).split(35)]
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1.5e-3, total_steps=len(batches))
    has_bf16 = Runtime("cpu").resolved_precision() == "bf16"  # Emulating it is very slow.
    for step, rows in enumerate(batches):
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16):
            logits = model(
                pixels[rows].rot90(step, (2, 3)).contiguous(memory_format=torch.channels_last)
            )
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.float(), targets[rows]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


class Softmax(ClassifierMixin, BaseEstimator):
    """The model as MAPIE takes it: its inputs here are its logits."""

    def fit(self, logits, targets=None):
        self.classes_ = np.arange(logits.shape[1])
        return self

    def predict_proba(self, logits):
        return torch.tensor(logits).double().softmax(1).numpy()

    def predict(self, logits):
        return logits.argmax(1)


def mapie_sets(logits, targets, held, test):
    for score, last in (
        ("lac", True),
        ("aps", "randomized"),
        ("raps", "randomized"),
        ("top_k", True),
    ):
        model = SplitConformalClassifier(Softmax().fit(logits), 0.9, score, random_state=0)
        model.conformalize(logits[held], targets[held])
        sets = model.predict_set(
            logits[test], conformity_score_params={"include_last_label": last}
        )[1][..., 0]
        yield score, (sets[np.arange(len(test)), targets[test]].mean(), sets.sum(1).mean())


def ece_by_chance(probabilities):
    """With labels drawn from the probabilities, only the sample's size makes an error."""
    drawn = torch.multinomial(torch.tensor(probabilities), 20, replacement=True).T.numpy()
    return np.mean([metrics.classification(probabilities, labels)["ece"] for labels in drawn])


def own_model(arguments):
    """The images that a resnet18 was not tuned on are split 20 times: half calibrate, half test."""
    preprocessing = Preprocessing(SIDE, SIDE, "squash")
    for name in SETS:
        paths = np.array(sorted(map(str, arguments.data.glob(f"classes/{name}/*/*"))))
        targets = np.unique([path.split("/")[-2] for path in paths], return_inverse=True)[1]
        trained = np.arange(len(paths)) % 100 < TRAINED_A_CLASS
        pixels = torch.from_numpy(
            np.stack([preprocessing.pixels(Path(p).read_bytes()) for p in paths])
        )
        pixels = (
            (pixels / 255 - torch.tensor(preprocessing.mean)) / torch.tensor(preprocessing.std)
        ).permute(0, 3, 1, 2)
        model = fine_tuned(paths[trained], torch.tensor(targets[trained]), pixels[trained])
        options = {"backbone": model, "preprocessing": preprocessing, "precision": "fp32"}
        labels = [path.split("/")[-2] for path in paths]
        probe = Probe.fit(paths[trained], np.array(labels)[trained], classifier="model", **options)
        rest = probe.embed(paths[~trained]).labelled(np.array(labels)[~trained])
        with torch.no_grad():
            logits, truth = model(pixels[~trained]).numpy(), targets[~trained]
        found = probe.score_features(rest)
        same = np.mean(found.label == np.unique(labels)[logits.argmax(1)])
        row(
            name,
            "accuracy %",
            100 * np.mean(logits.argmax(1) == truth),
            "label is the model's, %",
            100 * same,
        )
        sets, eces, flagged, held_errors = {}, [], [], {limit: [] for limit in MAX_ERRORS}
        pooled = []
        for seed in range(SPLITS):
            held, test = np.array_split(np.random.default_rng(seed).permutation(len(rest)), 2)
            found = probe.calibrate(rest[held]).score_features(rest[test])
            pooled.append((found.probabilities, truth[test]))
            eces.append(metrics.classification(*pooled[-1])["ece"])
            flagged.append(found.is_ood.mean())
            ours = (
                found.in_set[np.arange(len(test)), truth[test]].mean(),
                found.in_set.sum(1).mean(),
            )
            for method, pair in [("ours", ours), *mapie_sets(logits, truth, held, test)]:
                sets.setdefault(method, []).append(pair)
            for limit, results in held_errors.items():
                accepted = ~probe.detector.decide(max_error=limit).score(rest[test]).abstain
                wrong = (logits.argmax(1) != truth)[test][accepted]
                results.append((wrong.sum() <= limit * len(wrong), accepted.mean()))
        together = metrics.classification(*map(np.concatenate, zip(*pooled, strict=True)))["ece"]
        floor = np.mean([ece_by_chance(probabilities) for probabilities, _ in pooled])
        row(name, "ECE % of a split if the probabilities were exactly right", 100 * floor)
        own = metrics.classification(Softmax().predict_proba(logits), truth)["ece"]
        row(
            name,
            "ECE %: a split",
            100 * np.mean(eces),
            "all splits' images",
            100 * together,
            "the model's own",
            100 * own,
        )
        row(name, "% flagged", 100 * np.mean(flagged))
        for method, pairs in sets.items():
            coverage, size = np.mean(pairs, axis=0)
            row(name, method, "coverage %", 100 * coverage, "set size", f"{size:.3f}")
        for limit, results in held_errors.items():
            holds, accepted = np.sum(results, axis=0)
            row(
                name,
                f"max error {limit}",
                f"holds in {holds:.0f} of {SPLITS}",
                "accepted %",
                100 * accepted / SPLITS,
            )


def updating(arguments):
    """60 images a class. The last class is junk, or unfamiliar; the one before it comes later."""
    row(
        "case",
        "AUROC: fresh fit",
        "updated",
        "% of junk missed: before",
        "after 20",
        "% false alarms",
    )
    for backbone in arguments.backbones.split(","):
        for name in SETS:
            images = features(arguments.data / "classes" / name, backbone)
            labels, fitted = np.array(images.labels), np.arange(len(images)) % 100 < 60
            found = []
            for seed in range(arguments.seeds):
                *_, later, junk = np.roll(np.unique(labels), 2 * seed)
                known, new = images[~fitted & (labels != junk)], images[labels == junk]
                Probe.fit_features(images[fitted & ~np.isin(labels, [later, junk])]).save("probe")
                updated = Probe.load("probe").update(images[fitted & (labels == later)]).detector
                fresh = Detector().fit(images[fitted & (labels != junk)])
                figures = [
                    auroc(d.score(known).score, d.score(new).score) for d in (fresh, updated)
                ]
                figures.append(100 - 100 * updated.score(new[20:]).is_ood.mean())
                updated.update(new[:20].labelled(["_junk"] * 20))
                figures.append(100 - 100 * updated.score(new[20:]).is_ood.mean())
                found.append([*figures, 100 * updated.score(known).is_ood.mean()])
            row(f"{backbone}, {name}", *np.mean(found, axis=0))


if __name__ == "__main__":
    run_parts(__doc__, own_model, updating, backbones="resnet50,dinov2-small", seeds=3)
