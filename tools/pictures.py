"""Trains the quick start, and photographs its output and its report for the README. Needs Chromium.

python -m tools.pictures
"""

import html
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageChops

ROOT = Path(__file__).parents[1]
COMMANDS = ["train jobs/quickstart.yaml", "evaluate runs/quickstart"]
TERMINAL = """<meta charset="utf-8"><body style="margin: 0">
<pre style="display: inline-block; margin: 0; padding: 20px 24px; background: #161b22; color: #d5dbe3;
font: 14px/1.4 'DejaVu Sans Mono', monospace">{}</pre>"""


def transcript(command, folder):
    """What stays in a terminal once the live bar has gone."""
    arguments = [sys.executable, "-m", "cnnctl", *command.split()]
    output = subprocess.check_output(arguments, cwd=folder, stderr=subprocess.STDOUT, text=True)
    return f'<b style="color: #7ee787">$ cnnctl {command}</b>\n{html.escape(output)}'


def photograph(page, width, height):
    picture = page.with_suffix(".png")
    options = ["--headless", "--no-sandbox", "--hide-scrollbars", "--disable-background-networking"]
    options += [f"--user-data-dir={page.parent / 'browser'}", f"--window-size={width},{height}"]
    subprocess.run(["chromium", *options, f"--screenshot={picture}", page], check=True, capture_output=True)
    return Image.open(picture).convert("RGB")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(ROOT / "jobs", folder / "jobs")
        text = "\n".join(transcript(command, folder) for command in COMMANDS)
        (folder / "run.html").write_text(TERMINAL.format(text), "utf-8")
        run = photograph(folder / "run.html", 1600, 1600)
        report = photograph(folder / "runs/quickstart/report.html", 1240, 1500)
    run.crop(ImageChops.invert(run).getbbox()).save(ROOT / "docs/images/run.png", optimize=True)
    report.crop((0, 0, 1240, 1232)).save(ROOT / "docs/images/report.png", optimize=True)


if __name__ == "__main__":
    main()
