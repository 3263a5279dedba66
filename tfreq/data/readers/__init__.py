"""Readers that turn files and data frames into an interaction log.

`loading` is the entry point. `reading` runs the stages: `planning`, `selection`, `scanning` and
`parsing`. The subpackages hold the file formats, the table layouts, the detection of columns, the
parsers of raw values and the rules that drop or merge rows.
"""
