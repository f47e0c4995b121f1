from faithsum_fast.cli import main

main(prog_name="faithsum")
