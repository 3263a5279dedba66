"""The layers of HyTiFRec."""
