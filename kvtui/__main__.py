from kvtui.cli import main

main()
