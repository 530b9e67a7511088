"""One module for each command. Its `run_command` receives the arguments, starting with the command name."""
