"""Records how much of the user's data a verdict rests on."""

from __future__ import annotations

from msgspec import Struct


class Coverage(Struct, frozen=True):
    """Counts the samples of the user's data that were compared, scanned and left unread."""

    total: int  # samples in the data
    checked: int  # of those, the ones that were compared
    unread: int  # the others; where half is held out, they include those that calibration read
    picked: int = 0  # of the checked, those that were added for being extreme or of a rare class
    scanned: int = 0  # samples whose values were searched for extremes, which images are not
    surveyed: int = 0  # samples that the source model was run on to find rare answers
    held_out: bool = False  # calibration read the same data

    def describe(self) -> str:
        """Says what was compared and what was not, in a sentence."""
        if not self.unread:
            return f"all of the data was compared: {self.total:,} {'sample' if self.total == 1 else 'samples'}."
        picked = f", {self.picked:,} of them picked as extreme or rare" if self.picked else ""
        rest = "only scanned for extreme values" if self.scanned == self.total else "left unread"
        rest = "left to calibration or unread" if self.held_out else rest
        return (
            f"{self.checked:,} of the data's {self.total:,} samples were compared{picked}; "
            f"{self.unread:,} {'was' if self.unread == 1 else 'were'} {rest}. verify.batches draws more."
        )
