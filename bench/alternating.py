"""Compare commands that print their figures as JSON, by running them in turns."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

Figures = dict[str, float]
Command = tuple[object, ...]


def run(command: Command) -> Figures:
    """The JSON line that a command prints, with its peak resident memory."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen([str(word) for word in command], stdout=out, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        out.seek(0)
        log.seek(0)
        if status != 0:
            sys.exit(log.read()[-2000:])
        line = out.read().strip() or "{}"
    print(*(Path(str(word)).name for word in command), line, file=sys.stderr, flush=True)
    return dict(json.loads(line), resident_bytes=1024 * usage.ru_maxrss)


@dataclass
class Comparison:
    measure: str
    ours: Command
    # By name. The one with the best median counts, and those that are far behind it are not run again.
    peers: dict[str, Command]
    target: str = ""
    figure: Callable[[Figures], float] = itemgetter("decode_tok_s")
    peer_figure: Callable[[Figures], float] | None = None
    unit: str = "tok/s"

    def of_peer(self, figures: Figures) -> float:
        return (self.peer_figure or self.figure)(figures)

    def peer_speeds(self, runs: dict[Command, list[Figures]]) -> dict[str, float]:
        medians = {name: statistics.median(map(self.of_peer, runs[peer])) for name, peer in self.peers.items()}
        return {name: 1 / median if self.unit == "s" else median for name, median in medians.items()}

    def drop_slow_peers(self, runs: dict[Command, list[Figures]]) -> None:
        speeds = self.peer_speeds(runs)
        self.peers = {name: peer for name, peer in self.peers.items() if speeds[name] >= 0.8 * max(speeds.values())}

    def row(self, runs: dict[Command, list[Figures]]) -> str:
        name, _ = max(self.peer_speeds(runs).items(), key=itemgetter(1))
        ours, theirs = list(map(self.figure, runs[self.ours])), list(map(self.of_peer, runs[self.peers[name]]))
        ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
        digits = 3 if self.unit == "s" else 1
        cells = [
            self.measure,
            f"{statistics.median(ours):.{digits}f} {self.unit}",
            f"{name}: {statistics.median(theirs):.{digits}f}",
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            self.target,
        ]
        return f"| {' | '.join(cells)} |"


def compare(comparisons: list[Comparison], rounds: int, read: Callable[[Command], Figures] = run) -> list[str]:
    """Markdown rows. A round runs each command once, every other round backwards, so that drift favours neither side."""
    runs: dict[Command, list[Figures]] = defaultdict(list)
    for number in range(rounds):
        commands = list(dict.fromkeys(command for own in comparisons for command in (own.ours, *own.peers.values())))
        for command in commands[:: -1 if number % 2 else 1]:
            runs[command].append(read(command))
        for comparison in comparisons:
            comparison.drop_slow_peers(runs)
    return [comparison.row(runs) for comparison in comparisons]
