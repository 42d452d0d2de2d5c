from delta_tools.cli import main

main()
