"""The command line. Each command has a file or a folder, and `main` lists them."""
