"""The docs' tables and chart, from the stored results."""

import json
import re
from pathlib import Path

from benchmarks.timing import Row

RESULTS = Path(__file__).parent / "results"
_TABLE = re.compile(r"(<!-- results: (\S+) (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
# These show a limit, and are not ways of doing the job.
_NOT_PEERS = ("copy", "off", "off, after use")


def _number(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _lead(row: Row) -> float | None:
    """How many times faster hwsafe is than the fastest peer."""
    times = row["times"]
    peers = [
        t for name, t in times.items() if not name.startswith("hwsafe") and name not in _NOT_PEERS
    ]
    timed = isinstance(times.get("hwsafe"), float)  # An int is a count.
    return min(peers) / times["hwsafe"] if peers and timed else None


def table(part: dict) -> str:
    rows = part["rows"]
    names = list(dict.fromkeys(name for row in rows for name in row["times"]))
    leads = any(map(_lead, rows))
    lines = [
        [rows[0]["unit"], *names, *["best peer / hwsafe"] * leads],
        ["---"] + ["---:"] * (len(names) + leads),
    ]
    for row in rows:
        cells = [_number(row["times"][name]) if name in row["times"] else "" for name in names]
        lines.append([row["case"], *cells, *([f"{_lead(row):.2f}"] if leads else [])])
    machine = "; ".join(f"{key} {value}" for key, value in part["machine"].items())
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\nMeasured on {machine}.\n"


def chart(part: dict) -> str:
    """Bars of the sleep benchmark, each group scaled to its slowest."""
    colours = dict(zip(part["rows"][0]["times"], ("#1a7f37", "#8c959f", "#c4cad1"), strict=False))
    shapes, top = [], 34
    for place, (name, colour) in enumerate(colours.items()):
        shapes.append(
            f'<rect x="{270 + 90 * place}" y="8" width="12" height="12" fill="{colour}"/>'
        )
        shapes.append(f'<text x="{286 + 90 * place}" y="18">{name}</text>')
    for row in (row for row in part["rows"] if row["unit"] == "ms"):
        shapes.append(f'<text x="260" y="{top + 24}" text-anchor="end">{row["case"]}</text>')
        for name, value in row["times"].items():
            width = 380 * value / max(row["times"].values())
            shapes.append(
                f'<rect x="270" y="{top}" width="{width:.0f}" height="12" fill="{colours[name]}"/>'
            )
            shapes.append(f'<text x="{275 + width:.0f}" y="{top + 10}">{value:.0f} ms</text>')
            top += 14
        top += 10
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{top}" '
        f'font-family="sans-serif" font-size="12">\n'
        f'<rect width="720" height="{top}" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def publish(docs: Path) -> None:
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}

    def rewrite(match: re.Match[str]) -> str:
        part = results.get(match[2], {}).get(match[3])
        return match[1] + table(part) + match[4] if part else match[0]

    for page in docs.glob("*.md"):
        page.write_text(_TABLE.sub(rewrite, page.read_text()))
    if part := results.get("cuda", {}).get("sleep"):
        (docs / "sleep.svg").write_text(chart(part))
