"""The README's figures: the section "headline" of run.py, in several new processes."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from report import PEERS, number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=5)
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        command = [sys.executable, Path(__file__).with_name("run.py"), "headline", "--rounds", "3"]
        for _ in range(parser.parse_args().processes):
            subprocess.run([*map(str, command), "--json", results], check=True, stdout=sys.stderr)
            runs.append(json.loads(results.read_text("utf-8"))["results"]["headline"])
    print("| Step | Against | Ours, ms | Theirs, ms | Speed-up | Least, greatest |")
    print("|---|---|--:|--:|--:|--:|")
    for rows in zip(*runs):
        ratios = [x["ratio"][1] for x in rows]
        columns = [x["ms"] for x in rows], [x["peer_ms"] for x in rows], ratios
        medians = " | ".join(number(statistics.median(x)) for x in columns)
        extremes = f"{number(min(ratios))}, {number(max(ratios))}"
        print(f"| {rows[0]['label']} | {PEERS[rows[0]['peer']]} | {medians} | {extremes} |")


if __name__ == "__main__":
    main()
