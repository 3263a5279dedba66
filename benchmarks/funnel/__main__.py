"""Top-k search, click ranking and the funnel, side by side. A request is one user."""

import functools
from pathlib import Path

from tfreq.utils.runtime import import_tensorflow_quietly

import_tensorflow_quietly()

from benchmarks import serving  # noqa: E402
from benchmarks.funnel import large_catalog, quality, search  # noqa: E402
from benchmarks.recording import Recorder, create_parser  # noqa: E402

PARTS = ("million", "ten-million", "ranking", "funnel")


def main() -> None:
    """Records `search`, `search_ten_million`, `serving_click` and the two `funnel_*` results."""
    parser = create_parser(__doc__)
    parser.add_argument(
        "--out", default="runs/million", help="keep the million-item run here, and reuse it"
    )
    parser.add_argument("--peers", metavar="PYTHON", help="a Python with PyTorch and FAISS")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--logs", nargs="*", type=Path, default=[], help="to measure quality on")
    parser.add_argument(
        "--runs",
        type=Path,
        default="runs/funnel",
        help="keep the runs of --logs here, and reuse them",
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--retriever-epochs", type=int, help="default: that of next_item.gin")
    parser.add_argument("--click-epochs", type=int, help="default: that of click.gin")
    parser.add_argument("--click-seed", type=int, help="use this one click run for all seeds")
    arguments = parser.parse_args()
    recorder = Recorder(arguments.save)
    get_run = functools.cache(functools.partial(large_catalog.train_retriever, arguments.out))
    if "million" in arguments.parts:
        search.record_million_items(recorder, get_run(), arguments.peers)
    if "ten-million" in arguments.parts:
        search.record_ten_million_items(recorder, get_run())
    if "ranking" in arguments.parts:
        serving.record_click(
            recorder, serving.DEFAULT_ITEM_COUNT, seconds=2.0, torch_python=arguments.peers
        )
    if "funnel" in arguments.parts:
        search.record_funnel_latency(recorder, get_run())
    runs = quality.RunOptions(
        arguments.runs, arguments.retriever_epochs, arguments.click_epochs, arguments.click_seed
    )
    for log_path in arguments.logs:
        for seed in arguments.seeds:
            quality.record_quality(recorder, log_path, seed, runs)


if __name__ == "__main__":
    main()
