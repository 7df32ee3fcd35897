"""One account's database: the reads and writes that the tools and the alarm are built on."""
