from instep.cli.main import main

main()
