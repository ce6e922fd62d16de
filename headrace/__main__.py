from deployments.cli.main import main

main()
