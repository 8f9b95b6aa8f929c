"""`diagnose` and `ranges` run a function once, with a few scalars read off each of its values.

`subject` traces the function, `readings` defines the scalars, and `watcher` collects them on the
device into one vector, the log. On the host, `blame` follows each inf or NaN through the log.
"""
