"""Run as a child: one rank of a launch, which tells its supervisor how far it has got."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgprobe.harness import nodes
from imgprobe.harness.steps import Unsupported, cause_of


@dataclass(frozen=True)
class RankContext:
    rank: int
    count: int
    shared: str
    """A folder that all the ranks have."""
    folder: str
    address: str = ""
    """If the ranks are on several nodes, they meet at this host and port."""
    first_on_node: int = 0

    def tell(self, **event: object) -> None:
        with Path(self.folder, "events").open("a") as events:
            events.write(json.dumps(event) + "\n")

    def mark(self, doing: str, figures: object = None) -> None:
        """Every rank makes the same marks, and one before each wait for the others, so the laggard can be told."""
        self.tell(doing=doing, **({"figures": figures} if figures else {}))


def _main(request: dict[str, Any]) -> int:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    place = RankContext(**request["place"])
    module, _, function = request["function"].partition(":")
    try:
        result = getattr(importlib.import_module(module), function)(place, request["argument"])
        if place.address:
            place.mark("sharing its result")
            place.tell(everyone=nodes.gathered(place.address, place.rank, place.count, result))
        place.tell(result=result)
    except Unsupported as error:
        place.tell(unsupported=str(error))
    except Exception as error:
        place.tell(error=cause_of(error), failed_at=time.monotonic())
        # This prints the traceback, and tells the simulator of it if there is one.
        sys.excepthook(type(error), error, error.__traceback__)
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    status = _main(json.loads(sys.argv[1]))
    sys.stdout.flush()
    # After a failure, tearing down a process group can wait for ever on the other ranks.
    os._exit(status)
