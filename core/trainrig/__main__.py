from trainrig._cli.main import main

main()
