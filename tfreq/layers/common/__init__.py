"""Layers shared by HyTiFRec, FEDIN and the baselines."""
