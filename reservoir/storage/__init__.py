"""All of the core's SQL, and the files that it works on.

A parameter is written `+?` where SQLite would otherwise plan the statement again for each value.
"""
