from reslice.cli.main import app

app(prog_name="reslice")
