"""The public layers of HyTiFRec and FEDIN, written with `keras.ops` only."""

from tfreq.layers.fedin.complex_dense import ComplexDense
from tfreq.layers.fedin.fedin_interest import FEDINInterest
from tfreq.layers.fedin.patching_transformer import PatchingTransformer
from tfreq.layers.fedin.revin import RevIN
from tfreq.layers.fedin.target_aware_spectral_filter import TargetAwareSpectralFilter
from tfreq.layers.fedin.top_k_target_attention import TopKTargetAttention
from tfreq.layers.hytifrec.efficient_attention import EfficientAttention
from tfreq.layers.hytifrec.hytif_block import HyTiFBlock
from tfreq.layers.hytifrec.learnable_hybrid_filter import LearnableHybridFilter
from tfreq.layers.hytifrec.window_hybrid_filter import WindowHybridFilter

__all__ = [
    "ComplexDense",
    "EfficientAttention",
    "FEDINInterest",
    "HyTiFBlock",
    "LearnableHybridFilter",
    "PatchingTransformer",
    "RevIN",
    "TargetAwareSpectralFilter",
    "TopKTargetAttention",
    "WindowHybridFilter",
]
