"""A TFX pipeline around tfreq, from a raw log to a pushed model. It needs the tfx extra."""
