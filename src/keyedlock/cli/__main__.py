from keyedlock.cli import main

main()
