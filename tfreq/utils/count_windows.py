"""The constants of count features that preprocessing, models and requests share."""

import math

# The sliding windows of all users' counts, in seconds. Each ends at the time of the count.
COUNT_WINDOWS = {"10min": 600.0, "hour": 3600.0, "day": 86_400.0, "ever": math.inf}
# A user's counts cover at most this many of the user's newest impressions.
MAX_IMPRESSION_COUNT = 256
