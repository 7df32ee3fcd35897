"""What the `reservoir` and `ars` commands share. It is not public.

Nothing here knows the core's storage or either command's settings. Every start of either command
waits for most of these modules, so they do not import aiohttp or rich at the top.
"""
