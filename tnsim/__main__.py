from tnsim.cli import app

app(prog_name="tnsim")
