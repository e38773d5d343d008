"""Remakes the README's screenshots, by training the quick start and capturing its output and its report.

It needs Chromium. Run it as `python -m tools.pictures`.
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
TERMINAL_PAGE = """<meta charset="utf-8"><body style="margin: 0">
<pre style="display: inline-block; margin: 0; padding: 20px 24px; background: #161b22; color: #d5dbe3;
font: 14px/1.4 'DejaVu Sans Mono', monospace">{}</pre>"""


def record_command(command: str, folder: Path) -> str:
    """Run a cnnctl command, and return it and its output as HTML. The live progress bar is left out."""
    arguments = [sys.executable, "-m", "cnnctl", *command.split()]
    output = subprocess.check_output(arguments, cwd=folder, stderr=subprocess.STDOUT, text=True)
    return f'<b style="color: #7ee787">$ cnnctl {command}</b>\n{html.escape(output)}'


def take_screenshot(page: Path, width: int, height: int) -> Image.Image:
    picture = page.with_suffix(".png")
    options = ["--headless", "--no-sandbox", "--hide-scrollbars", "--disable-background-networking"]
    options += [f"--user-data-dir={page.parent / 'browser'}", f"--window-size={width},{height}"]
    subprocess.run(["chromium", *options, f"--screenshot={picture}", page], check=True, capture_output=True)
    return Image.open(picture).convert("RGB")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(ROOT / "jobs", folder / "jobs")
        text = "\n".join(record_command(command, folder) for command in COMMANDS)
        (folder / "run.html").write_text(TERMINAL_PAGE.format(text), "utf-8")
        run = take_screenshot(folder / "run.html", 1600, 1600)
        report = take_screenshot(folder / "runs/quickstart/report.html", 1240, 1500)
    terminal_box = ImageChops.invert(run).getbbox()  # This leaves out the white page around the terminal.
    run.crop(terminal_box).save(ROOT / "docs/images/run.png", optimize=True)
    report.crop((0, 0, 1240, 972)).save(ROOT / "docs/images/report.png", optimize=True)


if __name__ == "__main__":
    main()
