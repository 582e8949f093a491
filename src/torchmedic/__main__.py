from torchmedic.cli.main import main

main()
