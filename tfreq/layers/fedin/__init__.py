"""The layers of FEDIN."""
