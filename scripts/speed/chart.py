"""The benchmark as a small SVG: a group of bars for each workload."""

from html import escape

from scripts.speed.timings import BARE, LLAMA, SERVER, Measurements

_COLOURS = {SERVER: "#0072b2", BARE: "#56b4e9", LLAMA: "#e69f00"}  # told apart with any kind of colour blindness
_WIDTH, _LEFT, _LONGEST_BAR, _LINE = 720, 200, 360, 18


def draw(measured: Measurements) -> str:
    """Each group has its own scale, because the workloads differ a hundredfold."""
    groups = {
        row: ({engine: series.mean("last") for engine, series in engines.items()}, "s")
        for row, engines in measured.rows.items()
    }
    groups["Peak resident memory"] = ({engine: peak / 1e9 for engine, peak in measured.peak_bytes.items()}, "GB")
    shapes = ['<text x="12" y="24" font-weight="bold">Time to the finished reply, and memory: less is better</text>']
    y = 44
    for title, (values, unit) in groups.items():
        shapes.append(f'<text x="12" y="{y + 12}">{escape(title)}</text>')
        for engine, value in values.items():
            length = round(_LONGEST_BAR * value / max(values.values()))
            shapes.append(f'<rect x="{_LEFT}" y="{y}" width="{length}" height="15" fill="{_COLOURS[engine]}"/>')
            shapes.append(f'<text x="{_LEFT + length + 6}" y="{y + 12}">{value:.2f} {unit}, {engine}</text>')
            y += _LINE
        y += _LINE // 2
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
