"""A FAISS IVF index at a target recall: python faiss_peer.py VECTORS.npz RECALL."""

import json
import sys
import time

import faiss
import numpy as np

LIST_COUNT = 1024
CUTOFF = 100


def measure_search(items: np.ndarray, users: np.ndarray, target_recall: float) -> dict[str, float]:
    """Measures the latency with the smallest number of probes that reaches `target_recall`."""
    _, exact_items = faiss.knn(users, items, CUTOFF, faiss.METRIC_INNER_PRODUCT)
    index = faiss.index_factory(items.shape[1], f"IVF{LIST_COUNT},Flat", faiss.METRIC_INNER_PRODUCT)
    index.train(items)
    index.add(items)
    for probe_count in range(1, LIST_COUNT + 1):
        index.nprobe = probe_count
        _, retrieved_items = index.search(users, CUTOFF)
        recall = np.mean(list(map(np.isin, exact_items, retrieved_items)))
        if recall >= target_recall:
            break
    durations = []
    for user in users:
        start_time = time.perf_counter()
        index.search(user[None], CUTOFF)
        durations.append(time.perf_counter() - start_time)
    p50, p99 = 1000 * np.percentile(durations, [50, 99])
    return {"recall": float(recall), "p50_ms": p50, "p99_ms": p99, "probe_count": index.nprobe}


if __name__ == "__main__":
    arrays = np.load(sys.argv[1])
    print(json.dumps(measure_search(arrays["items"], arrays["users"], float(sys.argv[2]))))
