"""What the student is shown in each step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from qcompiler.data import Dataset
from qcompiler.distributed.devices import World
from qcompiler.errors import ConfigError
from qcompiler.interpreter.batches import Batches, on_device
from qcompiler.training.augmentation import KINDS, Augmentation, are_images
from qcompiler.training.refinement.blocks import Run
from qcompiler.training.refinement.collage import Collage
from qcompiler.training_options import Refinement

_BATCH, _DESCENT_BATCH = 4, 16  # of each process. Descent must tell a slope from chance
_EXAMPLES = 32


class Lessons:
    def __init__(
        self, data: Dataset, settings: Refinement, seed: int, world: World, most_at_once: int, descends: bool
    ) -> None:
        examples = on_device(next(data.sample(_EXAMPLES).batches(_EXAMPLES)).feeds, world.device)
        self.size = settings.batch_size or (_DESCENT_BATCH if descends else _BATCH) * world.size
        self._batches, self._others = (Batches(data, self.size, own, world, most_at_once) for own in (seed, seed + 1))
        self._augmentation = augmentation_for(settings.augment, examples)
        self._collage = Collage(*examples.values()) if are_images(examples) and settings.augment is None else None
        self.per_epoch, self.vary = self._batches.per_epoch, bool(self._augmentation.kinds)

    def at(self, step: int) -> Iterator[Run]:
        others = self._others.at(step)
        for share in self._batches.at(step):
            feeds = self._augmentation(share.feeds, share.draws)
            if self._collage is not None:
                ((name, images),) = feeds.items()
                other = next(others, share).feeds[name]
                other = other if other.shape == images.shape else images
                feeds = {name: self._collage(images, other, share.draws[:, 3])}
            yield Run(feeds, feeds, share.weight, share.numbers)


def augmentation_for(kinds: tuple[str, ...] | None, feeds: Mapping[str, Any]) -> Augmentation:
    if kinds and not are_images(feeds):
        raise ConfigError('augment needs a model whose one input is images. Use augment = "none".')
    return Augmentation(KINDS * are_images(feeds) if kinds is None else kinds)
