"""Run the benchmarks one after the other, and write results.json and results.png."""

from __future__ import annotations

import argparse
import importlib.util
import json
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from common import Results, check_device, gpu_replicas

HERE = Path(__file__).parent
USUAL = ["collectives", "matmuls", "models", "pretrained", "fsdp", "links", "scaling"]
NAMES = [*USUAL, "inputs", "memory", "quantised"]  # these three add about 6 minutes
ON_GPUS = ["matmuls", "models"]
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c510a", "#7f3fbf"]


def plot(panels: dict[str, Results], path: Path) -> None:
    """Each contender's time as a multiple of ours."""
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    heights = [len(results) + 2 for results in panels.values()]
    figure, axes = pyplot.subplots(
        len(panels), figsize=(9, 1 + 0.24 * sum(heights)), height_ratios=heights, sharex=True, squeeze=False
    )
    for axis, (title, results) in zip(axes[:, 0], panels.items()):
        names = dict.fromkeys(name for row in results.values() for name in row if name != "ours" and row[name])
        for name, colour, marker in zip(names, COLOURS, "osD^v<>PX"):
            points = [(row[name] / row["ours"], y) for y, row in enumerate(results.values()) if row.get(name)]
            axis.scatter(*zip(*points), label=name, color=colour, marker=marker, s=24, zorder=3)
        axis.axvline(1, color="black", linewidth=1)
        axis.set_xscale("log")
        axis.set_yticks(range(len(results)), list(results), fontsize=8)
        axis.set_ylim(len(results) - 0.3, -0.7)
        axis.set_title(title, loc="left", fontsize=10)
        axis.grid(color="0.9")
        axis.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100]
    axis.set_xticks(ticks, list(map(str, ticks)))
    axis.set_xlabel("time as a multiple of ours: right of the line, ours is faster")
    figure.tight_layout()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, help=f"by default: {' '.join(USUAL)}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="cuda runs a replica on each GPU")
    parser.add_argument("--rounds", default="15")
    parser.add_argument("--out", type=Path, default=HERE / "results")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    names = options.only or (ON_GPUS if on_gpu else USUAL)
    if on_gpu and not set(names) <= set(ON_GPUS):
        parser.error(f"--device cuda runs only {', '.join(ON_GPUS)}")
    check_device(parser, options.device)
    if on_gpu and gpu_replicas() == 1:
        print("With one GPU nothing is transferred, so these figures show each library's overhead alone.")
    options.out.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            print(f"\n{name}", flush=True)
            path = Path(scratch, name)
            flags = ["--rounds", options.rounds, "--json", path, *["--device=cuda"] * on_gpu]
            subprocess.run([sys.executable, HERE / f"{name}.py", *flags], check=True)
            results[name] = json.loads(path.read_text()) if path.exists() else {}
    machine = {"platform": platform.platform(), "python": platform.python_version(), "torch": torch.__version__}
    machine["cpu"] = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()  # the model, and its vector units
    if on_gpu:
        machine["gpus"] = [torch.cuda.get_device_name(index) for index in range(gpu_replicas())]
    (options.out / "results.json").write_text(json.dumps({"machine": machine, **results}, indent=1))
    panels = {name: results[name] for name in ("collectives", "matmuls", "models") if results.get(name)}
    if panels and importlib.util.find_spec("matplotlib"):
        plot(panels, options.out / "results.png")
    print(f"\nwrote {', '.join(sorted(path.name for path in options.out.iterdir()))} in {options.out}")


if __name__ == "__main__":
    main()
