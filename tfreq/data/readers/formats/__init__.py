"""File discovery, decompression and the file formats, which all become DuckDB tables."""
