"""The preprocessing job, and the prepared data that it writes for a log too large for memory.

`job` has the steps. It runs on a log in memory (`in_memory`), or on partitions of users that are
stored as shards (`stored_partitions`). Each step applies the code of `data.readers` and
`data.examples` to one partition. This package adds what partitions must agree on, such as the
times of the splits and the vocabularies.
"""
