"""What a graph of BERT-base costs, on one thread and 128 tokens.

Targets: tracing and lowering take under a second, and the peak is at most 1.1x the plain model's.
"""

import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

RUNS, LATER_CALLS = 3, 3
MOST_SECONDS, MOST_PEAK = 1.0, 1.1


def measure(optimizes: bool) -> tuple[float, float]:
    """The seconds of the first call, and the process's peak in MiB after a few more."""
    import torch
    import transformers

    import torchmedic

    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased").eval()
    if optimizes:
        torchmedic.optimize(model)
    ids = torch.arange(1000, 1128)[None]
    with torch.no_grad():
        start = time.perf_counter()
        model(ids)
        seconds = time.perf_counter() - start
        for _ in range(LATER_CALLS):
            model(ids)
    if optimizes and torchmedic.stats(model).whole != 1 + LATER_CALLS:
        raise SystemExit(f"no graph served: {torchmedic.stats(model)}")
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        results = list(pool.map(measure, [False, True] * RUNS))
    (plain, plain_peak), (ours, our_peak) = (
        map(statistics.median, zip(*results[side::2], strict=True)) for side in (0, 1)
    )
    added, peak = ours - plain, our_peak / plain_peak
    print(
        f"The first call takes {ours:.2f} s, and {plain:.2f} s without torchmedic. So tracing, "
        f"lowering and checking add {added:.2f} s; the target is {MOST_SECONDS:g} s for the first "
        f"two{'' if added < MOST_SECONDS else ', and may be **missed**'}. The peak is "
        f"{our_peak:.0f} MiB, or {peak:.2f}x the plain model's; the target is {MOST_PEAK}x"
        f"{'' if peak <= MOST_PEAK else ', and is **missed**'}."
    )


if __name__ == "__main__":
    main()
