"""Images that the decoder attends to, and that take only their placeholder's position in the prompt.

From its placeholder on, the text sees an image, together with those whose placeholders come right before, until the
next one. The text before the first placeholder sees all images, with their padding. Those are transformers' rules.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from nspeed.runtime.attachments import Attachment, Attachments
from nspeed.runtime.kv_cache import CachedSequence
from nspeed.runtime.variants import Look


@dataclass(frozen=True)
class Attended(Attachments):
    images: Sequence[tuple[Attachment, int]] = ()  # Each with its placeholder's position.
    looks: Sequence[tuple[int, Look]] = ()  # Each from a position on. Only the result of `opened` has them.

    @contextmanager
    def opened(self) -> Iterator[Attachments]:
        variant = self.engine.variant(self.decoder or "")
        assert variant.sources
        looks: list[tuple[int, Look]] = []
        with ExitStack() as stack:
            for image, position in self.images:
                if not looks or position != looks[-1][0] + 1:
                    source = CachedSequence(variant.sources)
                    stack.callback(source.release)
                variant.store(source, image.rows[: image.prepared.count - image.prepared.padding])
                looks.append((position, Look(source, source.length, True)))
            if looks[0][0]:
                # The order of keys does not matter, so the first source grows into the one with everything.
                everything = looks[0][1].source
                for (image, _), (_, look) in zip(self.images, looks, strict=True):
                    stored = image.prepared.count - image.prepared.padding if look.source is everything else 0
                    variant.store(everything, image.rows[stored:])
                looks.insert(0, (0, Look(everything, everything.length, False)))
            yield replace(self, looks=looks)

    def look(self, position: int) -> Look:
        return next(look for start, look in reversed(self.looks) if start <= position)

    def step_end(self, start: int, stop: int) -> int:
        return min([stop, *(first for first, _ in self.looks if first > start)])

    def without(self, start: int, stop: int) -> Attachments:
        """An image stays in sight after its placeholder is cut out."""
        looks = [(at if at < start else max(start, at - (stop - start)), look) for at, look in self.looks]
        return replace(self, looks=looks)

    def _identity(self) -> bytes:
        return super()._identity() + b"".join(b"%d %b" % (at, image.prepared.key) for image, at in self.images)
