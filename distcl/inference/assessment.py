"""A model's answers for labelled images, and the figures that follow from them."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distcl.common.calibration import calibration_error
from distcl.data.formats import Request
from distcl.data.images import Pictures
from distcl.data.listing import describe
from distcl.data.sources import open_source
from distcl.inference.prediction import Prediction
from distcl.settings import DataConfig
from distcl.settings.config import Config, locate
from distcl.settings.objects import source_of

log = logging.getLogger(__name__)


def read_labelled(data: object, run: Config, classes: Collection[str], keys: Mapping[str, str]) -> Pictures:
    """The data's test split, or all of it if it has none."""
    place, given = source_of(data)
    config = DataConfig.model_validate(run.data.model_dump() | {"layout": ""} | dict(keys) | {"source": locate(place)})
    source = open_source(Request(config, set(classes), for_training=False, by_domain=run.scenario.uses_domains), given)
    pictures = source.splits["test" if "test" in source.splits else "train"]
    others = sum(map(len, source.splits.values())) - len(pictures)
    log.info("layout: %s", source.layout)
    log.info("left out: %s", describe(source.left_out + Counter({"images outside the test split": others})))
    return pictures


@dataclass(frozen=True)
class Assessment:
    classes: list[str]
    """Those that the model knows, in the task in question if there is one."""
    pictures: Pictures
    predictions: list[Prediction]

    def figures(self, earlier: "Assessment | None" = None) -> dict[str, Any]:
        """Accuracies are of the most probable class, and cover the classes that the model knows."""
        known = self._rows_of(self.classes)
        confidences = np.array([self.predictions[row].confidence for row in known])
        unknown = sorted(set(self.pictures.names) - set(self.classes))
        pairs = Counter((self.pictures.names[row], self._guess(row)) for row in self.wrong_rows())
        figures = {
            "accuracy": self._accuracy(known),
            "images": len(known),
            "mean_confidence": float(confidences.mean()) if known else None,
            "calibration_error": calibration_error(confidences, self._right(known)) if known else None,
            "rejected": self._rejected(known),
            "per_class": {
                name: {"accuracy": self._accuracy(rows), "images": len(rows)}
                for name in self.classes
                if (rows := self.pictures.rows_of(name))
            },
            "confused": [{"class": true, "label": label, "images": n} for (true, label), n in pairs.most_common()],
            "unknown_classes": {name: self._unknown(self.pictures.rows_of(name)) for name in unknown},
            "novelty_auroc": self._auroc(known, self._rows_of(unknown)),
        }
        return figures | {"against": self._against(earlier)} if earlier else figures

    def wrong_rows(self) -> list[int]:
        """Among the known classes: the most frequent confusion first and, within one, the most confident."""
        names = self.pictures.names
        pairs = {row: (names[row], self._guess(row)) for row in self._rows_of(self.classes)}
        wrong = [row for row, (true, label) in pairs.items() if true != label]
        counts = Counter(pairs[row] for row in wrong)
        return sorted(wrong, key=lambda row: (-counts[pairs[row]], pairs[row], -self.predictions[row].confidence))

    def _against(self, earlier: "Assessment") -> dict[str, Any]:
        """On the classes that both models know."""
        known = set(self.classes)
        common = [name for name in earlier.classes if name in known and self.pictures.rows_of(name)]

        def both(rows: list[int]) -> dict[str, float | None]:
            return {"before": earlier._accuracy(rows), "after": self._accuracy(rows), "images": len(rows)}

        return both(self._rows_of(common)) | {"per_class": {name: both(self.pictures.rows_of(name)) for name in common}}

    def _unknown(self, rows: list[int]) -> dict[str, Any]:
        ((label, _),) = Counter(map(self._guess, rows)).most_common(1)
        return {"images": len(rows), "taken_for": label, "rejected": self._rejected(rows)}

    def _auroc(self, known: list[int], strangers: list[int]) -> float | None:
        if not (known and strangers) or self.predictions[0].novelty is None:
            return None
        from sklearn.metrics import roc_auc_score

        novelties = [self.predictions[row].novelty for row in known + strangers]
        return float(roc_auc_score([0] * len(known) + [1] * len(strangers), novelties))

    def _rejected(self, rows: list[int]) -> float | None:
        if not rows or self.predictions[0].novelty is None:
            return None
        return sum(not self.predictions[row].label for row in rows) / len(rows)

    def _accuracy(self, rows: list[int]) -> float | None:
        return float(self._right(rows).mean()) if rows else None

    def _right(self, rows: list[int]) -> np.ndarray:
        return np.array([self._guess(row) == self.pictures.names[row] for row in rows])

    def _guess(self, row: int) -> str:
        return self.predictions[row].top[0][0]

    def _rows_of(self, names: list[str]) -> list[int]:
        return [row for name in names for row in self.pictures.rows_of(name)]
