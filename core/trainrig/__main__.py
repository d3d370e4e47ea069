import sys

if sys.argv[1:2] == ["run"] and sys.argv[2:3] not in (["--help"], ["-h"]):
    # `engine run` starts the script's process in this way, which need not wait for typer and the other commands.
    from trainrig._script.program import run_program

    run_program(sys.argv[2:])
else:
    from trainrig._cli.main import main

    main()
