"""Measure how often `kvpress score` and the math-verify package agree that a reply is right.

REPLIES is JSON Lines with `answer` and `reply`, and optionally `problem`, and `source`, by which the table is grouped.
A reply that kvpress leaves undecided counts as not accepted.

usage: grading_agreement.py REPLIES [--kvpress PROGRAM]... [--disagreements FILE]      needs: math-verify
"""

import argparse
import json
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from math_verify import parse, verify

Row = dict[str, str]


def math_verify_accepts(row: Row) -> bool:
    return bool(verify(parse(f"\\boxed{{{row['answer']}}}"), parse(row["reply"])))


def kvpress_grades(program: str, rows: list[Row]) -> list[float | None]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "replies.jsonl"
        with file.open("w") as out:
            for index, row in enumerate(rows):
                given = {key: row[key] for key in ("problem", "answer") if key in row}
                meta = {"role": "student", "row": index}
                print(json.dumps({"think": "-", "student_text": row["reply"], **given, "meta": meta}), file=out)
        subprocess.run([program, "score", "--mode", "math", file], check=True, stdout=subprocess.DEVNULL)
        grades = {item["row"]: item["grade"] for item in json.loads(file.with_name("grades.json").read_text())}
    return [grades[index] for index in range(len(rows))]


def print_table(rows: list[Row], ours: list[bool], theirs: list[bool]) -> None:
    counts: dict[str, Counter[tuple[bool, bool]]] = {}
    for row, verdicts in zip(rows, zip(ours, theirs)):
        counts.setdefault(row.get("source", "-"), Counter())[verdicts] += 1
    counts["all"] = Counter(zip(ours, theirs))
    print("| Source | Replies | Both accept | Only kvpress | Only math-verify | Agreement |\n|---|---|---|---|---|---|")
    for source, count in counts.items():
        both, only_ours, only_theirs = count[True, True], count[True, False], count[False, True]
        agreement = 1 - (only_ours + only_theirs) / count.total()
        print(f"| {source} | {count.total()} | {both} | {only_ours} | {only_theirs} | {agreement:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("replies", type=Path)
    parser.add_argument("--kvpress", action="append", help="the program; give it again to compare builds")
    parser.add_argument("--disagreements", type=Path, help="write the rows with different verdicts here")
    arguments = parser.parse_args()

    with arguments.replies.open(encoding="utf-8") as lines:
        rows: list[Row] = [json.loads(line) for line in lines if line.strip()]
    theirs = [math_verify_accepts(row) for row in rows]
    disagreements = []
    for program in arguments.kvpress or ["build/bin/kvpress"]:
        grades = kvpress_grades(program, rows)
        ours = [grade == 1 for grade in grades]
        print(f"\n{program}: {grades.count(None)} undecided\n")
        print_table(rows, ours, theirs)
        disagreements += [
            {**row, "program": program, "kvpress": grade, "math_verify": their}
            for row, grade, their in zip(rows, grades, theirs)
            if (grade == 1) != their
        ]
    if arguments.disagreements:
        arguments.disagreements.write_text("".join(json.dumps(row) + "\n" for row in disagreements))


if __name__ == "__main__":
    main()
