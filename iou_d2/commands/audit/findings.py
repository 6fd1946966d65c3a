"""What an audit has found, and its page."""

from dataclasses import dataclass, field

from ... import page
from ...data.images import WhiteLevels, encode_image
from ...drawing import close_up
from ..refined_boxes import Move, cards_of, drawn
from .suspects import LIKELY, Suspect


@dataclass
class Findings:
    """`missing` is None if no detector looked for objects."""

    moves: list[Move] = field(default_factory=list)
    wrong_classes: list[Suspect] = field(default_factory=list)
    missing: list[Suspect] | None = None

    def summary(self, source: str, total: int, flagged: int) -> list[str]:
        wrong = sum(suspect.belief >= LIKELY for suspect in self.wrong_classes)
        sentences = [
            f"{flagged} of {total} boxes in {source} look loose, and {wrong} seem to have the "
            "wrong class."
        ]
        if self.missing is None:
            sentences.append("Missing objects were not looked for, which takes a detector.")
        else:
            sentences.append(
                f"{len(self.missing)} detections have no label. Missing objects are likeliest "
                "among the first, and most of the others are false alarms."
            )
        if unjudged := total - len(self.moves):
            sentences.append(
                f"{unjudged} boxes could not be judged: crowds, rotated or thin boxes, and classes "
                "that too few of the images have."
            )
        return sentences

    def page(self, summary: list[str], shown: int, flagged: int, levels: WhiteLevels) -> bytes:
        """The lists must have the worst first."""
        loosest = self.moves[:shown]
        states = ["corrected" if k < flagged else "left as it is" for k in range(len(loosest))]
        parts = [
            page.group("verdict", [page.text("p", sentence) for sentence in summary]),
            page.section(
                f"The {len(loosest)} loosest",
                "Orange is the label and blue the proposal. Boxes are x, y, width, height. Where "
                "objects overlap, a proposal can jump to a neighbour, so look before you use the "
                "corrected copy.",
                cards_of(loosest, states, levels),
            ),
        ]
        for heading, suspects in [
            ("Wrong classes", self.wrong_classes),
            ("Objects without a label", self.missing),
        ]:
            if suspects:
                advice = "The likeliest come first. The corrected copy has none of these changes."
                parts.append(page.section(heading, advice, _cards(suspects[:shown], levels)))
        return page.document("Label audit", parts)


def _cards(suspects: list[Suspect], levels: WhiteLevels) -> str:
    tiles = drawn(
        suspects, levels, lambda image, suspect: close_up(image, suspect.box, suspect.box)
    )
    cards = []
    for rank, (suspect, tile) in enumerate(zip(suspects, tiles, strict=True), 1):
        labelled = f", and not {suspect.entry.name}" if suspect.entry else ""
        caption = f"{rank}. {suspect.proposed}{labelled}\n{suspect.image.name}"
        cards.append(page.card(encode_image(tile), caption))
    return page.group("cards", cards)
