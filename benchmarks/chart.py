"""Draws docs/speed.svg from the figures that the other benchmarks have saved. It needs no GPU."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
# The section and the summary in build/benchmarks.json, the case, and its peer.
BARS = [
    ("attention.plain", "the op", "Plain attention, forward", "cuDNN"),
    ("attention_training.plain", "backward", "Plain attention, backward", "cuDNN"),
    ("shapes.everyday", "forward", "Everyday shapes, forward", "cuDNN or FA2"),
    ("shapes.everyday", "backward", "Everyday shapes, backward", "cuDNN or FA2"),
    ("shapes.sweep", "random shapes", "100 random shapes, both passes", "SDPA"),
    ("attention.variants", "variants", "Attention with mods, forward", "FlexAttention"),
    ("attention_training.variants", "variants", "Attention with mods, backward", "FlexAttention"),
    ("layers.experts", "bf16, 512 tokens", "bf16 expert layer, 512 tokens", "Inductor"),
    ("layers.experts", "MXExperts, 512 tokens", "MXFP4 expert layer, 512 tokens", "Inductor, bf16"),
]


def main() -> None:
    results = ROOT / "build" / "benchmarks.json"
    saved = json.loads(results.read_text()) if results.exists() else {}
    if missing := sorted({section for section, *_ in BARS} - set(saved)):
        sys.exit(f"{results} lacks {missing}; run `make benchmark`")
    gpus = {saved[section]["gpu"] for section, *_ in BARS}
    if len(gpus) > 1:
        sys.exit(f"{results} mixes figures from {sorted(gpus)}")
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}
    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    rows = range(len(BARS))
    ratios = [saved[section]["ratios"][summary] for section, summary, *_ in BARS]
    ours = axes.barh([row - 0.22 for row in rows], ratios, 0.44, color="#1f6feb")
    peers = axes.barh([row + 0.22 for row in rows], 1, 0.44, color="#c3cad1")
    axes.bar_label(ours, [f"torchext {ratio:.2f}x" for ratio in ratios], padding=3)
    axes.bar_label(peers, [peer for *_, peer in BARS], label_type="center", fontsize=7)
    axes.set_yticks(rows, [case for _, _, case, _ in BARS])
    axes.set(xlabel=f"Speed over the peer, on an {gpus.pop()}", xlim=(0, 1.2 * max(ratios)))
    axes.set_ylim(len(BARS) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
