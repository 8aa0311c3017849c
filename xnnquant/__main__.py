from xnnquant.cli import run

run()
