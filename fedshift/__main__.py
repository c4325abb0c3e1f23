from fedshift.cli import main

main()
