"""From files to samples. `readers/` reads a log, and `examples/` makes samples of it."""
