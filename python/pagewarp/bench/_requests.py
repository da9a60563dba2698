"""The lengths of a batch."""

Requests = tuple[tuple[int, int], ...]  # (queries, keys) of each request
