from ars_adapter.cli import main

main()
