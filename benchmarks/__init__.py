"""Accuracy and speed benchmarks. Run each as `python -m benchmarks.NAME`, on an idle machine."""
