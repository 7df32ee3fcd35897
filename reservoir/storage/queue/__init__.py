"""The queue's SQL: how events come in, change state, and leave."""
