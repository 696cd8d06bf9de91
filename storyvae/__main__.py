from storyvae.cli.main import main

main()
