"""What users hold: `Reservoir`, `AsyncReservoir` and their transactions."""
