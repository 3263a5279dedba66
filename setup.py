"""The package metadata and the dependencies of tfreq."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
VERSION = re.search(r'__version__ = "(.+)"', (ROOT / "tfreq/__init__.py").read_text())[1]

# The lower bounds are the releases that are tested. Where TFX needs an older one, it is that one.
EXTRAS = {
    "delta": ["deltalake>=1.8"],
    "gpu": ["tensorflow[and-cuda]>=2.21"],
    "onnx": ["tf2onnx>=1.17", "onnxruntime>=1.32"],
    "s3": ["s3fs>=2027.1"],
    "gcs": ["gcsfs>=2026.12"],
    "spark": ["pyspark>=4.3"],
    "text": ["huggingface-hub>=2.9", "onnxruntime>=1.32", "tokenizers>=1.0.1"],
    "tfds": ["tensorflow-datasets>=4.9.10", "importlib_resources"],
    "tfrs": ["tensorflow-recommenders>=0.7.7", "tf-keras>=2.21"],
    "tfx": ["tfx>=1.21", "kfp>=2.18"],
    "tune": ["optuna>=5.1"],
}
# TFX pins older libraries, so it is tested in an environment of its own.
TESTED_EXTRAS = [
    requirement
    for extra in ("delta", "gcs", "onnx", "s3", "spark", "text", "tfds", "tfrs", "tune")
    for requirement in EXTRAS[extra]
]
DEVELOPMENT_TOOLS = [
    "gcp-storage-emulator",
    "jax",
    "mypy",
    "openpyxl",
    "pandas",
    "polars",
    "pytest",
    "pytest-xdist",
    "pyyaml",
    "ruff",
    "scikit-learn",
    "setuptools",
]

setup(
    name="tfreq",
    version=VERSION,
    description="Time-frequency ranking models, HyTiFRec and FEDIN, on TensorFlow and Keras 3",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.13",
    packages=[
        *find_packages(include=["tfreq*", "tfx_pipeline"]),
        "tfreq.configs",
        "tfreq.configs.protocols",
    ],
    package_dir={"tfreq.configs": "configs"},
    package_data={"": ["*.gin", "*.html", "py.typed"]},
    install_requires=[
        "duckdb>=2.0",
        "fsspec>=2026.9",
        "gin-config>=0.5",
        "keras>=3.16",
        "jinja2>=3.1",
        "matplotlib>=3.11",
        # `import tensorflow` crashes with NumPy 2.6 ("no attribute '_tf_api_names'").
        "numpy>=2.5,<2.6",
        "pyarrow>=18.1",
        "pydantic>=2.14",
        "python-calamine>=0.12",
        "rich>=15",
        "scipy>=1.18",
        "tensorboard>=2.22",
        "tensorflow>=2.21",
        "tensorflow-serving-api>=2.19",
    ],
    extras_require=EXTRAS | {"dev": [*TESTED_EXTRAS, *DEVELOPMENT_TOOLS]},
)
