from llms.cli.main import main

main(prog_name="tabstop")
