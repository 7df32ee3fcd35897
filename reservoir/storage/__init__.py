"""All of the core's SQL, and the files that it works on."""
