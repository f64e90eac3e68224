from snugfit.cli import main

main()
