"""The baselines of the HyTiFRec and FEDIN papers. Most of their arguments are those models'."""
